"""Checks that a program is well formed: scopes, types, order of writes and reads, and bounds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from doccc.errors import CompileError
from doccc.ir.addressing import Guard, atoms_of, dims_in, extents, is_multiple, within
from doccc.ir.bounds import can_be_negative, extreme_sizes
from doccc.ir.conditions import largest_allowed
from doccc.ir.control import (
    SUBVIEW_ALIGNMENT,
    Block,
    Branch,
    Define,
    Repeat,
    Step,
    Stream,
    blocks_in,
    scalar_of,
)
from doccc.ir.expr import Apply, Buffer, Gather, Holds, Load, Space
from doccc.ir.index import Axis, Dim, Index, Symbolic, axes_of, bounds, is_nonnegative, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.phases import Phase, broken_invariant
from doccc.ir.program import Loop, LoopKind, Program, Region, Stmt, Tile
from doccc.ir.signature import Signature
from doccc.ir.transform import flag_test, indices_of
from doccc.ir.types import DType
from doccc.ir.updates import malformed_update

Points = Sequence[Mapping[Dim, int]]

# The most points at which a bound is tried, before a sample stands for them.
_QUICK_POINTS = 1 << 16
_EXACT_POINTS = 1 << 21


def verify_phase(program: Program, phase: Phase) -> None:
    """What every build checks: the rules of the phase, and those of `verify`.

    Bounds take most of the time, so they are checked only in the scheduled program, which is what runs.
    """
    for position, region in enumerate(program.regions):
        is_as_written = program.is_imperative and phase is Phase.IMPORTED
        if not is_as_written and (breach := broken_invariant(region, phase)):
            raise CompileError(f"invalid IR: the {phase.value} {region.title(position)} {breach}")
    verify(program, checks_bounds=phase is Phase.SCHEDULED)


def verify(program: Program, exact_at: Points = (), checks_bounds: bool = True) -> None:
    """Raises CompileError at the first breach of the rules that hold in every phase.

    A bound that the index algebra cannot prove is tried at the smallest and the largest sizes, on a sample
    of the points if they are many. At the sizes `exact_at`, it must be shown to hold at every point.
    """
    positions = [position for block in blocks_in(program.steps) for position in block.regions]
    _require(
        positions == list(range(len(program.regions))), "the blocks do not hold each region once, in order"
    )
    signature, verifier = program.signature, _Verifier(program, exact_at, checks_bounds)
    for port in signature.state:
        is_enough = largest_allowed(-port.spare_room, signature.conditions) <= 0
        _require(is_enough, f"a call may fill the cache {port.name!r} past its capacity")
    filled = {port.storage for port in signature.inputs} | set(program.constants)
    filled |= program.mutable if program.is_imperative else set()
    verifier.steps(program.steps, filled, set(signature.inner_dims), ())
    for port in signature.outputs:
        is_written = port.storage in filled or not upper(port.buffer.size)
        _require(is_written, f"the output {port.name!r} is never written")


def _require(condition: object, breach: str) -> None:
    if not condition:
        raise CompileError(f"invalid IR: {breach}")


def _stored_guards(program: Program) -> Iterator[tuple[str, Guard]]:
    """The scalars that say whether a guard holds."""
    for nest in program.nests if program.is_imperative else ():
        match nest.value:
            case Apply(Op.CAST, (Holds(guard),)):
                yield nest.buffer.name, guard


class _Verifier:
    """`filled` may be read, the dimensions in `unset` have no value yet, and the guard `given` holds."""

    def __init__(self, program: Program, exact_at: Points, checks_bounds: bool) -> None:
        self._checks_bounds = checks_bounds
        self._exact_at = exact_at
        self._signature = program.signature
        self._regions = program.regions
        self._mutable = program.mutable - program.signature.read_only
        self._subviews = {subview.buffer.name: subview for subview in program.subviews}
        self._elsewhere = program.signature.storages | set(self._subviews)
        ports = (port.buffer for port in program.signature.inputs + program.signature.outputs)
        subviews = (buffer for subview in program.subviews for buffer in (subview.buffer, subview.base))
        self._known = {buffer.name: buffer for buffer in (*ports, *subviews)}
        self._is_imperative = program.is_imperative
        self._guards = dict(_stored_guards(program))
        self._written = {port.storage for port in program.signature.inputs} | set(program.constants)

    def steps(self, steps: Iterable[Step], filled: set[str], unset: set[Dim], given: Guard) -> None:
        for step in steps:
            if scalar := scalar_of(step):
                _require(scalar.name in filled, f"the host reads {scalar.name}, which has no writer")
                _require((scalar.size, scalar.dtype) == (1, DType.I64), f"{scalar.name} is not one i64")
                _require(
                    scalar.name not in self._elsewhere, f"the host reads {scalar.name}, a port or a subview"
                )
            match step:
                case Block(regions):
                    for position in regions:
                        self._region(self._regions[position], filled, unset, given)
                case Repeat(counter, count, body, _, trips):
                    _require(counter in unset, f"{counter} is set twice")
                    _require(unset.isdisjoint(atoms_of(count)), f"the count {count} is not set yet")
                    _require(
                        counter.low == 0 and upper(count) <= counter.high + 1,
                        f"{counter} cannot count to {count}",
                    )
                    visit = self.steps if isinstance(step, Stream) else self._inner
                    visit(body, filled, unset - {counter}, (*given, count - 1 - counter))
                    unset -= {trips}
                case Branch(condition, then, otherwise):
                    guard = self._guards.get(condition.name, ())
                    opposite = (-1 - guard[0],) if len(guard) == 1 else ()
                    self._inner(then, filled, set(unset), given + guard)
                    self._inner(otherwise, filled, set(unset), given + opposite)
                case Define(dim):
                    _require(dim in unset, f"{dim} is set twice")
                    unset.remove(dim)

    def _inner(self, steps: Iterable[Step], filled: set[str], unset: set[Dim], given: Guard) -> None:
        """Steps that may not run. Values leave them only through subviews."""
        inside = set(filled)
        self.steps(steps, inside, unset, given)
        filled |= inside & {b.name for w in self._subviews.values() for b in (w.buffer, w.base)}

    def _region(self, region: Region, filled: set[str], unset: set[Dim], given: Guard) -> None:
        for buffer in region.outputs:
            is_free = buffer.name not in self._written or buffer.name in self._mutable
            _require(is_free, f"{buffer.name} is written twice")
            self._written.add(buffer.name)
        subviews = [self._subviews[buffer.name] for buffer in region.buffers if buffer.name in self._subviews]
        if unset:
            used = [i for nest in region.nests for i in (*indices_of(nest), *extents(nest.all_axes))]
            early = unset.intersection(atoms_of(*used, *(subview.offset for subview in subviews)))
            _require(not early, f"{min(map(str, early), default='')} is used where it is not set")
        for subview in subviews:
            name, offset, room = subview.buffer.name, subview.offset, subview.base.size - subview.buffer.size
            _require(
                is_multiple(offset * subview.base.dtype.size, SUBVIEW_ALIGNMENT), f"{name} is misaligned"
            )
            leaves = _can_fail(offset, given) or _can_fail(room - offset, given)
            _require(not leaves, f"{name} goes outside {subview.base.name}")
        filled.update(subview.buffer.name for subview in subviews if subview.base.name in filled)
        filled.update(buffer.name for buffer in region.buffers if buffer.is_private and self._is_imperative)
        self._body(region.body, frozenset(), filled, given)
        bases = {subview.base.name for subview in subviews if subview.buffer.name in filled}
        filled.update(bases, (name for name, subview in self._subviews.items() if subview.base.name in bases))
        for buffer in region.buffers:
            if buffer.is_private:
                filled.discard(buffer.name)
                self._known.pop(buffer.name, None)

    def _within(self, axes: Iterable[Axis], given: Guard) -> Guard:
        """In the user's own loops, a bound may hold only because of how far an axis goes at the moment."""
        varying = (axis for axis in axes if self._is_imperative and isinstance(axis.extent, Symbolic))
        return (*given, *(axis.extent - 1 - axis for axis in varying))

    def _body(self, body: Iterable[Stmt], scope: frozenset[Axis], filled: set[str], given: Guard) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                if flag := statement.only_if:
                    may_skip = statement.kind in (LoopKind.SERIAL, LoopKind.CHOSEN)
                    is_legal = may_skip and flag.buffer.space is Space.LOCAL
                    is_legal |= statement.kind is LoopKind.CONDITIONAL
                    _require(is_legal, f"{flag.buffer.name} is not a local flag of a serial loop")
                    self._body([flag_test(flag)], scope, filled, given)
                self._body(
                    statement.body, scope | {statement.axis}, filled, self._within([statement.axis], given)
                )
                continue
            nest = statement.nest if isinstance(statement, Tile) else statement
            breach = _structural_breach(nest, scope, filled, self._known) or malformed_update(nest)
            if self._checks_bounds and not breach:
                breach = self._bounds_breach(nest, scope, self._within(nest.all_axes, given))
            _require(not breach, f"the nest that writes {nest.buffer.name} {breach}")
            filled.add(nest.buffer.name)

    def _bounds_breach(self, nest: Nest, scope: frozenset[Axis], given: Guard) -> str | None:
        """An extent that follows another loop first counts at its longest, which is quicker to search."""
        if not bounds_breach(nest, self._signature, given, self._exact_at):
            return None
        following = (axis for axis in (*sorted(scope, key=str), *nest.all_axes) if axes_of(axis.extent))
        ends = tuple(axis.extent - 1 - axis for axis in following)
        return bounds_breach(nest, self._signature, given + ends, self._exact_at)


def _structural_breach(
    nest: Nest, scope: frozenset[Axis], filled: set[str], known: dict[str, Buffer]
) -> str | None:
    names = [axis.name for axis in (*scope, *nest.all_axes)]
    if len(set(names)) != len(names):
        return "binds one name twice"
    if unbound := axes_of(*indices_of(nest)) - scope - set(nest.all_axes):
        return f"uses the unbound axis {min(map(str, unbound))}"
    if axes_of(*nest.indices) & set(nest.over) or (nest.over and not nest.combiner):
        return "is not a reduction over its reduced axes"
    if nest.value.dtype is not nest.buffer.dtype.value_type:
        return f"stores {nest.value.dtype} as {nest.buffer.dtype}"
    only_stores = nest.scatter and not nest.scatter.combiner and nest.destination == nest.buffer
    needed = nest.operands if only_stores else nest.reads
    for access in (*nest.reads, nest):
        buffer = access.buffer
        first = known.setdefault(buffer.name, buffer)
        if (first.dtype, first.space, first.size) != (buffer.dtype, buffer.space, buffer.size):
            return f"views {buffer.name} with another type or size"
        if len(access.indices) != len(buffer.shape):
            return f"gives {buffer.name} {len(access.indices)} indices"
        if access in needed and buffer.name not in filled:
            return (
                f"reads {buffer.name}, which has no {'data' if buffer.space is Space.CONSTANT else 'writer'}"
            )
    return None


def bounds_breach(nest: Nest, signature: Signature, assumed: Guard = (), exact_at: Points = ()) -> str | None:
    """An access to a cache is judged at the sizes that fit in it, and any other at all in their ranges."""
    assumed += tuple(extent - 1 for extent in extents(nest.all_axes) if bounds(extent)[0] < 1)
    for access in (*nest.reads, nest):
        guard = assumed + nest.guard + (access.guard if isinstance(access, Load) else ())
        table = nest.scatter.old if access is nest and nest.scatter else access
        guard += (table.limit - 1,) if isinstance(table, Gather) else ()  # an empty table is a fault
        for condition in within(access.indices, access.buffer.shape):
            is_given = any(is_nonnegative(condition - given) for given in guard)
            if not is_given and _can_fail(condition, guard, exact_at, signature.fits_in(access.buffer)):
                return f"goes outside {access.buffer.name}: {condition} can be negative"
    return None


def _can_fail(condition: Index, guard: Guard, exact_at: Points = (), limits: Guard = ()) -> bool:
    if exact_at:
        return any(can_be_negative(condition, guard, sizes, _EXACT_POINTS) is not False for sizes in exact_at)
    axes = axes_of(condition, *guard)
    ends = extreme_sizes(dims_in(condition, *guard, *extents(axes)), limits)
    return any(can_be_negative(condition, guard, sizes, _QUICK_POINTS) for sizes in ends)
