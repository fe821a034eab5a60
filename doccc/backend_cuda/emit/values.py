"""Prints expressions for one vector of neighbouring columns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from doccc.backend_cuda.schedule import QUICK_FUNCTIONS
from doccc.codegen.c_index import c_index, c_operation
from doccc.codegen.c_text import C_TYPES, Writer, c_const, c_quantize
from doccc.codegen.faults import FaultWords
from doccc.ir.addressing import Guard, atoms_of, guard_of, is_multiple, stride
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Holds, IndexValue, Load, Space, const
from doccc.ir.index import (
    Atom,
    Axis,
    Binary,
    Index,
    Quotient,
    Remainder,
    Symbolic,
    axes_of,
    is_nonnegative,
    substitute,
    upper,
)
from doccc.ir.operations import Op
from doccc.ir.threads import ThreadLayout
from doccc.ir.traversal import indices_in, postorder
from doccc.ir.types import DType

IN_FULL, ROLLED = "", "1"  # arguments of `#pragma unroll`
BYTES = (DType.I8, DType.U8)


@dataclass
class Context:
    """What all of one kernel's printing shares. `quick` allows the functions of `doccc::quick`.

    The host works out the `sizes` and the `divisors` that depend on named dimensions, and passes them in.
    `head` comes before `out`, and so before the kernel waits for its inputs. It binds the `block`, and
    names once each division of it by such a size, which would otherwise be repeated for every element.
    """

    layout: ThreadLayout
    index_type: str
    quick: bool
    rank: Index = 0  # of the block in its cluster
    block: Axis | None = None
    head: Writer = field(default_factory=Writer)
    out: Writer = field(default_factory=Writer)
    coordinates: dict[Index, str] = field(default_factory=dict)
    in_vectors: set[str] = field(default_factory=set)  # the locals that hold vectors as they were loaded
    sizes: dict[Index, str] = field(default_factory=dict)
    divisors: dict[Index, str] = field(default_factory=dict)
    fault_words: FaultWords = field(default_factory=FaultWords)
    numbers: Iterator[int] = field(default_factory=count)

    def index(self, index: Index) -> str:
        return c_index(index, self._name_of, self._shortcut)

    def guard(self, guard: Guard) -> str:
        """With && nvcc would branch, and then wait for each guarded load before it starts the next."""
        return " & ".join(f"({self.index(condition)} >= 0)" for condition in guard) or "true"

    def _name_of(self, atom: Atom) -> str:
        return atom.name if isinstance(atom, Axis) else self.sizes.setdefault(atom, f"size{len(self.sizes)}")

    def _shortcut(self, atom: Binary) -> str | None:
        if not atom.axes:
            return self._name_of(atom)
        if atom.axes == {self.block} and any(map(_divides_by_size, atoms_of(atom))):
            return self.coordinates.get(atom) or self._name_coordinate(atom)
        return self._by_divisor(atom)

    def _name_coordinate(self, atom: Binary) -> str:
        text = self._by_divisor(atom) or c_operation(atom, self._name_of, self._shortcut)
        name = self.coordinates[atom] = f"coordinate{len(self.coordinates)}"
        self.head.line(f"const {self.index_type} {name} = {text};")
        return name

    def _by_divisor(self, atom: Binary) -> str | None:
        if not (_divides_by_size(atom) and self.index_type == "int" and is_nonnegative(atom.left)):
            return None
        function = "quotient" if isinstance(atom, Quotient) else "remainder"
        divisor = self.divisors.setdefault(atom.right, f"divisor{len(self.divisors)}")
        return f"doccc::{function}({self.index(atom.left)}, {divisor})"

    def bind_block(self, axis: Axis, value: str) -> None:
        self.block = axis
        self.head.line(f"[[maybe_unused]] const {self.index_type} {axis} = {value};")

    def bind(self, axis: Axis, value: str) -> None:
        self.out.line(f"[[maybe_unused]] const {self.index_type} {axis} = {value};")

    @contextmanager
    def loop(self, axis: Axis, unroll: str = IN_FULL) -> Iterator[None]:
        """`unroll` is the pragma's argument."""
        self.out.line(f"#pragma unroll {unroll}".rstrip())
        with self.out.block(
            f"for ({self.index_type} {axis} = 0; {axis} < {self.index(axis.extent)}; {axis}++)"
        ):
            yield

    def register(self, buffer: Buffer, indices: Sequence[Index], lane: str = "v") -> str:
        """An element of a local, in loops over the thread's rows `r`, vectors `c` and lanes `v`."""
        if buffer.name in self.in_vectors:
            return f"{self.vector_register(buffer, indices)}[{lane}]"
        column = f"[c * {self.layout.vector} + {lane}]"
        return buffer.name + "".join("[r]" if self.layout.is_row(index) else column for index in indices)

    def vector_register(self, buffer: Buffer, indices: Sequence[Index]) -> str:
        """A whole vector of one of the locals `in_vectors`."""
        return buffer.name + "".join("[r]" if self.layout.is_row(index) else "[c]" for index in indices)


class Values:
    """Prints what all lanes share, and whole-vector loads, once; and the rest inside a loop over `lane`.

    Where `guard` fails, nothing is loaded and nothing faults, and the values mean nothing.
    """

    def __init__(self, context: Context, lane: Axis, guard: Guard) -> None:
        self._context = context
        self._lane = lane
        self._guard = guard
        if (common := self._at_first_lane(guard)) is not None:
            self._guard = common
        self._shared: dict[Expr, str] = {}
        self._varying: set[Expr] = set()
        self._vectors: dict[Expr, str] = {}  # the loads that took a whole vector

    def first(self, index: Index) -> str:
        """`index` at lane zero."""
        return self._context.index(substitute(index, {self._lane: 0}))

    def common_guard(self, guard: Guard) -> str | None:
        """The guard as one test for the whole vector, if it holds for all lanes or for none."""
        common = self._at_first_lane(guard)
        return None if common is None else self._context.guard(common)

    def _at_first_lane(self, guard: Guard) -> Guard | None:
        if any(self._lane in axes_of(condition // self._lane.extent) for condition in guard):
            return None
        return guard_of(substitute(condition, {self._lane: 0}) for condition in guard)

    def is_whole(self, address: Index, guard: Guard) -> bool:
        """Whether the lanes' accesses are one aligned vector."""
        width = self._lane.extent
        if width == 1 or not isinstance(width, int) or stride(address, self._lane) != 1:
            return False
        return is_multiple(address - self._lane, width) and self.common_guard(guard) is not None

    def is_shared(self, node: Expr) -> bool:
        """Whether a node that has been prepared has one value for all lanes."""
        return node not in self._varying

    def is_whole_row(self, node: Gather) -> bool:
        """Whether the lanes share one position, which has been prepared, and make one aligned vector."""
        is_aligned = is_multiple(node.step, upper(self._lane.extent))
        return is_aligned and self.is_shared(node.position) and self.is_whole(node.indices[0], self._guard)

    def checked_offset(self, node: Gather, position: str) -> str:
        """How far the position moves a gather. One outside the table is a fault, and counts as zero."""
        context = self._context
        limit, word = context.index(node.limit), context.fault_words.address(node)
        return f"doccc::checked({position}, {limit}, {word}) * ({context.index(node.step)})"

    def prepare(self, *roots: Expr) -> None:
        """Comes before the loop over the lanes."""
        for node in postorder(*roots):
            uses_lane = self._lane in axes_of(*indices_in(node), *(self._guard if _needs_guard(node) else ()))
            is_local = isinstance(node, Load) and node.buffer.space is Space.LOCAL
            if not (uses_lane or is_local or self._varying.intersection(node.operands)):
                self._shared[node] = self._define(node, self._shared)
                continue
            self._varying.add(node)
            if isinstance(node, Load) and node.buffer.name in self._context.in_vectors and not node.guard:
                self._vectors[node] = self._context.vector_register(node.buffer, node.indices)
            elif isinstance(node, Load) and not is_local and (vector := self.vector_load(node)):
                self._vectors[node] = self._name("auto", vector)
                self._shared[node] = f"{self._vectors[node]}[{self._lane}]"
            elif isinstance(node, Gather) and self.is_whole_row(node) and is_nonnegative(node.limit - 1):
                self._shared[node] = f"{self._name('auto', self._row_load(node))}[{self._lane}]"

    def value(self, root: Expr) -> str:
        """Comes inside the loop over the lanes."""
        return self._texts(root)[root]

    def steps(self, root: Expr) -> str:
        """The same for a value that is about to be rounded to a code."""
        return self._steps(root, self._texts(root))

    def declare_lanes(self, root: Expr) -> None:
        """Declares the array `lanes`, and fills it with each lane's value."""
        out, lane = self._context.out, self._lane
        self.prepare(root)
        out.line(f"{C_TYPES[root.dtype]} lanes[{lane.extent}];")
        with self._context.loop(lane):
            out.line(f"lanes[{lane}] = {self.value(root)};")

    def _steps(self, node: Expr, texts: dict[Expr, str]) -> str:
        return _by_reciprocal(node, texts) if self._context.quick else texts[node]

    def _texts(self, root: Expr) -> dict[Expr, str]:
        texts = dict(self._shared)
        for node in postorder(root):
            if node not in texts:
                texts[node] = self._define(node, texts)
        return texts

    def _name(self, c_type: str, text: str) -> str:
        name = f"x{next(self._context.numbers)}"
        self._context.out.line(f"const {c_type} {name} = {text};")
        return name

    def _define(self, node: Expr, texts: dict[Expr, str]) -> str:
        if isinstance(node, Const):
            return c_const(node)
        if found := c_quantize(node):
            parameters, steps = found
            operand = self._steps(steps, texts)
            return self._name(C_TYPES[node.dtype], f"doccc::quantize<{parameters}>({operand})")
        quick = _quick_call(node, texts) if self._context.quick and node.dtype is DType.F32 else None
        text = quick or self._text(node, [texts[operand] for operand in node.operands])
        return self._name(C_TYPES[node.dtype], text)

    def _text(self, node: Expr, operands: list[str]) -> str:
        context = self._context
        match node:
            case IndexValue():
                return context.index(node.index)
            case Holds():
                return context.guard(node.guard)
            case Load() if node.buffer.space is Space.LOCAL:
                return self._if(node.guard, context.register(node.buffer, node.indices), node.fill)
            case Load():
                address, guard = context.index(node.address), node.guard + self._guard
                if guard:  # nvcc shares no arithmetic between the branches of different guards
                    address = self._name(context.index_type, address)
                return self._if(guard, f"doccc::widen({node.buffer.name}[{address}])", node.fill)
            case Gather():
                limit, word = context.index(node.limit), context.fault_words.address(node)
                address = f"{context.index(node.indices[0])} + {self.checked_offset(node, operands[0])}"
                element = f"doccc::widen({node.buffer.name}[{address}])"
                if not is_nonnegative(node.limit - 1):  # an empty table has no element for a bad index
                    refusal = f"{C_TYPES[node.dtype]}(doccc::checked(0, 0, {word}))"
                    element = f"({limit} > 0 ? {element} : {refusal})"
                return self._if(self._guard, element, const(0, node.dtype))
            case Apply(Op.CAST, (codes,), DType.F32) if codes in self._vectors and codes.dtype in BYTES:
                return f"doccc::lane_as_float({self._vectors[codes]}, {self._lane})"
        assert isinstance(node, Apply)
        call = context.fault_words.call(node, operands)
        return self._if(self._guard if _needs_guard(node) else (), call, const(0, node.dtype))

    def _if(self, guard: Guard, text: str, otherwise: Const) -> str:
        return f"{self._context.guard(guard_of(guard))} ? {text} : {c_const(otherwise)}" if guard else text

    def _row_load(self, node: Gather) -> str:
        width, guard = self._lane.extent, self.common_guard(self._guard)
        offset = f"{self.first(node.indices[0])} + {self.checked_offset(node, self._shared[node.position])}"
        if not self._guard:
            return f"doccc::load<{width}>({node.buffer.name} + ({offset}))"
        fill = f"doccc::repeated<{width}>({_stored(const(0, node.dtype), node.buffer.dtype)})"
        return f"doccc::load<{width}>({node.buffer.name} + ({guard} ? {offset} : 0), {guard}, {fill})"

    def vector_load(self, node: Load, function: str = "doccc::load") -> str | None:
        guard, dtype = guard_of(node.guard + self._guard), node.buffer.dtype
        if not self.is_whole(node.address, guard) or const(node.fill.value, dtype) is not node.fill:
            return None
        width, pointer = self._lane.extent, f"{node.buffer.name} + ({self.first(node.address)})"
        if not guard:
            return f"{function}<{width}>({pointer})"
        fill = f"doccc::repeated<{width}>({_stored(node.fill, dtype)})"
        return f"{function}<{width}>({pointer}, {self.common_guard(guard)}, {fill})"


def _divides_by_size(atom: Index) -> bool:
    return isinstance(atom, Quotient | Remainder) and isinstance(atom.right, Symbolic) and not atom.right.axes


def _quick_call(node: Expr, texts: dict[Expr, str]) -> str | None:
    """The node in terms of `doccc::quick`, if it may be approximated.

    An approximate 21 / 7 may fall short of 3, which `floor` or a comparison would show. So a division is
    approximated only where an approximate function gives its divisor, or takes its result.
    """
    match node:
        case Apply(Op.EXP, (Apply(Op.MUL, (exponent, Const() as factor)),)):
            return f"doccc::quick::exp({texts[exponent]}, {texts[factor]})"
        case Apply(op, (argument,)) if op in QUICK_FUNCTIONS:
            return f"doccc::quick::{op.value}({_by_reciprocal(argument, texts)})"
        case Apply(Op.DIV, (dividend, Apply(Op.ADD, (Apply(Op.EXP), Const(value=1))) as divisor)):
            return f"doccc::quick::div({texts[dividend]}, {texts[divisor]})"
    return None


def _by_reciprocal(node: Expr, texts: dict[Expr, str]) -> str:
    """The node as a product, if it divides by a constant."""
    match node:
        case Apply(Op.DIV, (dividend, Const() as divisor)):
            return f"{texts[dividend]} * (1 / {texts[divisor]})"
    return texts[node]


def _needs_guard(node: Expr) -> bool:
    """Whether the node reads memory or may fault."""
    if isinstance(node, Apply):
        return node.can_fault
    return isinstance(node, Load | Gather) and node.buffer.space is not Space.LOCAL


def _stored(value: Const, dtype: DType) -> str:
    if dtype.is_half or dtype.is_float8:
        bits = dtype.round(np.asarray(value.value)).view(f"u{dtype.size}").item()
        return f"{C_TYPES[dtype]}{{{bits:#x}}}"
    return f"{C_TYPES[dtype]}{{{c_const(value)}}}"
