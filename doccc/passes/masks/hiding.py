"""Finds the conditions on positions without which a key weighs nothing in a softmax.

Each condition in the logit is tried: if the logit is minus infinity wherever the condition fails, whatever
the scores are, then the condition is part of the mask. So it does not matter whether the model selects, adds
or multiplies.

Many models hide keys with the lowest finite number instead. A row that sees no key at all then averages
the hidden ones. So that number counts as minus infinity only where every row is known to see a key.
"""

import math
from collections.abc import Mapping, Set

import numpy as np

from doccc.ir.addressing import Guard, guard_of, within
from doccc.ir.expr import Apply, Buffer, Const, Expr, Holds, Load, Space, holds, load
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, substitute
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, postorder, rewrite
from doccc.ir.types import Array
from doccc.passes.masks.positions import without_known_truths

_LOWEST_FLOAT16 = -65504
_HUGE = 1e30
_LARGEST_BIAS = 1e3  # A constant that is larger may be another mask.


def hides(value: float) -> bool:
    """Whether a model that adds this to a logit means the key to weigh nothing."""
    return value <= -_HUGE or value == _LOWEST_FLOAT16


def split_mask(
    logit: Expr, scores: Buffer, keys: Set[Axis], constants: Mapping[str, Array]
) -> tuple[Guard, Expr]:
    """The guard outside which the logit may be minus infinity, and the logit inside it."""
    visible, inner = _peeled(logit, keys, finite_too=True)
    if _each_row_sees_a_key(visible, keys) and _has_no_other_mask(inner, scores, constants):
        return visible, inner
    return _peeled(logit, keys, finite_too=False)


def _peeled(logit: Expr, keys: Set[Axis], finite_too: bool) -> tuple[Guard, Expr]:
    guards = (node.guard for node in postorder(logit) if isinstance(node, Holds | Load))
    tests = dict.fromkeys(condition for guard in guards for condition in guard if axes_of(condition) & keys)
    visible = []
    for condition in (side for test in tests for side in (test, -1 - test)):
        level = _hiding_level(_assuming(logit, -1 - condition))
        if level == -math.inf or (finite_too and level is not None):
            visible.append(condition)
            logit = _assuming(logit, condition)
    return guard_of(visible), logit


def _assuming(value: Expr, given: Index) -> Expr:
    """`value` where `given` is at least zero. Elsewhere it means nothing, but its loads stay in bounds."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Holds | Load):
            return without_known_truths(node)
        if any(is_nonnegative(-1 - condition - given) for condition in node.guard):
            return holds([-1]) if isinstance(node, Holds) else node.fill
        rest = [condition for condition in node.guard if not is_nonnegative(condition - given)]
        if isinstance(node, Holds):
            return holds(rest)
        is_padded = within(node.indices, node.buffer.shape)
        return node if is_padded else load(node.buffer, node.indices, rest, node.fill.value)

    return rewrite(value, rule)


def _hiding_level(logit: Expr) -> float | None:
    """About what the logit is, if that hides the key for any moderate scores."""
    levels: dict[Expr, float] = {}
    for node in postorder(logit):
        known = [levels[operand] for operand in node.operands if operand in levels]
        match node:
            case Const(value):
                level = value
            case Apply(Op.ADD | Op.MIN | Op.ROUND_F16 | Op.ROUND_BF16) if known:
                level = min(known)
            case Apply(Op.WHERE | Op.MAX) if len(known) == 2:
                level = max(known)
            case Apply(Op.SUB, (_, Const(value))) if hides(-value):
                level = -value
            case Apply(Op.SUB, (first, _)) if first in levels:
                level = levels[first]
            case Apply(Op.MUL | Op.DIV, (first, Const(value))) if first in levels and 0 < value < math.inf:
                level = levels[first] * value if node.op is Op.MUL else levels[first] / value
            case _:
                continue
        if hides(level):
            levels[node] = level
    return levels.get(logit)


def _each_row_sees_a_key(visible: Guard, keys: Set[Axis]) -> bool:
    """Tries the first key, the last, and those on the edges of the mask."""
    if len(keys) != 1:
        return False
    (key,) = keys
    edges = (substitute(condition, {key: 0}) for condition in visible)
    witnesses = (0, key.extent - 1, *(side for edge in edges for side in (edge, -edge)))
    conditions = (*visible, key, key.extent - 1 - key)
    return any(all(is_nonnegative(substitute(c, {key: each})) for c in conditions) for each in witnesses)


def _has_no_other_mask(logit: Expr, scores: Buffer, constants: Mapping[str, Array]) -> bool:
    others = {read.buffer for read in accesses(logit)} - {scores}
    if any(buffer.space is not Space.CONSTANT for buffer in others):
        return False
    parts = [part for node in postorder(logit) for part in (node, getattr(node, "fill", None))]
    numbers = [part.value for part in parts if isinstance(part, Const) and part.dtype.is_float]
    arrays = [constants[buffer.name] for buffer in others if buffer.dtype.is_float]
    return all(bool(np.all(np.abs(each) <= _LARGEST_BIAS)) for each in (np.array(numbers), *arrays))
