"""Fuses attention: makes one group of a contraction, a softmax and a second contraction.

The softmax's division moves past the second contraction. What is left needs no row of scores whole, so a
recipe can take the keys a block at a time, as flash attention does.

This keeps the answer because no exponential exceeds 1: the sum before its division is at most the number of
keys times the largest value.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from doccc.ir.expr import Apply, Const, Expr, Load, where
from doccc.ir.kinds import as_attention
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.operations import Op
from doccc.ir.transform import define, result_of
from doccc.ir.traversal import axes_in, replace_nodes
from doccc.passes.fusion.group import Group, Member, Refusal


def attention_group(nests: Sequence[Nest]) -> Group:
    """The group for a chain, given in program order. Raises Refusal if the middle is no softmax."""
    scores, *middle, values = nests
    group = Group(scores)
    for nest in middle:
        group.add(group.aligned(nest, may_mask=True))
    weights = [read for read in values.reads if read.buffer.name in group.members]
    totals = [nest for nest in group.nests[1:] if nest.combiner is Op.ADD]
    if len(weights) != 1 or len(totals) != 1:
        raise Refusal("no single softmax lies between the two contractions")
    (total,) = totals
    applied = group.aligned(values, own=set(values.axes) - axes_in(weights[0]))
    normalized = group.members.pop(weights[0].buffer.name).nest

    unscaled = replace_nodes(applied.nest.value, {result_of(normalized): total.value})
    sums = replace(applied.nest, value=unscaled, sources=merged_sources((normalized, values)))
    sums = replace(sums, buffer=replace(sums.buffer, name=f"{sums.buffer.name}_unscaled"))
    result = define(
        applied.nest.buffer.name, sums.axes, _normalized(normalized.value, total, result_of(sums))
    )

    members = list(group.members.values())
    after_total = group.nests.index(total) + 1
    group.members.clear()
    for member in (*members[:after_total], Member(sums, sums.buffer, sums.axes), *members[after_total:]):
        group.add(member)
    group.add(replace(applied, nest=replace(result, sources=values.sources)))
    return group


def in_order_of_merit(chains: Sequence[list[Nest]]) -> list[list[Nest]]:
    """Where logits are the sum of several products, each starts a chain, and only one can be the scores.

    One that gives each query keys of its own, as a table of relative positions does, leaves nothing to tile.
    """
    rivals = Counter(chain[-1].buffer.name for chain in chains)
    return sorted(chains, key=lambda chain: rivals[chain[-1].buffer.name] > 1 and not _shares_keys(chain))


def _shares_keys(chain: Sequence[Nest]) -> bool:
    try:
        attention = as_attention(attention_group(chain).nests)
    except Refusal:
        return False
    if not attention:
        return False
    return not set(attention.row_max.axes) <= axes_in(attention.scores.right, attention.values.right)


def _normalized(weight: Expr, total: Nest, value: Expr) -> Expr:
    """`value`, divided as `weight` divides the exponentials that `total` sums."""
    match weight:
        case Apply(op=Op.ROUND_F16 | Op.ROUND_BF16, arguments=(inner,)):
            return _normalized(inner, total, value)
        case Apply(op=Op.WHERE, arguments=(Load() as test, Const(value=0), inner)) if not (
            test.buffer.is_private or axes_in(test) & set(total.over)
        ):
            # Zeros for a whole row, such as one whose mask hides every key.
            return where(test, 0, _normalized(inner, total, value))
        case Apply(op=Op.WHERE, arguments=(Apply(op=Op.NOT, arguments=(test,)), Const(value=0), inner)):
            # Replacing NaN by zero. A row's weights are NaN all together, and exactly when their sum is.
            if isinstance(test, Apply) and test.op is Op.EQ and test.arguments == (inner, inner):
                is_number = replace_nodes(test, {inner: _normalized(inner, total, result_of(total))})
                return where(is_number, _normalized(inner, total, value), 0)
        case Apply(op=Op.MUL | Op.DIV, arguments=(first, second)):
            exponential, factor = (
                (second, first) if weight.op is Op.MUL and second is total.value else (first, second)
            )
            if exponential is total.value and not axes_in(factor) & set(total.over):
                return replace_nodes(weight, {exponential: value})
    raise Refusal("the softmax's weights are changed before they are applied")
