"""Finds a range of valid values for each integer or bool input, from which commands make up inputs.

All ones would be valid for most models, but would hide most mistakes. So each input starts as all ones, and
its range is widened for as long as interval arithmetic still proves what it proved before: that indices lie
within their tables, that divisors are not zero, that the model's own checks hold, and that a length stays
within the positions that it is compared with.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from doccc.ir.addressing import volume
from doccc.ir.control import Repeat, walk
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, IndexValue, Load, Primitive, Update
from doccc.ir.index import Atom, Axis, Index, axes_of, bounds, substitute
from doccc.ir.intervals import FALSE, TRUE, Interval, interval_of
from doccc.ir.kinds import Rows, as_rows
from doccc.ir.lineage import Lineage
from doccc.ir.nests import Nest
from doccc.ir.operations import COMPARISONS, Op
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Program
from doccc.ir.signature import Port
from doccc.ir.traversal import accesses, postorder
from doccc.ir.types import DType

Values = dict[str, tuple[int, int]]
"""The least and the greatest value of each input that is no float, by its name."""

_ONES = (1, 1)
_LARGEST_INDEX = (1 << 31) - 1
_LARGEST_COUNT = 8  # of a wide integer that nothing bounds, which may be the trip count of a loop


def valid_values(imported: Program, *sizes: Mapping[str, int]) -> Values:
    """Values that are valid at each of these sizes of the dimensions, or else at their two ends."""
    ports = [port for port in imported.signature.arguments if not port.dtype.is_float]
    if not ports:
        return {}
    dims = imported.signature.dims
    ends = ({dim.name: min(max(dim.low, 1), dim.high) for dim in dims}, {dim.name: dim.high for dim in dims})
    prover = _Prover(imported, sizes or ends)
    values = {port.name: _ONES for port in ports}
    for port in ports:
        values[port.name] = _widest(port, values, prover)
    return values


def _widest(port: Port, values: Values, prover: "_Prover") -> tuple[int, int]:
    def unproven(low: int, high: int) -> set[_Demand]:
        return prover.unproven(values | {port.name: (low, high)})

    start = 0 if unproven(0, 0) < unproven(1, 1) else 1  # a table may have only one row
    unprovable = unproven(start, start)

    def is_valid(low: int, high: int) -> bool:
        return unproven(low, high) <= unprovable

    is_narrow = port.dtype.size <= 2
    lowest, highest = int(port.dtype.lowest), int(min(port.dtype.highest, _LARGEST_INDEX))
    low = next(low for low in (lowest if is_narrow else 0, 0, start) if is_valid(low, start))
    is_mask = port.dtype is DType.BOOL or "mask" in port.name.lower()
    if is_mask:
        low, highest = max(low, 0), 1
    if not is_valid(low, highest):
        return low, start + bisect_left(range(start + 1, highest), True, key=lambda n: not is_valid(low, n))

    if is_narrow and not is_mask:
        return low, highest

    # Nothing that can be proved bounds it, so what cannot be proved may.
    risks = [demand for demand in unprovable if demand.can_fault and port.name in demand.inputs]
    if any(isinstance(demand.node, Apply) for demand in risks):
        return start, start
    if is_mask:
        return low, 1
    if any(port.name in demand.operands for demand in risks):
        return low, low  # every table has a first row
    return 1, _LARGEST_COUNT


@dataclass(frozen=True, eq=False)
class _Demand:
    """An operation that can fault, or a comparison of `subject` with positions, and the inputs behind it.

    The `operands` are those of the inputs from which the subject is computed, and not merely chosen.
    """

    node: Apply | Gather
    subject: Expr
    inputs: tuple[str, ...]
    operands: tuple[str, ...]

    @property
    def can_fault(self) -> bool:
        return isinstance(self.node, Gather) or self.node.op not in COMPARISONS


class _Prover:
    """Works out intervals for the nests that a demand depends on, and for no others."""

    def __init__(self, program: Program, sizes: tuple[Mapping[str, int], ...]) -> None:
        self._program = program
        self._bases = {subview.buffer.name: subview.base for subview in program.subviews}
        self._sizes = [self._with_counters(each) for each in sizes]
        self._constant = cache(self._range_of_constant)
        self._results: dict[object, tuple[Interval, set[_Demand]]] = {}
        lineage, arithmetic = Lineage(program), Lineage(program, lambda nest: _operands_of(nest.value))
        nests = program.nests
        positions = (position for position, region in enumerate(program.regions) for _ in region.nests)
        demands = [
            list(_demands_of(nest, n, lineage, arithmetic)) for nest, n in zip(nests, positions, strict=True)
        ]

        self._steps: list[tuple[Nest, list[_Demand]]] = []
        needed: set[str] = set()
        for nest, own in zip(reversed(nests), reversed(demands), strict=True):
            if own or (nest.buffer.name in needed and not (nest.combiner and nest.value.dtype.is_float)):
                self._steps.append((nest, own))
                needed.update(self._home(read.buffer) for read in nest.reads)
        self._steps.reverse()

    def unproven(self, values: Values) -> set[_Demand]:
        ports = self._program.signature.inputs
        given = {port.storage: Interval(*values[port.name]) for port in ports if port.name in values}
        unproven: set[_Demand] = set()
        for number, sizes in enumerate(self._sizes):
            known = dict(given)
            for position, (nest, demands) in enumerate(self._steps):
                reads = {read.buffer: self._read(read.buffer, known) for read in nest.reads}
                key = (number, position, *reads.values())
                if key not in self._results:
                    self._results[key] = _evaluate(nest, demands, reads, sizes)
                # What a loop carries is stored under a subview's name, so its base stays unknown.
                known[nest.buffer.name], failed = self._results[key]
                unproven |= failed
        return unproven

    def _with_counters(self, sizes: Mapping[str, int]) -> dict[Atom, Index]:
        values: dict[Atom, Index] = {dim: sizes[dim.name] for dim in self._program.signature.dims}
        for step in walk(self._program.steps):
            if isinstance(step, Repeat):
                trips = int(_bounds_at(step.count, values).high)
                values[step.counter] = Axis(step.counter.name, max(trips, 1))
        return values

    def _home(self, buffer: Buffer) -> str:
        return self._bases.get(buffer.name, buffer).name

    def _read(self, buffer: Buffer, known: Mapping[str, Interval]) -> Interval:
        name = self._home(buffer)
        interval = self._constant(name) if name in self._program.constants else known.get(name)
        return interval or Interval.of(buffer.dtype)

    def _range_of_constant(self, name: str) -> Interval | None:
        data = self._program.constants[name]
        return Interval(data.min().item(), data.max().item()) if data.size else None


def _demands_of(nest: Nest, region: int, lineage: Lineage, arithmetic: Lineage) -> Iterator[_Demand]:
    def inputs_of(value: Expr) -> tuple[str, ...]:
        return lineage.inputs_behind((access.buffer for access in accesses(value)), region)

    for node in postorder(nest.value):
        if isinstance(node, Gather):
            subjects = [node.position]
        elif isinstance(node, Apply) and node.can_fault:
            subjects = [node.operands[-1]]
        elif isinstance(node, Apply) and node.op in COMPARISONS and node.operands[0].dtype.is_integer:
            left, right = node.operands
            pairs = ((left, right), (right, left))
            subjects = [one for one, other in pairs if not (isinstance(other, Const) or inputs_of(other))]
        else:
            continue
        for subject in subjects:
            if inputs := inputs_of(subject):
                operands = arithmetic.inputs_behind((read.buffer for read in _operands_of(subject)), region)
                yield _Demand(node, subject, inputs, operands)


def _operands_of(value: Expr) -> list[Load | Gather]:
    """The reads that `value` is computed from, without those that only choose, as a sort's keys do."""
    if isinstance(value, Primitive) and not value.function.is_scan:
        return []
    used, reads = {value}, []
    for node in reversed(postorder(value)):
        if node not in used or node.dtype is DType.BOOL:
            continue
        if isinstance(node, Load | Gather):
            reads.append(node)
        else:
            used.update(node.operands)
    return reads


def _evaluate(
    nest: Nest, demands: list[_Demand], reads: Mapping[Buffer, Interval], sizes: Mapping[Atom, Index]
) -> tuple[Interval, set[_Demand]]:
    """The interval of what the nest stores, and those of its demands that may not be met."""
    found: dict[Expr, Interval] = {}
    for node in postorder(nest.value):
        match node:
            case Const(value):
                found[node] = Interval(value, value)
            case IndexValue(index):
                found[node] = _bounds_at(index, sizes)
            case Load() if node.guard:
                found[node] = reads[node.buffer].joined(Interval(node.fill.value, node.fill.value))
            case Load() | Gather():
                found[node] = reads[node.buffer]
            case Update(old, new, combiner=None):
                found[node] = found[new].joined(found[old or new])
            case Apply():
                found[node] = interval_of(node, [found[operand] for operand in node.operands])
            case _:
                found[node] = Interval.of(node.dtype)
    result = found[nest.value]
    if rows := as_rows(nest):
        result = _primitive_interval(rows, found[rows.operand], sizes)
    elif nest.combiner is Op.ADD:
        count = _bounds_at(volume(nest.over), sizes).high
        result = Interval(min(result.low, 0) * count, max(result.high, 0) * count)
    elif nest.combiner is Op.MUL:
        result = Interval.of(nest.buffer.dtype)
    return result.stored_in(nest.buffer.dtype), {each for each in demands if not _is_met(each, found, sizes)}


def _primitive_interval(rows: Rows, operand: Interval, sizes: Mapping[Atom, Index]) -> Interval:
    length = _bounds_at(rows.length, sizes).high
    match rows.function:
        case RowFunction.CUMSUM:
            return Interval(min(operand.low, operand.low * length), max(operand.high, operand.high * length))
        case RowFunction.CUMMAX | RowFunction.CUMMIN:
            return operand
        case RowFunction.CUMPROD | RowFunction.LOGCUMSUMEXP:
            return Interval.of(rows.operand.dtype)
    return Interval(0, length - 1 if rows.function.is_sort else length)


def _is_met(demand: _Demand, found: Mapping[Expr, Interval], sizes: Mapping[Atom, Index]) -> bool:
    node, subject = demand.node, found[demand.subject]
    if isinstance(node, Gather):
        return Interval(0, _bounds_at(node.limit, sizes).low - 1).holds(subject)
    if node.op in (Op.DIV, Op.REM):
        return not subject.holds(FALSE)
    if demand.can_fault:
        return node.op is Op.CHECK and subject == TRUE
    (positions,) = (found[operand] for operand in node.operands if operand is not demand.subject)
    if node.op is Op.EQ:
        return positions.holds(subject)
    return Interval(positions.low + 1, positions.high + 1).holds(subject)  # as a length is


def _bounds_at(index: Index, sizes: Mapping[Atom, Index]) -> Interval:
    values = dict(sizes)
    for axis in axes_of(index):
        values[axis] = Axis(axis.name, substitute(axis.extent, sizes))
    return Interval(*bounds(substitute(index, values)))
