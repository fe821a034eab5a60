"""Turns the inputs that an ONNX model's outputs feed into state, which starts as zeros or empty."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.ops import caches
from doccc.frontend.sizes import Shape, replaced, require, require_equal, text
from doccc.ir.addressing import dims_in
from doccc.ir.index import Dim, Index, upper
from doccc.ir.program import Growth, Role
from doccc.ir.types import DType


def paired(patterns: Mapping[str, str], outputs: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """The input that each output feeds. A `*` matches the same text in both names."""
    pairs: dict[str, str] = {}
    for pattern, template in patterns.items():
        option = f"--state {pattern}={template}"
        require(pattern.count("*") == template.count("*"), f"{option} needs as many * on both sides")
        matcher = re.compile("(.*)".join(map(re.escape, pattern.split("*"))))
        matches = list(filter(None, map(matcher.fullmatch, outputs)))
        require(matches, f"{option} names no output; the model has {', '.join(map(repr, outputs))}")
        for match in matches:
            pieces = zip(template.split("*"), (*match.groups(), ""), strict=True)
            name = "".join(fixed + found for fixed, found in pieces)
            require(
                name in inputs, f"{option}: there is no input {name!r}, only {', '.join(map(repr, inputs))}"
            )
            require(name not in pairs.values(), f"{option}: two outputs would feed the input {name!r}")
            require(
                pairs.setdefault(match.string, name) == name, f"{option}: {match.string!r} is paired twice"
            )
    return pairs


@dataclass(frozen=True)
class StateInput:
    """`value` is what the model sees of `table`: all of it, or as much as is filled along `axis`."""

    name: str
    table: Tensor
    value: Tensor
    axis: int | None = None

    @staticmethod
    def declared(graph: Graph, name: str, shape: Shape, dtype: DType, next_shape: Shape) -> "StateInput":
        """`next_shape` is that of the output which feeds it, or else empty if no size is open."""
        open_axes = [axis for axis, size in enumerate(shape) if dims_in(size)]
        if not open_axes:
            table = graph.input(name, shape, dtype, Role.STATE)
            return StateInput(name, table, table)
        require(len(next_shape) == len(shape), f"the state {name!r} is fed with the shape {text(next_shape)}")
        sizes = [graph.rules.declared(size) for size in shape]
        for axis in open_axes:
            grows = next_shape[axis] != graph.unified(shape[axis])
            require(grows, f"the state {name!r} needs one size for {text(sizes[axis])}. Give it with --dim")
        axis, length = open_axes[0], sizes[open_axes[0]]
        require(
            len(open_axes) == 1 and isinstance(length, Dim) and length.low == 0,
            f"the state {name!r} has the shape {text(shape)}, but may grow only along one named dimension, "
            "from empty. Fix the others, and give that one a range such as --dim NAME=0..4096",
        )
        assert isinstance(length, Dim)
        capacity = replaced(shape, axis, max(length.high, upper(next_shape[axis])))
        table = graph.input(name, capacity, dtype, Role.STATE, growth=Growth(axis, length, length))
        return StateInput(name, table, caches.filled_part(table, axis, graph.unified(length)), axis)

    def feed(self, new: Tensor) -> None:
        graph, axis = new.graph, self.axis
        if axis is None:
            graph.write(self.table, new)
            return
        complaint = f"the state {self.name!r} of {text(self.value.shape)} is fed with {text(new.shape)}"
        for own, given in zip(replaced(self.table.shape, axis), replaced(new.shape, axis), strict=True):
            require_equal(own, given, complaint)
        require(new.dtype is self.table.dtype, f"the state {self.name!r} is fed with {new.dtype} values")
        length: Index = new.shape[axis]
        require(not set(dims_in(length)) & set(graph.inner_dims), f"{complaint}, which the data decide")
        graph.write(self.table, caches.stored_in(self.table, new, axis), length)
