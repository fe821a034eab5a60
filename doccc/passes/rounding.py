"""Spells out the roundings of a 16-bit model that its results would show.

The other passes remove buffers, and with each the rounding of its store, so values are carried in float32
between operators. That only makes smooth results more accurate. But in float16, (k / 255) * 255 is exactly k,
and without the product's rounding a cast to an integer gives k - 1 for half of all k.

So this pass goes back from each jump (a comparison, a sort, a rounding, a remainder, a cast to an integer or
to an 8-bit float) and from each output wider than 16 bits, and makes every store on the way round its value
itself. It stops at the factors of a 16-bit contraction, whose sum depends on the order of its terms in any
framework. A rounding is one more scalar operation in a map, and so costs no kernel.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

from doccc.analysis.reachability import reached
from doccc.ir.expr import Apply, Const, Expr, Gather, Load, Primitive, cast, const
from doccc.ir.nests import Nest
from doccc.ir.operations import COMPARISONS, Op
from doccc.ir.program import Program
from doccc.ir.transform import Names, result_of
from doccc.ir.traversal import accesses, postorder
from doccc.ir.types import DType
from doccc.passes.blocks import in_each_block

_STEPS = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.REM, Op.ROUND_E4M3, Op.ROUND_E5M2)
_CHOICES = (Op.NEG, Op.ABS, Op.MAX, Op.MIN, Op.WHERE)  # Each gives one of its operands, or its negative.
_ROUNDINGS = {Op.ROUND_F16: DType.F16, Op.ROUND_BF16: DType.BF16}


def keep_visible_roundings(program: Program) -> Program:
    inexact = {nest.buffer.name for nest in program.nests if _store_rounds(nest)}
    if not inexact:
        return program
    return in_each_block(program, partial(_with_roundings, names=inexact & _visible(program)))


def _store_rounds(nest: Nest) -> bool:
    """An update's buffer is never removed, so its store does round."""
    dtype = nest.buffer.dtype
    return (
        dtype.is_half
        and not nest.update
        and (nest.combiner in (Op.ADD, Op.MUL) or not _is_held_by(dtype, nest.value))
    )


def _is_held_by(dtype: DType, value: Expr) -> bool:
    """Whether the 16-bit type holds the value exactly, given that each of its buffers is rounded."""
    match value:
        case Const():
            return const(value.value, dtype) is value
        case Load():
            return value.buffer.dtype is dtype and _is_held_by(dtype, value.fill)
        case Primitive():  # Its buffer is never removed.
            return True
        case Gather():
            return value.buffer.dtype is dtype
        case Apply() if value.op in _CHOICES:
            return all(_is_held_by(dtype, operand) for operand in value.operands if operand.dtype.is_float)
    return isinstance(value, Apply) and _ROUNDINGS.get(value.op) is dtype


def _visible(program: Program) -> set[str]:
    """The buffers whose last bits can show in a result."""
    sources: defaultdict[str, list[str]] = defaultdict(list)
    for nest in program.nests:
        is_half_contraction = nest.sums_products and any(read.buffer.dtype.is_half for read in nest.reads)
        if nest.buffer.dtype.is_float and not is_half_contraction:
            sources[nest.buffer.name] += (read.buffer.name for read in nest.reads)
    for subview in program.subviews:
        sources[subview.buffer.name].append(subview.base.name)
        sources[subview.base.name].append(subview.buffer.name)

    shown = {port.storage for port in program.signature.outputs if not port.dtype.is_half}
    shown |= {read.buffer.name for nest in program.nests for read in accesses(*_jumps(nest.value))}
    return shown | reached(shown, sources)


def _jumps(value: Expr) -> Iterator[Expr]:
    """The operations in `value` that the smallest change in a float can change by a whole step."""
    if _compares_floats(value) or (isinstance(value, Primitive) and value.function.is_sort):
        yield value
    for node in postorder(value):
        if not isinstance(node, Apply):
            continue
        is_cast_from_float = node.op is Op.CAST and node.operands[0].dtype.is_float
        if node.op in _STEPS if node.dtype.is_float else is_cast_from_float:
            yield node
        elif not _joins_formulas(node):
            yield from filter(_compares_floats, node.operands)


def _compares_floats(node: Expr) -> bool:
    """A test for NaN, which compares a value with itself, does not count."""
    if not (isinstance(node, Apply) and node.op in COMPARISONS):
        return False
    left, right = node.operands
    return left.dtype.is_float and left is not right


def _joins_formulas(node: Apply) -> bool:
    """Within one operator, a choice between two formulas is a continuous function such as leaky ReLU."""
    arms = node.operands[1:]
    return node.op is Op.WHERE and node.dtype.is_float and not any(isinstance(arm, Const) for arm in arms)


def _with_roundings(program: Program, names: Set[str]) -> Program:
    fresh, nests = Names(program), []
    for nest in program.nests:
        if nest.buffer.name not in names:
            nests.append(nest)
            continue
        value = nest.value
        if nest.combiner:
            wide = replace(nest.buffer, name=fresh.fresh("wide"), dtype=DType.F32)
            nests.append(replace(nest, buffer=wide))
            value = result_of(nests[-1])
        rounded = cast(value, nest.buffer.dtype)
        nests.append(Nest(nest.axes, nest.buffer, nest.indices, rounded, sources=nest.sources))
    return program.with_nests(nests)
