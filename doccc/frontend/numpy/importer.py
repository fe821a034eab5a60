"""A Python function and the arguments of one call in, an imperative program out."""

from __future__ import annotations

import inspect
import math
import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import reduce
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.frontend import limits
from doccc.frontend.graph import Graph
from doccc.frontend.numpy.assumptions import Assumptions, RetryError
from doccc.frontend.numpy.builder import Builder, PathEndsError
from doccc.frontend.numpy.inputs import Inputs, Layout, Leaf, overlapping
from doccc.frontend.numpy.places import OpenIf, finished
from doccc.frontend.numpy.results import Results
from doccc.frontend.numpy.statements import TooLongError, Tracer
from doccc.frontend.numpy.surroundings import Getter, Guard, Surroundings, is_array, map_items, rebuilt
from doccc.frontend.numpy.values import Array, Value
from doccc.frontend.ops import scalar
from doccc.frontend.ports import renamed
from doccc.frontend.size_rules import SizeRules
from doccc.frontend.sizes import require
from doccc.ir.imperative import imperative_program
from doccc.ir.nests import Source
from doccc.ir.program import Program
from doccc.ir.signature import Port, Signature
from doccc.options import ImportOptions
from doccc.runtime.arrays import CuPy, framework_of
from doccc.wrapped import unwrapped

_MOST_LEAVES = 1024


@dataclass(frozen=True)
class Traced:
    """A program, and what its caller must know.

    The leaves are the arrays and numbers in the arguments, and then the arrays that the `getters` find in the
    function's surroundings. It is right while the `guards` hold and the `fixed` leaves are unchanged.
    """

    program: Program
    leaves: Sequence[Leaf]
    inputs: Inputs
    result: Value
    getters: Sequence[Getter]
    guards: Sequence[Guard]
    fixed: Sequence[int]


def is_number_leaf(value: object) -> bool:
    """A bool or an enum's member mostly chooses between pieces of code, so each has its own program."""
    return isinstance(value, int | float | complex | np.number) and not isinstance(value, bool | Enum)


def layout_of(name: str, array: Any) -> Layout:
    if isinstance(framework_of(array.__class__), CuPy):
        return Layout(array.data.ptr, array.dtype, array.shape, array.strides)
    if type(array) not in (np.ndarray, np.memmap):
        raise InputError(f"{name!r} is a {type(array).__name__}: pass a plain NumPy or CuPy array")
    return Layout(array.ctypes.data, array.dtype, array.shape, array.strides)


@dataclass(frozen=True)
class _Place:
    """Stands for a leaf among the arguments."""

    leaf: int


@dataclass
class _Call:
    """What stays the same from one try at a trace to the next."""

    function: FunctionType
    options: ImportOptions
    standalone: bool
    leaves: list[Leaf] = field(default_factory=list)
    getters: dict[Hashable, tuple[int, Getter]] = field(default_factory=dict)
    groups: list[set[int]] = field(default_factory=list)
    assumptions: Assumptions = field(default_factory=Assumptions)

    def add_leaf(self, name: str, value: Any) -> int:
        complaint = (
            f"the arguments hold more than the limit of {_MOST_LEAVES} arrays and numbers: pass an array"
        )
        require(len(self.leaves) < _MOST_LEAVES, complaint)
        while any(leaf.name == name for leaf in self.leaves):
            name += "_"
        if is_array(value):
            layout = layout_of(name, value)
            value = _dense(layout) if self.standalone else layout
        self.leaves.append(Leaf(name, value))
        return len(self.leaves) - 1

    def with_places(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple | list | dict):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            return rebuilt(value, [self.with_places(f"{name}_{key}", item) for key, item in pairs])
        if isinstance(value, set):
            return frozenset(value)
        return _Place(self.add_leaf(name, value)) if is_array(value) or is_number_leaf(value) else value


def trace(
    function: FunctionType,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    options: ImportOptions,
    standalone: bool = False,
) -> Traced:
    """A `standalone` program takes dense arrays that do not overlap, and its global arrays are constants."""
    call = _Call(function, options, standalone)
    code = function.__code__
    names = [
        *code.co_varnames[: code.co_argcount],
        *(f"argument{n}" for n in range(code.co_argcount, len(arguments))),
    ]
    placed = [call.with_places(name, value) for name, value in zip(names, arguments, strict=False)]
    named = {name: call.with_places(name, value) for name, value in keywords.items()}
    while True:
        try:
            return _trace_once(call, placed, named)
        except RetryError:
            continue


def import_function(function: Any, examples: Any, options: ImportOptions) -> Program:
    """For `doccc.compile`. The examples are a tuple of arguments, or a dict of them by name."""
    function = unwrapped(function)
    require(examples is not None, f"{function.__name__} needs example arguments, as a tuple")
    for keyword in ("dims", "shapes", "state"):
        require(
            not getattr(options, keyword),
            f"{keyword} does not go with a function, whose examples fix its shapes",
        )
    by_name = examples if isinstance(examples, dict) else {}
    in_order = () if by_name else examples if isinstance(examples, tuple | list) else (examples,)
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*in_order, **by_name)
    except TypeError as error:
        raise InputError(f"the examples do not fit {function.__name__}: {error}") from error
    program = trace(function, bound.args, bound.kwargs, options, standalone=True).program
    signature = program.signature
    inputs = _named(signature.inputs, options.input_names, "input")
    outputs = _named(signature.outputs, options.output_names, "output")
    return replace(program, signature=replace(signature, inputs=inputs, outputs=outputs))


def _named(ports: Sequence[Port], given: Sequence[str] | None, kind: str) -> tuple[Port, ...]:
    names = renamed([port.name for port in ports], given, kind)
    return tuple(replace(port, name=name) for port, name in zip(ports, names, strict=True))


def _trace_once(call: _Call, arguments: list[Any], keywords: dict[str, Any]) -> Traced:
    b = Builder(call.assumptions, Graph(SizeRules(call.options)))
    body = b.place.statements
    b.graph.source = _source_of(call.function)
    inputs = Inputs(b, call.leaves, call.groups, call.standalone)

    def array_at(name: str, key: Hashable, getter: Getter) -> Value:
        if call.standalone:
            return constant_array(b, name, getter())
        if key not in call.getters:
            call.getters[key] = call.add_leaf(name, getter()), getter
            raise RetryError
        return inputs.values[call.getters[key][0]]

    surroundings, checked = Surroundings(array_at), len(body)
    value = run_tracer(
        b, surroundings, call.function, *_filled([arguments, keywords], inputs.values.__getitem__)
    )
    if not call.standalone and (groups := overlapping(call.leaves, inputs.written)) != call.groups:
        call.groups = groups
        raise RetryError
    results = Results(b, None if call.standalone else inputs)
    result = results.described(value)
    signature = Signature(tuple(inputs.dims.values()), inputs.ports, tuple(results.ports))
    if inputs.conditions and inputs.written and not results.has_found_sizes:
        # A fault does not stop a program, and a call that is refused must leave its arguments as they were.
        body[checked:] = [OpenIf(reduce(scalar.both, inputs.conditions), body[checked:], [], b.source)]
    program = imperative_program(signature, finished(body), b.graph.constants)
    fixed = [number for number, leaf in enumerate(call.leaves) if leaf.name in call.assumptions.fixed]
    getters = [getter for _, getter in call.getters.values()]
    return Traced(program, call.leaves, inputs, result, getters, surroundings.guards, fixed)


def _source_of(function: FunctionType) -> Source:
    code = function.__code__
    return Source(function.__name__, Path(code.co_filename).name, code.co_firstlineno)


def constant_array(b: Builder, name: str, array: Any) -> Array:
    layout_of(name, array)
    return replace(b.constant(np.array(array.get() if hasattr(array, "get") else array)), is_writable=False)


def run_tracer(
    b: Builder,
    surroundings: Surroundings,
    function: FunctionType,
    arguments: list[Value],
    keywords: dict[str, Value],
) -> Value:
    """What the function returns. One error lists every place that cannot be compiled."""
    tracer, start = Tracer(b, surroundings), b.place
    try:
        value = tracer.call(function, arguments, keywords)
    except PathEndsError:
        value, b.place = None, start
    except (TooLongError, RecursionError) as error:
        limit = f"{limits.MOST_NODES:,} statements, or nests too deeply"
        raise InputError(f"written out in full, {function.__name__} has more than {limit}") from error
    if tracer.errors:
        places = "\n".join(dict.fromkeys(tracer.errors))
        raise InputError(f"doccc cannot compile {function.__name__}:\n{textwrap.indent(places, '  ')}")
    return value


def _filled(value: Any, leaf: Callable[[int], Value]) -> Value:
    if isinstance(value, tuple | list | dict):
        return map_items(lambda item: _filled(item, leaf), value)
    return leaf(value.leaf) if isinstance(value, _Place) else value


def _dense(layout: Layout) -> Layout:
    counts = (math.prod(layout.shape[axis + 1 :]) for axis in range(len(layout.shape)))
    return layout._replace(strides=tuple(count * layout.dtype.itemsize for count in counts))
