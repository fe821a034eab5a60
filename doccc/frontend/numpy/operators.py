"""Puts a user's operator into a model's graph.

If its loops can all be raised to nests, those join the graph and fuse like any others. If a serial loop or a
branch remains, its statements are kept aside, and the whole model becomes an imperative program around them.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType

import numpy as np

from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.numpy import views
from doccc.frontend.numpy.assumptions import Assumptions, RetryError
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.importer import constant_array, run_tracer
from doccc.frontend.numpy.joins import settled
from doccc.frontend.numpy.places import finished
from doccc.frontend.numpy.surroundings import Getter, Surroundings
from doccc.frontend.numpy.values import Array, Selection, Storage, Value, described, dtype_of, is_number
from doccc.frontend.sizes import require
from doccc.ir.addressing import dims_in
from doccc.ir.expr import Buffer, Space
from doccc.ir.imperative import Body, imperative_program
from doccc.ir.index import Dim, Symbolic, upper
from doccc.ir.program import Program
from doccc.ir.signature import Port, Signature
from doccc.ir.transform import replace_buffers
from doccc.ir.types import DType
from doccc.passes.loops import pure_nests


def apply_operator(
    graph: Graph, function: FunctionType, arguments: Sequence[Value], keywords: Mapping[str, Value]
) -> list[Tensor]:
    """The arguments may be tensors, sizes, constants, or lists of them."""
    given = list(_parts([*arguments, *keywords.values()]))
    tensors = [x for x in given if isinstance(x, Tensor)]
    dims = dims_in(
        *(size for x in tensors for size in x.shape), *(x for x in given if isinstance(x, Symbolic))
    )
    assumptions = Assumptions()
    while True:
        try:
            body, results = _traced(Builder(assumptions, graph), dims, function, arguments, keywords)
            break
        except RetryError:
            continue
    operands = dict.fromkeys(x.buffer for x in tensors if x.buffer.space is not Space.CONSTANT)
    signature = Signature(dims, _ports(operands), _ports(results))
    if pure := pure_nests(imperative_program(signature, body, graph.constants)):
        _include(graph, pure)
    else:
        graph.add_routine(body, list(operands), results)
    # NumPy lacks some narrow floats. They are float32 inside the function, and a result is rounded like them.
    narrow = next((x.dtype for x in tensors if not _is_numpys(x.dtype) and x.dtype.is_float), DType.F32)
    return [Tensor(graph, each).to(narrow if each.dtype is DType.F32 else each.dtype) for each in results]


def _traced(
    b: Builder,
    dims: Sequence[Dim],
    function: FunctionType,
    arguments: Sequence[Value],
    keywords: Mapping[str, Value],
) -> tuple[Body, list[Buffer]]:
    body = b.place.statements
    for dim in dims:
        b.declare(dim)

    def array_at(name: str, key: Hashable, getter: Getter) -> Value:
        return constant_array(b, name, getter())

    named = {name: _value_of(b, each) for name, each in keywords.items()}
    value = run_tracer(b, Surroundings(array_at), function, [_value_of(b, each) for each in arguments], named)
    results = []
    for each in settled(b, tuple(value) if isinstance(value, tuple | list) else (value,)):
        is_real = (is_number(each) or isinstance(each, Array | Selection)) and dtype_of(each).kind != "c"
        require(is_real, f"{function.__name__} must return real arrays or numbers, not {described(each)}")
        results.append(b.copy(views.as_array(b, each)).planes[0].buffer)
    return finished(body), results


def _value_of(b: Builder, given: Value) -> Value:
    """The function gets a copy of each tensor, so it may write to it."""
    if isinstance(given, tuple | list):
        return tuple(_value_of(b, item) for item in given)
    if isinstance(given, Tensor):
        b.largest_operand = max(b.largest_operand, upper(given.buffer.size))
        dtype = (given.dtype if _is_numpys(given.dtype) else given.dtype.value_type).numpy
        return b.copy(Array.over(Storage(0), dtype, [given.buffer]))
    if isinstance(given, np.ndarray):
        return b.constant(given)
    return b.integer(given) if isinstance(given, Symbolic) else given


def _is_numpys(dtype: DType) -> bool:
    return dtype is dtype.value_type or dtype is DType.F16


def _parts(value: Value) -> Iterable[Value]:
    return (part for item in value for part in _parts(item)) if isinstance(value, tuple | list) else [value]


def _ports(buffers: Iterable[Buffer]) -> tuple[Port, ...]:
    return tuple(Port(buffer.name, buffer.shape, buffer.dtype, buffer.name) for buffer in buffers)


def _include(graph: Graph, pure: Program) -> None:
    """The passes have given names of their own to what lies between the operands and the results."""
    between = (nest.buffer for nest in pure.nests if nest.buffer.name not in pure.signature.storages)
    renamed = {buffer.name: graph.buffer(buffer.shape, buffer.dtype) for buffer in between}
    renamed |= {
        name: graph.constant(x).buffer for name, x in pure.constants.items() if name not in graph.constants
    }
    for nest in pure.nests:
        sources = (*nest.sources, graph.source) if graph.source else nest.sources
        added = graph.add(replace(replace_buffers(nest, renamed), sources=sources))
        if nest.is_check or nest.buffer.name in pure.barriers:
            graph.scopes.current.checks.append(added.buffer.name)
