"""Loops, branches, and sizes that the data decide. Each body is a function that is traced once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from doccc.frontend.graph import Graph, Point, Tensor, combine
from doccc.frontend.ops import views
from doccc.frontend.scopes import Construct, Scope
from doccc.frontend.sizes import (
    Shape,
    SizeMismatchError,
    equal,
    is_empty,
    require,
    require_equal,
    same_shape,
    text,
)
from doccc.ir.addressing import dims_in, ravel
from doccc.ir.control import SUBVIEW_ALIGNMENT, Branch, Define, Repeat, Subview
from doccc.ir.expr import Buffer, Expr
from doccc.ir.index import Dim, Index, bounds, ceil_div, maximum, minimum, product, upper
from doccc.ir.operations import Op
from doccc.ir.types import DType

UNBOUNDED = 1 << 62
_MOST_STACKED_BYTES = 1 << 34


@dataclass(frozen=True)
class Iteration:
    """What a loop's body gives: the next state, a slice of each stacked output, and whether to go on."""

    state: Sequence[Tensor]
    outputs: Sequence[Tensor] = ()
    goes_on: Tensor | None = None


def loop(
    graph: Graph,
    count: Index,
    state: Sequence[Tensor],
    body: Callable[[Index, list[Tensor]], Iteration],
    starts: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `body(counter, state)` up to `count` times, and gives the last state and the stacked outputs.

    The state lies in two slots that take turns, so an iteration copies nothing. Where it is stacked too,
    the stack itself holds it.
    """
    count = maximum(count, 0)
    counter = graph.counter(max(upper(count) - 1, 0))
    scope = Scope(counter, remaining=count - 1 - counter)
    current = [Tensor(graph, graph.buffer(x.shape, x.dtype)) for x in state]
    with graph.scopes.inside(scope):
        graph.scopes.bind(counter, *(x.buffer.name for x in current))
        result = body(counter, list(current))
    _check_iteration(graph, current, result, count)
    if upper(count) == 0:
        return list(state), [graph.full((0, *y.shape), 0, y.dtype) for y in result.outputs]

    stops = not all(flag is None or _is_true(flag) for flag in (starts, result.goes_on))
    trips = graph.inner_dim("trips", 0, upper(count)) if stops else None
    done = trips or count
    stacks = {y: _Slots(graph, count + (y in result.state), y) for y in dict.fromkeys(result.outputs)}
    bases, finals, unwritten = [stack.base for stack in stacks.values()], [], dict(stacks)
    for first, old, new in zip(state, current, result.state, strict=True):
        stack = unwritten.pop(new, None)
        slots = stack or _Slots(graph, 1 if new is old else 2, old)
        slots.write(0, first)
        slots.name(old.buffer, counter)
        if stack or new is not old:
            with graph.scopes.inside(scope):
                slots.write(counter + 1, new)
        bases.append(slots.base)
        finals.append(slots.read(done))
    condition = graph.buffer((), DType.I64) if stops else None
    if condition:
        _write(condition, 0, _as_scalar(starts or graph.size(1)))
    with graph.scopes.inside(scope):
        for y, stack in unwritten.items():
            stack.write(counter, y)
        if condition:
            _write(condition, 0, _as_scalar(result.goes_on or graph.size(1)))
    graph.scopes.add(Construct(Repeat(counter, count, (), condition, trips), (scope,)), bases, trips)
    graph.scopes.bind(*(final.buffer.name for final in finals))
    return finals, [stacks[y].stacked(int(y in result.state), done) for y in result.outputs]


def _check_iteration(graph: Graph, current: Sequence[Tensor], result: Iteration, count: Index) -> None:
    require(len(current) == len(result.state), f"its body must give {len(current)} values to carry")
    for old, new in zip(current, result.state, strict=True):
        require(
            old.dtype is new.dtype and same_shape(old.shape, new.shape),
            f"a carried value goes from {old.dtype}{text(old.shape)} to {new.dtype}{text(new.shape)}, "
            "but must keep its type and shape",
        )
    for y in result.outputs:
        require(
            graph.scopes.is_visible(y.shape), "the shape of an output that it stacks differs by iteration"
        )
        require(
            upper(count) * y.buffer.most_bytes <= _MOST_STACKED_BYTES,
            "it stacks an output of each iteration, so it needs a trip count or a --bound on their number",
        )


def _is_true(flag: Tensor) -> bool:
    value = flag.graph.known(flag)
    return value is not None and bool(value.item())


def _as_scalar(x: Tensor) -> Tensor:
    return views.reshape(x, ()).to(DType.I64)


def _write(base: Buffer, offset: Index, x: Tensor) -> None:
    if not is_empty(x.shape):
        x.graph.scopes.add_subview(Subview(x.graph.stored(x).buffer, base, offset), is_written=True)


class _Slots:
    """A base with room for `count` values that are shaped like `x`. Two slots take turns."""

    def __init__(self, graph: Graph, count: Index, x: Tensor) -> None:
        self._graph, self._shape, self._dtype = graph, x.shape, x.dtype
        self._period = count if count in (1, 2) else None
        unit, size = SUBVIEW_ALIGNMENT // x.dtype.size, product(x.shape)
        self._stride = ceil_div(size, unit) * unit
        self._is_dense = self._stride == size
        self.base = graph.buffer((count, *(x.shape if self._is_dense else [self._stride])), x.dtype)

    def write(self, position: Index, x: Tensor) -> None:
        _write(self.base, self._offset(position), x)

    def name(self, buffer: Buffer, position: Index) -> None:
        self._graph.scopes.add_subview(Subview(buffer, self.base, self._offset(position)), is_written=False)

    def read(self, position: Index) -> Tensor:
        self.name(buffer := self._graph.buffer(self._shape, self._dtype), position)
        return Tensor(self._graph, buffer)

    def stacked(self, first: int, count: Index) -> Tensor:
        def value(i: Point) -> Expr:
            return self.base[(i[0] + first, *(i[1:] if self._is_dense else [ravel(i[1:], self._shape)]))]

        return self._graph.map((count, *self._shape), value, self._dtype)

    def _offset(self, position: Index) -> Index:
        return (position % self._period if self._period else position) * self._stride


def scan(
    state: Sequence[Tensor],
    sequences: Sequence[Tensor],
    body: Callable[[list[Tensor], list[Tensor]], Iteration],
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop along the first axis of the sequences, whose body takes the state and an element of each."""
    count = sequences[0].shape[0]
    for x in sequences:
        require_equal(x.shape[0], count, f"it scans {text(count)} and {text(x.shape[0])} elements together")
    return loop(
        sequences[0].graph, count, state, lambda n, old: body(old, [views.select(x, 0, n) for x in sequences])
    )


def branch(
    condition: Tensor, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """The results of one arm. Where the arms' sizes differ, the data decide the result's."""
    graph, scopes = condition.graph, (Scope(), Scope())
    if (known := graph.known(condition)) is not None:
        return list(then() if known.item() else otherwise())
    flag = graph.stored(_as_scalar(condition.to(DType.BOOL))).buffer
    arms = []
    for scope, arm in zip(scopes, (then, otherwise), strict=True):
        try:
            with graph.scopes.inside(scope):
                arms.append(arm())
        except SizeMismatchError as error:
            error.is_conditional = True
            raise
    require(len(arms[0]) == len(arms[1]), "its branches give different numbers of values")
    bases: list[Buffer] = []

    def joined(pair: Sequence[Tensor], size: Index) -> Buffer:
        bases.append(base := graph.buffer((size,), pair[0].dtype))
        for scope, x in zip(scopes, pair, strict=True):
            with graph.scopes.inside(scope):
                _write(base, 0, x)
        return base

    found: dict[tuple[Index, Index], tuple[Dim, Buffer]] = {}

    def joined_size(a: Index, b: Index) -> Index:
        if equal(a, b):
            return a
        if (a, b) not in found:
            dim = graph.inner_dim("size", max(min(bounds(a)[0], bounds(b)[0]), 0), max(upper(a), upper(b)))
            found[a, b] = (
                dim,
                joined([_size_in(graph, *pair) for pair in zip(scopes, (a, b), strict=True)], 1),
            )
        return found[a, b][0]

    subviews = []
    for a, b in zip(*arms, strict=True):
        require(
            (a.rank, a.dtype) == (b.rank, b.dtype),
            f"its branches give {a.dtype}{text(a.shape)} and {b.dtype}{text(b.shape)}, not one type and rank",
        )
        shape: Shape = tuple(map(joined_size, a.shape, b.shape))
        subviews.append(Subview(graph.buffer(shape, a.dtype), joined((a, b), product(map(upper, shape))), 0))
    graph.scopes.add(Construct(Branch(flag, (), ()), scopes), bases)
    for dim, scalar in found.values():
        graph.scopes.add(Construct(Define(dim, scalar)), (), dim)
    for subview in subviews:
        graph.scopes.add_subview(subview, is_written=False)
        graph.scopes.bind(subview.buffer.name)
    return [Tensor(graph, subview.buffer) for subview in subviews]


def _size_in(graph: Graph, scope: Scope, size: Index) -> Tensor:
    with graph.scopes.inside(scope):
        return graph.size(size)


def size_from(scalar: Tensor, most: int) -> Index:
    """The size that an integer holds, or the nearest to it from 0 to `most`.

    Where the model needs it to equal another size, the two are unified, and a run checks that they are equal.
    """
    graph = scalar.graph
    if (known := graph.sizes(scalar)) is not None:
        return maximum(minimum(known[0], most), 0)
    if most <= 0:
        return 0
    dim = graph.inner_dim("size", 0, most)
    graph.measured.append(dim)
    size, value = graph.unified(dim), _as_scalar(scalar)
    if size is dim:
        graph.scopes.add(Construct(Define(dim, graph.stored(value).buffer)), (), dim)
        return dim
    is_set = set(dims_in(size)) <= {*graph.given_dims, *graph.inner_dims}
    require(
        is_set and graph.scopes.is_visible([size]), f"its size must be {text(size)}, which is found later"
    )
    checked = combine(Op.SAME_SIZE, value, graph.size(size))
    graph.scopes.add_check(Construct(Define(dim, graph.stored(checked).buffer)))
    return size
