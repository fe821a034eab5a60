"""Expressions and stores, a vector at a time. What has no vector form is computed lane by lane."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from doccc.backend_cpu.emit.runs import contiguity_test
from doccc.backend_cpu.emit.scalars import element, gather_offset, narrowed, scalar
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.lanes import HELD_TYPES, lane_element, lane_stride, least, shuffled_load
from doccc.codegen.c_text import C_TYPES, c_const, c_quantize
from doccc.ir.addressing import Guard, is_multiple, ravel
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Holds, IndexValue, Load
from doccc.ir.index import Axis, Index, is_nonnegative, maximum, upper
from doccc.ir.operations import ROUNDINGS, Op
from doccc.ir.traversal import dependence
from doccc.ir.types import DType

_ARITHMETIC = {Op.NEG, Op.ABS, Op.SQRT, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAX, Op.MIN, Op.EQ, Op.LT, Op.LE}
_ROUNDINGS = {Op.RINT, Op.FLOOR, Op.CEIL, Op.TRUNC}
_LOGARITHMS = {Op.LOG, Op.LOG1P, Op.LOG2, Op.LOG10}
_FUNCTIONS = _LOGARITHMS | {Op.EXP, Op.EXPM1, Op.ERF, Op.TANH, Op.SIN, Op.COS, Op.POW}
_OPERATIONS = {  # by the type of the last operand
    DType.BOOL: {Op.NOT, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.WHERE},
    DType.F64: _ARITHMETIC | {Op.WHERE, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.ATAN2},
    DType.F32: _ARITHMETIC | _ROUNDINGS | _FUNCTIONS | {Op.WHERE, *ROUNDINGS.values()},
}
_ON_ANY_LANES = {Op.AND, Op.OR, Op.XOR, Op.EQ, Op.LT, Op.LE, Op.WHERE}
_ON_INTEGERS = {Op.NEG, Op.ABS, Op.NOT, Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN, Op.SHL, Op.SHR}


@dataclass(frozen=True)
class Vectors:
    """The body of a loop that steps along `axis` by `lanes`. It has an `end` if that can be mid-vector.

    `dtype` sets the width of a lane. Numbers of the `HELD_TYPES` are vectors, and truth values are masks.
    """

    axis: Axis
    dtype: DType
    lanes: int
    end: Index | None

    def value(self, scope: Scope, root: Expr) -> str:
        names: dict[Expr, str] = {}
        depends = dependence(root)

        def name_of(node: Expr) -> str:
            return names.get(node) or self.splat(scalar(scope, node), node.dtype)

        for node, axes in depends.items():
            if self.axis not in axes or not self._holds(node.dtype):
                continue
            home = scope.home(axes)
            if (self, node) not in home.known:
                if self.dtype is DType.F32 and (found := c_quantize(node)):
                    parameters, steps = found
                    text: str | None = f"simd::integer::quantize<{parameters}>({name_of(steps)})"
                elif self._is_native(node):
                    assert isinstance(node, Apply)
                    text = self._call(node, [name_of(operand) for operand in node.operands])
                else:
                    text = self._read(home, node, depends)
                home.known[self, node] = home.define(text) if text else self._by_lane(home, node, names)
            names[node] = home.known[self, node]
        return name_of(root)

    def splat(self, text: str, dtype: DType) -> str:
        return splat(text, dtype, self.dtype)

    def only_active(self, scope: Scope, value: str, otherwise: Const) -> str:
        """`value`, with another in the lanes past the loop's end."""
        mask = f"simd::mask_of<{self._c_type}>({self._range(scope, ())})"
        return f"simd::where({mask}, {value}, {self.splat(c_const(otherwise), otherwise.dtype)})"

    def active_lanes(self, scope: Scope) -> str:
        return self._range(scope, ())

    def store(self, scope: Scope, buffer: Buffer, indices: tuple[Index, ...], value: str) -> None:
        address = ravel(indices, buffer.shape)
        if self._stride(address) == 1 and buffer.dtype.bits >= 8:
            scope.line(
                f"simd::store({buffer.name} + ({scope.index(address)}), {value}, {self._range(scope, ())});"
            )
            return
        with self._each_lane(scope) as body:
            body.line(f"{element(body, buffer, indices)} = {narrowed(f'{value}[lane]', buffer.dtype)};")

    @property
    def _c_type(self) -> str:
        return C_TYPES[self.dtype]

    def _stride(self, index: Index) -> Index | None:
        return lane_stride(index, self.axis, self.lanes)

    def _holds(self, dtype: DType) -> bool:
        return dtype in HELD_TYPES[self.dtype]

    def _is_native(self, node: Expr) -> bool:
        if not isinstance(node, Apply) or not all(self._holds(x.dtype) for x in node.operands):
            return False
        if node.op is Op.CAST:
            types = {node.dtype, node.operands[0].dtype}
            return DType.F64 not in types or DType.BOOL in types
        dtype = node.operands[-1].dtype
        return node.op in (_ON_ANY_LANES | _ON_INTEGERS if dtype.is_integer else _OPERATIONS[dtype])

    def _call(self, node: Apply, operands: list[str]) -> str:
        last = node.operands[-1]
        if node.op is Op.CAST:
            return self._cast(operands[0], last.dtype, node.dtype)
        function = function_for(node.op, last.dtype)
        is_limit = isinstance(last, Const) and last.dtype.is_float and not math.isnan(last.value)
        if node.op in (Op.MAX, Op.MIN) and is_limit:
            function = "simd::at_least" if node.op is Op.MAX else "simd::at_most"
        return f"{function}({', '.join(operands)})"

    def _cast(self, value: str, source: DType, target: DType) -> str:
        if source is DType.BOOL:
            return f"simd::where({value}, {self.splat('1', target)}, {self.splat('0', target)})"
        if target is DType.BOOL:
            return f"{value} != 0"
        if target.is_float:
            return f"simd::integer::to_float({value})"
        if source.is_float:
            return f"simd::integer::from_float<{C_TYPES[target]}>({value})"
        is_held_alike = lane_element(source, self.dtype) is lane_element(target, self.dtype)
        if is_held_alike and target.lowest <= source.lowest and source.highest <= target.highest:
            return value
        return f"simd::integer::wrapped<{C_TYPES[target]}>({value})"

    def _read(self, scope: Scope, node: Expr, depends: dict[Expr, frozenset[Axis]]) -> str | None:
        """A load, a gather of a row, a guard or a position, if its lanes lie side by side."""
        dtype = node.dtype
        if (index := _counted(node)) is not None and self.dtype is DType.F32 and self._stride(index) == 1:
            return f"simd::count_from({scope.index(index)})"
        if self.dtype is DType.F64 and _widens_load(node):
            node = node.operands[0]
        if isinstance(node, Load | Gather) and node.buffer.dtype.bits < 8:
            return None
        if isinstance(node, Load) and (function := shuffled_load(node, self.axis, self.dtype, self.lanes)):
            part = node.address % 2
            is_pair = self._stride(node.address) == 2 and is_multiple(node.buffer.size, 2)
            if is_pair and isinstance(part, int) and self.end is None:
                return f"simd::load_part<{part}>({node.buffer.name} + ({scope.index(node.address - part)}))"
            start = f"{node.buffer.name} + ({scope.index(node.address)})"
            return f"simd::{function}({start}, {self._range(scope, ())})"
        if isinstance(node, Gather):
            is_row = self._stride(ravel(node.indices, node.buffer.shape)) == 1 and is_nonnegative(
                node.limit - 1
            )
            if not is_row or self.axis in depends[node.position]:
                return None
            offset = gather_offset(scope, node, scalar(scope, node.position))
            return self._load(node.buffer, offset, self._range(scope, ()))
        if not isinstance(node, Load | Holds) or any(self._stride(c) not in (-1, 0, 1) for c in node.guard):
            return None
        if isinstance(node, Load) and self._stride(node.address) != 1:
            return None
        whole = [condition for condition in node.guard if self._stride(condition) == 0]
        partial = tuple(condition for condition in node.guard if condition not in whole)
        lanes = self._range(scope, partial)
        mask = f"simd::mask_of<{self._c_type}>({lanes})" if partial else self.splat("true", DType.BOOL)
        if isinstance(node, Holds):
            value, fill = mask, self.splat("false", DType.BOOL)
        else:
            value = self._load(node.buffer, scope.index(node.address), lanes)
            fill = self.splat(c_const(node.fill), dtype)
            if partial and repr(float(node.fill.value)) != "0.0":
                value = f"simd::where({mask}, {value}, {fill})"
        return f"{scope.guard(whole)} ? {value} : {fill}" if whole else value

    def _load(self, buffer: Buffer, offset: str, lanes: str) -> str:
        if buffer.dtype is DType.BOOL:
            function = f"load_mask<{self._c_type}>"
        elif self.dtype is DType.U8:
            function = f"read<simd::Vector<{C_TYPES[buffer.dtype]}>>"
        elif self.dtype is DType.I16:
            function = "load_as_int16"
        elif self.dtype is DType.F64 and buffer.dtype is DType.I32:
            function = "load_as_int64"
        elif self.dtype is DType.F64 and buffer.dtype.size < self.dtype.size:
            function = "load_as_doubles"
        else:
            function = "load"
        return f"simd::{function}({buffer.name} + ({offset}), {lanes})"

    def _range(self, scope: Scope, guard: Guard) -> str:
        """The active lanes in which the guard holds. Each condition moves by one from lane to lane."""
        if not guard and self.end is None:
            return "simd::All{}"
        first: Index = 0
        lasts = [self.lanes if self.end is None else self.end - self.axis]
        for condition in guard:
            if self._stride(condition) == 1:
                first = maximum(first, -condition)
            else:
                lasts.append(condition + 1)
        return f"simd::Range{{{scope.index(first)}, {scope.index(least(lasts))}}}"

    def _by_lane(self, scope: Scope, node: Expr, vectors: dict[Expr, str]) -> str:
        depends = dependence(node)
        is_mask = node.dtype is DType.BOOL
        name = scope.define(self.splat("0", node.dtype), "auto")
        # The C++ compiler may find vectors for a loop of a fixed length, so spare lanes join in if they can.
        is_harmless = self._is_arithmetic(node, vectors, depends)
        is_short = (
            isinstance(node, Load) and not node.guard and self.end is not None and self.dtype is DType.F32
        )
        with (
            self._unless_whole(scope, node, name) as scattered,
            (replace(self, end=None) if is_harmless else self)._each_lane(scattered, is_short) as body,
        ):
            for operand in (operand for operand in depends if operand in vectors):
                body.known[operand] = f"{C_TYPES[operand.dtype]}({vectors[operand]}[lane])"
            body.line(f"{name}[lane] = {'-' * is_mask}{scalar(body, node)};")
        return name

    def _is_arithmetic(
        self, node: Expr, vectors: dict[Expr, str], depends: dict[Expr, frozenset[Axis]]
    ) -> bool:
        """Whether each lane's value comes from `vectors` alone, by operations that cannot fault."""
        rest = [node]
        for each in rest:
            if not isinstance(each, Apply) or each.can_fault:
                return False
            rest += (
                x for x in each.operands if self.axis in depends[x] and x not in vectors and x not in rest
            )
        return True

    @contextmanager
    def _unless_whole(self, scope: Scope, node: Expr, name: str) -> Iterator[Scope]:
        """Loads the vector `name` whole where a test finds that it can be. Gives the scope for where not."""
        test = contiguity_test(scope, node, self.axis, self.lanes) if isinstance(node, Load) else None
        if test is None:
            yield scope
            return
        assert isinstance(node, Load)
        is_whole = scope.define(test, "const bool")
        whole = self._load(node.buffer, scope.index(node.address), self._range(scope, ()))
        scope.line(f"if ({is_whole}) {name} = {whole};")
        with scope.block(f"if (!{is_whole})") as otherwise:
            yield otherwise

    @contextmanager
    def _each_lane(self, scope: Scope, is_short: bool = False) -> Iterator[Scope]:
        """A loop in which the axis has each lane's value in turn. `is_short` says that of its body."""
        name = scope.name_of(self.axis)
        count = self.lanes if self.end is None else least([self.lanes, self.end - self.axis])
        head = f"for (int64_t first = {name}, lane = 0; lane < {scope.index(count)}; ++lane)"
        if self.dtype is DType.F64 or is_short:
            # Unrolled, the lanes meet in a register and not on the stack.
            active = "" if isinstance(count, int) else f"if (lane < {scope.index(count)})"
            whole = f"for (int64_t first = {name}, lane = 0; lane < {upper(count)}; ++lane)"
            head = f"#pragma GCC unroll {self.lanes}\n{whole} {active}".rstrip()
        with scope.block(head, [self.axis], fence=False) as body:
            body.line(f"const int64_t {name} = first + lane;")
            yield body


def splat(text: str, dtype: DType, lanes: DType) -> str:
    """The scalar `text` of type `dtype` in every lane, where lanes are as wide as the type `lanes`."""
    if dtype is DType.BOOL:
        return f"simd::splat_mask<{C_TYPES[lanes]}>({text})"
    return f"simd::splat<{C_TYPES[lane_element(dtype, lanes)]}>({text})"


def function_for(op: Op, dtype: DType) -> str:
    """The function that applies `op` to vectors of `dtype`."""
    if dtype.is_integer and op in _ON_INTEGERS:
        return f"simd::integer::{op.value}<{C_TYPES[dtype]}>"
    return f"simd::{op.value}"


def lacks_vector_form(node: Apply, dtype: DType | None = None) -> bool:
    """Whether an operation on floats, of its own type or of `dtype`, takes a call for each lane."""
    is_on_floats = node.dtype.is_float and node.op is not Op.CAST
    return is_on_floats and node.op not in _OPERATIONS[dtype or node.dtype] | _ROUNDINGS


def _counted(node: Expr) -> Index | None:
    """The index that the node gives as an int32."""
    match node:
        case Apply(op=Op.CAST, dtype=DType.I32, arguments=(IndexValue(index=index),)):
            return index
    return None


def _widens_load(node: Expr) -> bool:
    """Whether the node reads 32 bits as 64, as a sum with a float64 accumulator does, or stored positions."""
    if not (isinstance(node, Apply) and node.op is Op.CAST and isinstance(read := node.operands[0], Load)):
        return False
    is_integer = (read.buffer.dtype, node.dtype) == (DType.I32, DType.I64)
    return is_integer or (read.dtype, node.dtype) == (DType.F32, DType.F64)
