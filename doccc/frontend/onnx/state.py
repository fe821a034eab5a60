"""Turns the inputs that an ONNX model's outputs feed into state, which starts as zeros or empty."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol

from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.onnx.decoders import check_one_decoder
from doccc.frontend.ops import caches
from doccc.frontend.sizes import Shape, replaced, require, require_equal, text
from doccc.ir.addressing import dims_in
from doccc.ir.conditions import largest_allowed
from doccc.ir.index import Dim, Index, bounds, upper
from doccc.ir.signature import Growth, Role, Signature
from doccc.ir.types import DType

_GROWTH = (
    "the state {name!r} has the shape {shape}, but may grow only along one named dimension, "
    "from empty. Fix the others, and give that one a range such as --dim NAME=0..4096"
)


class Ports(Protocol):
    """What `plan_state` asks of a model."""

    inputs: dict[str, Shape]
    outputs: list[str]

    def stateless(self, caches: Mapping[str, int]) -> Signature: ...


@dataclass(frozen=True)
class StateType:
    """A cache has its capacity in `shape`, and grows along `axis`."""

    shape: Shape
    axis: int | None = None


@dataclass(frozen=True)
class StatePlan:
    """`feeds` has the input that each output feeds, and `types` has those inputs.

    `future_caches` are plain inputs that will be caches, with their axes, while their capacity is found.
    """

    feeds: Mapping[str, str]
    types: Mapping[str, StateType]
    future_caches: Mapping[str, int] = field(default_factory=dict)


def plan_state(patterns: Mapping[str, str], models: Sequence[Ports]) -> StatePlan:
    """An output of one of a library's functions may feed the input of any."""
    outputs = list(dict.fromkeys(name for model in models for name in model.outputs))
    feeds = _paired(patterns, outputs, list(dict.fromkeys(name for model in models for name in model.inputs)))
    for model in models:
        check_one_decoder(model.inputs, feeds.values())
        fed = Counter(feeds[output] for output in model.outputs if output in feeds)
        for name, count in fed.items():
            require(count == 1, f"--state has two outputs feed the input {name!r}")

    @cache
    def stateless(position: int) -> Signature:
        shapes = {name: shape for name, shape in models[position].inputs.items() if name in feeds.values()}
        return models[position].stateless({n: axes[-1] for n in shapes if (axes := _open_axes(shapes[n]))})

    return StatePlan(feeds, {name: _type_of(name, feeds, models, stateless) for name in feeds.values()})


def _open_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if dims_in(size)]


def _paired(patterns: Mapping[str, str], outputs: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """A `*` matches the same text in both names."""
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
            require(
                pairs.setdefault(match.string, name) == name, f"{option}: {match.string!r} is paired twice"
            )
    return pairs


def _type_of(
    name: str, feeds: Mapping[str, str], models: Sequence[Ports], stateless: Callable[[int], Signature]
) -> StateType:
    """A cache's capacity follows from the most that one call may leave in it."""
    read = [model.inputs[name] for model in models if name in model.inputs]
    shape = next((own for own in read if dims_in(*own)), None)
    if shape is None:
        return StateType(read[0])
    open_axes = _open_axes(shape)
    axis = open_axes[0]
    lengths, is_filled_elsewhere = [upper(own[axis]) for own in read if len(own) == len(shape)], False
    for position, model in enumerate(models):
        if name not in map(feeds.get, model.outputs):
            continue
        ports = stateless(position)
        (fed,) = (port.shape for port in ports.outputs if feeds.get(port.name) == name)
        require(len(fed) == len(shape), f"the state {name!r} is fed with the shape {text(fed)}")
        lengths.append(largest_allowed(fed[axis], ports.conditions))
        is_filled_elsewhere |= name not in model.inputs
        for own in (port.shape for port in ports.inputs if port.name == name):
            for size in (own[axis] for axis in open_axes if own[axis] == fed[axis]):
                is_passed_on = len(models) > 1 and len(open_axes) == 1
                require(
                    is_passed_on, f"the state {name!r} needs one size for {text(size)}. Give it with --dim"
                )
    starts_empty = is_filled_elsewhere or bounds(shape[axis])[0] == 0
    require(len(open_axes) == 1 and starts_empty, _GROWTH.format(name=name, shape=text(shape)))
    return StateType(replaced(shape, axis, max(lengths)), axis)


@dataclass(frozen=True)
class StateTensor:
    """`value` is what the model sees of `table`: all of it, or as much as is filled along `axis`."""

    name: str
    table: Tensor
    value: Tensor
    axis: int | None = None

    @staticmethod
    def read(graph: Graph, name: str, shape: Shape, dtype: DType, kept: StateType) -> "StateTensor":
        """For a model that has it as an input."""
        if (axis := kept.axis) is None:
            table = graph.input(name, shape, dtype, Role.STATE)
            return StateTensor(name, table, table)
        length = graph.rules.declared(shape[axis])
        require(isinstance(length, Dim), _GROWTH.format(name=name, shape=text(shape)))
        assert isinstance(length, Dim)
        capacity = replaced(shape, axis, kept.shape[axis])
        table = graph.input(name, capacity, dtype, Role.STATE, Growth(axis, length, length))
        return StateTensor(name, table, caches.filled_part(table, axis, graph.unified(length)), axis)

    @staticmethod
    def unread(name: str, new: Tensor, kept: StateType) -> "StateTensor":
        """For a model that only fills it, for other functions."""
        growth = None if kept.axis is None else Growth(kept.axis, None, 0)
        table = new.graph.input(name, kept.shape, new.dtype, Role.STATE, growth)
        return StateTensor(name, table, table, kept.axis)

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
