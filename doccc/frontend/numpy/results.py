"""What a function returns, as the library's outputs and a description of how to put the result together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy import views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.frames import Closure
from doccc.frontend.numpy.inputs import Inputs
from doccc.frontend.numpy.joins import settled
from doccc.frontend.numpy.places import OpenIf
from doccc.frontend.numpy.series import Series
from doccc.frontend.numpy.surroundings import map_items
from doccc.frontend.numpy.values import (
    INT,
    Array,
    Either,
    Plane,
    Scalar,
    Selection,
    Storage,
    Value,
    is_number,
    is_python_number,
    part_type,
)
from doccc.frontend.ops import scalar
from doccc.ir.addressing import dims_in, ravel
from doccc.ir.index import Index
from doccc.ir.signature import Port


@dataclass(frozen=True)
class Output:
    """An array, or else a number that the output holds. A complex one's port has a last axis of two."""

    position: int
    dtype: np.dtype[Any]
    is_number: bool = False
    is_python: bool = False


@dataclass(frozen=True)
class Argument:
    """The caller's own array, or a view of it. The offset from its address and the strides are in bytes."""

    leaf: int
    view: tuple[int, np.dtype[Any], tuple[int, ...], tuple[int, ...]] | None = None


@dataclass(frozen=True)
class Choice:
    """One of the options, by the number in an output."""

    which: Output
    options: tuple[Any, ...]


class Results:
    """With no `inputs`, every array and number is an output of its own, even a constant or an argument."""

    def __init__(self, b: Builder, inputs: Inputs | None) -> None:
        self._b, self._inputs = b, inputs
        self._outputs: dict[Array, Output] = {}
        self.ports: list[Port] = []

    @property
    def has_found_sizes(self) -> bool:
        """Whether an output's shape needs a dimension that the function's body sets."""
        return any(dim not in self._b.examples for port in self.ports for dim in dims_in(*port.shape))

    def described(self, value: Value) -> Value:
        """The value with an `Output`, an `Argument` or a `Choice` for each part that only a run can give."""
        if isinstance(value, tuple | list | dict):
            return map_items(self.described, value)
        if isinstance(value, Either):
            return self._choice(value) if self._inputs else self.described(settled(self._b, value))
        if isinstance(value, Scalar) or (is_number(value) and not self._inputs):
            x = views.as_array(self._b, value)
            return Output(self._port(x), x.dtype, is_number=True, is_python=is_python_number(value))
        if isinstance(value, Array | Selection):
            x = views.as_array(self._b, value)
            if not self._inputs:
                return Output(self._port(x), x.dtype)
            if x not in self._outputs and not (x.storage.is_argument and self._argument(x)):
                self._outputs[x] = Output(self._port(x), x.dtype)
            return self._outputs.get(x) or self._argument(x)
        if isinstance(value, Closure | Series):
            raise InputError(
                f"it cannot return {'a function' if isinstance(value, Closure) else 'an iterator'}"
            )
        return value

    def _choice(self, either: Either) -> Choice:
        """The outputs of the options that were not chosen stay unwritten."""
        b, options = self._b, []
        start = b.place
        for number, option in enumerate(either.options):
            known = dict(self._outputs)
            b.place = arm = start.arm()
            options.append(self.described(option))
            start.statements.append(OpenIf(scalar.equal(either.choice, number), arm.statements, [], b.source))
            self._outputs = known
        b.place = start
        return Choice(self.described(Scalar(either.choice, INT, is_python=True)), tuple(options))

    def _port(self, x: Array) -> int:
        position, last = len(self.ports), [[0], [1]] if x.dtype.kind == "c" else [[]]
        shape: tuple[Index, ...] = (*x.shape, *[2] * len(last[0]))
        self.ports.append(Port(f"output{position}", shape, part_type(x.dtype), f"out{position}"))
        planes = tuple(Plane(self.ports[-1].buffer, (*x.axes, *part)) for part in last)
        self._b.fill(Array(Storage(0), x.dtype, x.shape, planes), x.at)
        return position

    def _argument(self, x: Array) -> Argument | None:
        """None if the view follows the data or an integer argument."""
        assert self._inputs
        given = {
            leaf: y
            for leaf, y in self._inputs.values.items()
            if isinstance(y, Array) and y.storage is x.storage
        }
        for leaf in (leaf for leaf, y in given.items() if y == x):
            return Argument(leaf)
        leaf, whole = next(iter(given.items()))
        numbers = [_start_of(x) - _start_of(whole), *views.strides_of(x), *x.shape]
        fixed = [number for number in numbers if isinstance(number, int)]
        if len(fixed) < len(numbers):
            return None
        offset, *strides = (number * part_type(x.dtype).size for number in fixed[: 1 + x.rank])
        return Argument(leaf, (offset, x.dtype, tuple(fixed[1 + x.rank :]), tuple(strides)))


def _start_of(x: Array) -> Index:
    buffer, indices = x.planes_at([0] * x.rank)[0]
    return ravel(indices, buffer.shape)
