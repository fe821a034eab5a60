"""PyTorch's higher-order operators, whose bodies are graphs of their own."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.ops import control
from doccc.ir.index import Index, Symbolic, maximum
from doccc.ir.types import DType

Run: TypeAlias = Callable[[Any, Sequence[Any]], Any]
"""Imports a graph module on these arguments."""

_LESS = (operator.lt, torch.ops.aten.lt.Scalar, torch.ops.aten.lt.Tensor)
_PLUS = (operator.add, torch.ops.aten.add.Scalar, torch.ops.aten.add.Tensor)


def as_tensor(graph: Graph, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return graph.size(value) if isinstance(value, Symbolic) else graph.constant(value)


def _cond(
    graph: Graph, run: Run, flag: Any, then: Any, otherwise: Any, operands: Sequence[Any]
) -> list[Tensor]:
    def arm(module: Any) -> list[Tensor]:
        return [as_tensor(graph, value) for value in run(module, operands)]

    return control.branch(as_tensor(graph, flag), lambda: arm(then), lambda: arm(otherwise))


def _scan(
    graph: Graph,
    run: Run,
    module: Any,
    state: Sequence[Tensor],
    sequences: Sequence[Tensor],
    others: Sequence[Any],
) -> list[Tensor]:
    def body(old: list[Tensor], items: list[Tensor]) -> control.Iteration:
        results = run(module, [*old, *items, *others])
        return control.Iteration(results[: len(state)], results[len(state) :])

    last, stacked = control.scan(state, sequences, body)
    return last + stacked


def _map(
    graph: Graph, run: Run, module: Any, sequences: Sequence[Tensor], others: Sequence[Any]
) -> list[Tensor]:
    return _scan(graph, run, module, [], sequences, others)


def _while_loop(
    graph: Graph, run: Run, test: Any, module: Any, carried: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    if counting := _counting(graph, test, module, [*carried, *others], len(carried)):
        return _counted_loop(graph, run, module, carried, others, *counting)

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        return as_tensor(graph, run(test, [*state, *others]))

    def body(_: Index, old: list[Tensor]) -> control.Iteration:
        new = _alike(graph, run(module, [*old, *others]), old)
        return control.Iteration(new, goes_on=goes_on(new))

    state = [as_tensor(graph, value) for value in carried]
    return control.loop(graph, control.UNBOUNDED, state, body, goes_on(state))[0]


def _alike(graph: Graph, values: Sequence[Any], state: Sequence[Tensor]) -> list[Tensor]:
    return [as_tensor(graph, value).to(old.dtype) for value, old in zip(values, state, strict=True)]


def _counting(
    graph: Graph, test: Any, module: Any, arguments: Sequence[Any], carried: int
) -> tuple[int, Index, Index] | None:
    """The position, start and stop of `i`, in a loop that runs while `i < stop` and adds 1 to it.

    This is how PyTorch spells a `for` loop, and it need not wait for a condition.
    """
    formals, comparison = list(test.graph.find_nodes(op="placeholder")), test.graph.output_node().args[0]
    if getattr(comparison, "target", None) not in _LESS or comparison.args[0] not in formals[:carried]:
        return None
    position, stop = formals.index(comparison.args[0]), comparison.args[1]
    own, following = (
        module.graph.find_nodes(op="placeholder")[position],
        module.graph.output_node().args[0][position],
    )
    if getattr(following, "target", None) not in _PLUS or following.args != (own, 1) or following.kwargs:
        return None
    stop = arguments[formals.index(stop)] if stop in formals[carried:] else stop
    first, last = _integer(graph, arguments[position]), _integer(graph, stop)
    return None if first is None or last is None else (position, first, maximum(last, first))


def _integer(graph: Graph, value: Any) -> Index | None:
    if isinstance(value, Tensor) and value.dtype in (DType.I32, DType.I64) and not value.rank:
        sizes = graph.sizes(value)
        return sizes[0] if sizes else None
    return value if isinstance(value, int | Symbolic) else None


def _counted_loop(
    graph: Graph,
    run: Run,
    module: Any,
    carried: Sequence[Any],
    others: Sequence[Any],
    position: int,
    start: Index,
    stop: Index,
) -> list[Any]:
    def with_counter(state: Sequence[Tensor], value: Index) -> list[Any]:
        counter = carried[position]
        return [
            *state[:position],
            graph.size(value, counter.dtype) if isinstance(counter, Tensor) else value,
            *state[position:],
        ]

    def without_counter(values: Sequence[Any]) -> list[Any]:
        return [*values[:position], *values[position + 1 :]]

    def body(counter: Index, old: list[Tensor]) -> control.Iteration:
        results = run(module, [*with_counter(old, start + counter), *others])
        return control.Iteration(_alike(graph, without_counter(results), old))

    state = [as_tensor(graph, value) for value in without_counter(carried)]
    return with_counter(control.loop(graph, stop - start, state, body)[0], stop)


HIGHER_ORDER: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "map_impl": _map,
    "scan": _scan,
    "while_loop": _while_loop,
}
