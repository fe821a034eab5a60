"""A call of an ATen operator as its translation sees it, and the table of translations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import torch

from doccc.errors import InputError
from doccc.frontend.graph import Graph, Tensor
from doccc.ir.index import Symbolic
from doccc.ir.types import Array, DType

Scalar: TypeAlias = float | Symbolic

Translation: TypeAlias = Callable[..., Any]
"""Takes the call and the operator's arguments, with their defaults filled in. Those that the schema makes
keyword-only come by name, and only if they differ from their defaults."""

TRANSLATIONS: dict[str, Translation] = {}

_T = TypeVar("_T", bound=Translation)

DTYPES: dict[Any, DType] = {
    getattr(torch, dtype.numpy.name): dtype for dtype in DType if dtype is not DType.TF32
}


def translates(operators: str, table: dict[str, Translation] = TRANSLATIONS) -> Callable[[_T], _T]:
    """Registers a translation for each `name.overload`; a bare name stands for the default overload."""

    def register(translation: _T) -> _T:
        table.update(dict.fromkeys(operators.split(), translation))
        return translation

    return register


def operator_of(node: Any) -> str:
    """The name of the ATen operator that a node calls, without its overload. Empty for any other node."""
    return str(node.target.overloadpacket.__name__) if isinstance(node.target, torch._ops.OpOverload) else ""


def element_type(dtype: Any) -> DType:
    if dtype not in DTYPES:
        raise InputError(f"the element type {dtype} is not supported")
    return DTYPES[dtype]


def array_of(tensor: Any) -> Array:
    """The tensor's own memory, where it is dense and on the CPU."""
    dtype = element_type(tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise InputError("a weight is sparse, or on the meta device")
    data = tensor.detach().cpu().contiguous()
    if dtype is DType.BF16 or dtype.is_float8:  # PyTorch knows no NumPy types for these
        data = data.view(torch.int16 if dtype is DType.BF16 else torch.int8)
    array: Array = data.numpy().view(dtype.numpy)
    return array


def tensor_of(graph: Graph, value: Tensor | Scalar, dtype: DType) -> Tensor:
    """A tensor, a size or a Python number, as a tensor of this type."""
    if isinstance(value, Tensor):
        return value.to(dtype)
    return graph.size(value, dtype) if isinstance(value, Symbolic) else graph.full((), value, dtype)


def _stand_in(argument: Any) -> Any:
    """A value that promotes like a node's argument. A size or an item is a Python number, not a tensor."""
    value = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    if torch.is_tensor(value):
        return torch.empty((0,) * min(value.dim(), 1), dtype=value.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)


@dataclass(frozen=True)
class Call:
    graph: Graph
    operator: str  # without its overload
    node: Any

    @property
    def result(self) -> Any:
        """What PyTorch inferred: a tensor with no data, or several."""
        return self.node.meta["val"]

    @property
    def dtype(self) -> DType:
        """The type of the first result, or of its parts. It settles promotion and any `dtype` argument."""
        first = self.result[0] if isinstance(self.result, tuple | list) else self.result
        return element_type(first.dtype.to_real())

    @property
    def common_type(self) -> DType:
        """What the operands promote to. Python numbers and tensors of rank 0 yield to other tensors."""
        first, *others = (_stand_in(argument) for argument in self.node.args if argument is not None)
        types = [torch.result_type(first, other) for other in others] or [first.dtype]
        return element_type(reduce(torch.promote_types, types))

    @property
    def computed_type(self) -> DType:
        """What a pointwise operator computes in. One that works in place converts its result afterwards."""
        return self.common_type if self.node.target._schema.is_mutable else self.dtype

    def is_scalar(self, position: int) -> bool:
        """Whether that operand is a Python number or a tensor of rank 0."""
        given = map(_stand_in, self.node.args[position : position + 1])  # Any default is a number.
        return not any(torch.is_tensor(operand) and operand.dim() for operand in given)

    def tensor(self, value: Tensor | Scalar, dtype: DType | None = None) -> Tensor:
        """`value` in the result's type, or in `dtype`."""
        return tensor_of(self.graph, value, dtype or self.dtype)
