"""How indices and guards behave along a loop, and which loop gets vectors. Recipes and the emitter ask."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from doccc.backend_cpu.chip import Chip
from doccc.ir.addressing import Guard, ravel, stride
from doccc.ir.expr import Apply, Expr, Gather, Load, Update
from doccc.ir.index import Axis, Index, axes_of, ceil_div, minimum, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.products import BYTES, unwidened
from doccc.ir.transform import may_fault
from doccc.ir.traversal import accesses, axes_in, dependence, postorder
from doccc.ir.types import DType

HELD_TYPES = {
    DType.U8: {DType.BOOL, *BYTES},
    DType.I16: {*BYTES, DType.I16},
    DType.F32: {DType.BOOL, *BYTES, DType.I16, DType.U16, DType.I32, DType.U32, DType.F32},
    DType.F64: {DType.BOOL, DType.I64, DType.U64, DType.F64},
}
"""The values that are vectors in a loop, by the type that sets the width of its lanes."""

_SHUFFLED_LOADS: dict[Index | None, str] = {2: "load_every_other", -1: "load_backwards"}  # by stride


def lane_type(nest: Nest) -> DType | None:
    """The type that sets the width of the nest's lanes. None if all of its work would go lane by lane."""
    result = nest.value.dtype
    if result.is_float:
        return result
    if result is DType.BOOL and nest.combiner:
        return None
    varying = {result, *(node.dtype for node, axes in dependence(nest.value).items() if axes)}
    if result.size == DType.F64.size:
        # The C++ compiler does well with a scalar sum of narrower numbers, and a gather gains nothing.
        is_mixed = not varying <= HELD_TYPES[DType.F64]
        return None if may_fault(nest) or (is_mixed and nest.combiner) else DType.F64
    if result not in HELD_TYPES[DType.F32] or _chases_positions(nest):
        return None
    if varying <= HELD_TYPES[DType.U8]:
        return DType.U8
    if _is_short_arithmetic(nest):
        return DType.I16
    if varying <= HELD_TYPES[DType.F64] and not may_fault(nest):
        return DType.F64
    return DType.F32 if varying <= HELD_TYPES[DType.F32] or DType.F32 in varying else None


def _is_short_arithmetic(nest: Nest) -> bool:
    """Whether the nest is a map that computes only in int16, from loads of that type or of bytes."""
    if nest.value.dtype is not DType.I16 or nest.combiner or nest.update:
        return False
    varying = (node for node, axes in dependence(nest.value).items() if axes)
    return all(
        node.dtype is DType.I16 or (node.dtype in BYTES and isinstance(node, Load)) for node in varying
    )


def _chases_positions(nest: Nest) -> bool:
    """Whether one gather gives another its position. Lanes would only add moves in and out of them."""
    positions = (read.position for read in nest.reads if isinstance(read, Gather))
    return nest.value.dtype.is_integer and any(isinstance(read, Gather) for read in accesses(*positions))


def short_factors(term: Expr) -> tuple[Expr, Expr] | None:
    """Those of a product in int32, without their casts, if half a lane holds each."""
    if not (isinstance(term, Apply) and term.op is Op.MUL and term.dtype is DType.I32):
        return None
    left, right = map(unwidened, term.arguments)
    return (left, right) if {left.dtype, right.dtype} <= HELD_TYPES[DType.I16] else None


def lane_element(dtype: DType, lanes: DType) -> DType:
    """The type of the lane that holds a number of type `dtype`, among lanes as wide as `lanes`."""
    if lanes is DType.I16:
        return lanes
    return dtype if dtype.size == lanes.size else DType.I32


@lru_cache(maxsize=4096)
def lane_stride(index: Index, axis: Axis, lanes: int) -> Index | None:
    """How `index` moves from lane to lane, in vectors that start at multiples of `lanes`."""
    if (step := stride(index, axis)) is not None:
        return step
    vector, lane = Axis("vector", ceil_div(axis.extent, lanes)), Axis("lane", lanes)
    return stride(substitute(index, {axis: vector * lanes + lane}), lane)


def shuffled_load(load: Load, axis: Axis, dtype: DType, lanes: int) -> str | None:
    """The function that gives its lanes by whole loads and a shuffle, as for complex numbers' real parts."""
    is_wide = load.buffer.dtype is dtype and dtype.is_float and not load.guard
    return _SHUFFLED_LOADS.get(lane_stride(load.address, axis, lanes)) if is_wide else None


def limits_of(axis: Axis, conditions: Iterable[Index]) -> tuple[list[Index], Guard]:
    """The ends that the conditions set to a loop over `axis`, and the conditions that are no such end."""
    ends, others = [axis.extent], []
    for condition in conditions:
        step = stride(condition, axis)
        if isinstance(step, int) and step < 0:
            ends.append(ceil_div(substitute(condition, {axis: 0}) + 1, -step))
        else:
            others.append(condition)
    return ends, tuple(others)


def least(indices: Sequence[Index]) -> Index:
    return indices[0] if len(indices) == 1 else minimum(indices[0], least(indices[1:]))


def conditions_at(axis: Axis, inner: Iterable[Axis], guard: Guard) -> Guard:
    """The conditions that can first be tested in the loop over `axis`, which has the `inner` loops in it."""
    return tuple(c for c in guard if axis in axes_of(c) and axes_of(c).isdisjoint(inner))


def is_rectangle(guard: Guard, *axes: Axis) -> bool:
    """Whether the guard only ends each of the two axes early."""
    if any(set(axes) <= axes_of(condition) for condition in guard):
        return False
    return not any(limits_of(axis, conditions_at(axis, (), guard))[1] for axis in axes)


def vector_loops(nest: Nest, dtype: DType, chip: Chip) -> tuple[Axis, ...]:
    """The nest's loops down to the one that steps by vectors of `dtype`, or none if scalars are faster.

    Vectors lie along the nest's last axis or its last reduced one, whichever suits its accesses.
    """
    if nest.scatter and not _scatters_rows(nest, nest.scatter):
        return ()
    options = [axes for axes in dict.fromkeys((nest.axes, nest.all_axes)) if axes]
    costs = {axes: _cost(nest, axes, chip.lanes(dtype)) for axes in options if _has_plain_end(nest, axes)}
    axes = min(costs, key=costs.__getitem__, default=())
    return axes if axes and costs[axes] < _cost(nest, nest.axes, 1) else ()


def guard_over(nest: Nest, axes: Sequence[Axis]) -> Guard:
    """The part of the nest's guard that the loops over `axes` can test."""
    return tuple(c for c in nest.guard if axes_of(c).isdisjoint(set(nest.all_axes) - set(axes)))


def _scatters_rows(nest: Nest, stores: Update) -> bool:
    """Whether the points along the last axis share a position and a mask, and lie side by side."""
    assert stores.old
    if not nest.axes or nest.axes[-1] in axes_in(stores.mask, *stores.old.operands):
        return False
    return stride(ravel(nest.indices, nest.buffer.shape), nest.axes[-1]) == 1 and nest.buffer.dtype.bits >= 8


def _has_plain_end(nest: Nest, axes: Sequence[Axis]) -> bool:
    """Whether the guard does no more to the last of `axes` than end it early."""
    shared = guard_over(nest, axes)
    if any(axes[-1] in axes_of(condition) for condition in nest.guard if condition not in shared):
        return False
    return not limits_of(axes[-1], conditions_at(axes[-1], (), shared))[1]


def _cost(nest: Nest, axes: Sequence[Axis], lanes: int) -> float:
    """Roughly the instructions for each point, with vectors of `lanes` along the last of `axes`."""
    nodes: list[Expr] = postorder(nest.value)
    operations = sum(isinstance(node, Apply) for node in nodes) + bool(nest.combiner)
    addresses = [node.address for node in nodes if isinstance(node, Load)]
    addresses += [] if nest.over else [ravel(nest.indices, nest.buffer.shape)]
    if lanes == 1:
        return operations + len(addresses)
    axis = axes[-1]
    scattered = sum(lane_stride(address, axis, lanes) not in (0, 1) for address in addresses)
    loads = (node for node in nodes if isinstance(node, Load))
    scattered -= sum(bool(shuffled_load(load, axis, nest.value.dtype, lanes)) for load in loads)
    used = max(min(upper(axis.extent), lanes), 1)
    across = 8 / max(upper(axis.extent), 1) if axis in nest.over else 0
    return 1.5 * (operations + len(addresses)) / used + 2 * scattered + across
