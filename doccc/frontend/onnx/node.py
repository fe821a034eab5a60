"""An ONNX node as its translation sees it, and the table of translations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

import onnx

from doccc.errors import InputError
from doccc.frontend.found_sizes import UnboundedSizeError, sizes_in
from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.onnx.loading import array_of, dense_array
from doccc.frontend.ops.caches import View
from doccc.frontend.sizes import fixed, require, text
from doccc.ir.index import Index
from doccc.ir.types import Array

Value: TypeAlias = Tensor | list[Tensor]
"""A sequence is a list, whose length is known at build time."""

Translation: TypeAlias = Callable[..., Value | tuple[Value, ...]]
"""Takes the node and its inputs, None for those left out, and gives one output or a tuple of them."""

TRANSLATIONS: dict[str, Translation] = {}

_T = TypeVar("_T", bound=Translation)


def translates(*operators: str) -> Callable[[_T], _T]:
    def register(translation: _T) -> _T:
        TRANSLATIONS.update(dict.fromkeys(operators, translation))
        return translation

    return register


def attribute_value(attribute: onnx.AttributeProto, model_path: Path | None) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value, model_path)
    if isinstance(value, onnx.SparseTensorProto):
        return dense_array(value, model_path)
    return value.decode() if isinstance(value, bytes) else value


class NeedsValuesError(InputError):
    """A shape depends on the values of `inputs`. The model imports once they are made initializers."""

    inputs: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class AnyRank(Tensor):
    """A tensor that loses an axis wherever the size `unit` is 1. Only a Reshape can do without its rank."""

    unit: Index

    @staticmethod
    def refuse(value: Value | None) -> None:
        if isinstance(value, AnyRank):
            remedy = "fix that size, or start its range at 2"
            raise InputError(f"a tensor's rank depends on whether {text(value.unit)} is 1; {remedy}")


class SubgraphRunner(Protocol):
    """Imports a subgraph on its inputs. It sees the outer tensors that it reads as `view` gives them."""

    def __call__(
        self, graph: onnx.GraphProto, inputs: Sequence[Value], view: View | None = None
    ) -> list[Value]: ...


@dataclass(frozen=True)
class Node:
    graph: Graph
    proto: onnx.NodeProto
    schema: onnx.defs.OpSchema
    opset: int
    model_path: Path | None
    run: SubgraphRunner

    @property
    def operator(self) -> str:
        return self.proto.op_type

    @cached_property
    def _attributes(self) -> dict[str, onnx.AttributeProto]:
        defaults = {
            name: a.default_value for name, a in self.schema.attributes.items() if a.default_value.type
        }
        return defaults | {attribute.name: attribute for attribute in self.proto.attribute}

    def get(self, name: str, otherwise: Any = None) -> Any:
        """An attribute, or its default in this opset, or `otherwise`."""
        found = self._attributes.get(name)
        return otherwise if found is None else attribute_value(found, self.model_path)

    def choice(self, name: str, *choices: str) -> str:
        """A string attribute. The first choice also stands in where the opset has no such attribute."""
        value: str = self.get(name) or choices[0]
        require(value in choices, f"{name} is {value!r}, not one of {', '.join(choices)}")
        return value

    def wants(self, output: int) -> bool:
        return any(self.proto.output[output : output + 1])

    def array(self, tensor: Tensor) -> Array:
        """An input that must be known at build time."""
        array = self.graph.known(tensor)
        if array is None:
            raise self._unknown(tensor)
        return array

    def sizes(self, tensor: Tensor) -> list[Index]:
        """An input that must be known at build time, if only in terms of the named dimensions."""
        sizes = self.graph.sizes(tensor)
        if sizes is None:
            raise self._unknown(tensor)
        return sizes

    def found_sizes(self, tensor: Tensor, most: int | None = None) -> list[Index]:
        """An input of sizes, which the data may decide if something bounds them."""
        try:
            return sizes_in(tensor, most)
        except UnboundedSizeError as error:
            raise self.needing_values(tensor, str(error)) from None

    def integers(self, tensor: Tensor | None, attribute: str) -> list[int] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        values: list[int] | None = self.get(attribute)
        return values if tensor is None else list(map(fixed, self.sizes(tensor)))

    def needing_values(self, tensor: Tensor, complaint: str) -> InputError:
        inputs = self.graph.inputs_behind(tensor)
        if not inputs:
            return InputError(complaint)
        error = NeedsValuesError(f"{complaint}. It follows from the data in {', '.join(map(repr, inputs))}")
        error.inputs = inputs
        return error

    def _unknown(self, tensor: Tensor) -> InputError:
        if self.graph.inputs_behind(tensor):
            return self.needing_values(
                tensor, "it needs an operand's value at build time; make that an initializer"
            )
        return InputError("it needs a value that follows from an open dimension; fix that with --dim NAME=N")
