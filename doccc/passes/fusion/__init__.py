"""Forms regions: an anchor nest, and after it the maps and row reductions that need only its own points.

Fusion is greedy and never repeats work. Each refusal leaves a remark with the reason. Only attention that is
not streamed counts as missed: the other refusals are the right choice, or leave the user nothing to change.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from doccc.analysis.softmax_chains import softmax_chains
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer
from doccc.ir.fourier import as_fourier
from doccc.ir.index import upper
from doccc.ir.kinds import (
    Attention,
    Contraction,
    as_contraction,
    as_sum_of_products,
    exponentiates,
    is_constant,
    is_window,
)
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region, Remark
from doccc.ir.transform import may_fault
from doccc.ir.traversal import axes_in
from doccc.passes.barriers import Apart, nodes_apart
from doccc.passes.fusion.attention import attention_group, in_order_of_merit
from doccc.passes.fusion.crops import cropped
from doccc.passes.fusion.group import Group, Member, Refusal
from doccc.passes.fusion.signals import inline_samples, paired

# The time that this pass and the compilers spend on one region grows with the square of its size.
_MOST_NESTS = 48
_MOST_OPERATIONS = 1000


class FusionLimits(Protocol):
    """What a target's recipes can carry out, and find worth it. `Schedule` describes each question."""

    @property
    def skips_unread(self) -> bool: ...

    @property
    def prefers_unsigned(self) -> bool: ...

    @property
    def rounds_rows(self) -> bool: ...

    @property
    def fuses_crops(self) -> bool: ...

    @property
    def keeps_sums(self) -> bool: ...

    @property
    def stacks_vectors(self) -> bool: ...

    @property
    def runs_recurrences(self) -> bool: ...

    @property
    def launch_cost(self) -> int: ...

    def gains_by_recurrence(self, region: Region) -> bool: ...

    def holds_rows(self, anchor: Contraction | None, width: int) -> bool: ...

    def fuses_attention(self, attention: Attention) -> bool: ...


@dataclass(eq=False)
class _Node:
    """A group in the dependency graph. Groups run in the order of their positions."""

    group: Group
    position: int
    level: int
    has_dependents: bool = False


def fuse(program: Program, limits: FusionLimits, apart: Apart = lambda _: False) -> Program:
    remarks: list[Remark] = []
    program = inline_samples(program)
    nests = program.nests
    transforms: dict[object, _Node] = {}
    siblings: dict[object, _Node] = {}
    kept_together = _beside_samplers(nests)
    attentions, absorbed = _attention_groups(program, limits, remarks)
    clock = itertools.count()
    node_of: dict[str, _Node] = {}
    readers_of: defaultdict[str, set[_Node]] = defaultdict(set)
    escaping = set(program.pinned)

    for nest in (nest for nest in nests if nest.buffer.name not in absorbed):
        name = nest.buffer.name
        members = attentions[name].nests if name in attentions else (nest,)
        reads = {
            read.buffer.name for member in members for read in member.reads if not read.buffer.is_private
        }
        # An update also waits for those that read its destination, so that it can then be made in place.
        earlier_readers = readers_of[nest.destination.name] if nest.destination else set()
        producers = sorted(
            {node_of[read] for read in reads if read in node_of} | earlier_readers,
            key=lambda n: (-n.level, -n.position),
        )
        is_alone = name in attentions or _is_anchor(nest) or nest.scatter
        node = None if is_alone or name in kept_together else _join(nest, producers, limits, apart, remarks)
        passes = [] if is_alone else _passes(nest, node_of)
        if not node and (node := _beside_sibling(nest, list(map(siblings.get, passes)), producers, apart)):
            siblings |= dict.fromkeys(passes, node)
        terms = (nest.axes, nest.value.operands)
        if as_fourier(nest) and terms in transforms:  # One kernel gives the real and the imaginary part.
            node = transforms[terms]
            node.group.add(Member.of(nest))
        if node is None:
            node = _Node(attentions.get(name) or Group(nest), next(clock), 0)
            siblings |= dict.fromkeys(passes, node)
        if as_fourier(nest):
            transforms[terms] = node
        for producer in (producer for producer in producers if producer is not node):
            producer.has_dependents = True
            node.level = max(node.level, producer.level + 1)
            node.position = node.position if node.position > producer.position else next(clock)
        escaping.update(read for read in reads if node_of.get(read) is not node)
        node_of[name] = node
        for read in reads:
            readers_of[read].add(node)

    nodes = sorted(set(node_of.values()), key=lambda node: node.position)
    return program.with_regions((node.group.region(escaping) for node in nodes), remarks=remarks)


def _is_anchor(nest: Nest) -> bool:
    if nest.primitive:
        return True
    return bool(nest.combiner and (as_contraction(nest) or as_fourier(nest) or is_window(nest.value)))


def _join(
    nest: Nest, producers: Sequence[_Node], limits: FusionLimits, apart: Apart, remarks: list[Remark]
) -> _Node | None:
    """Adds `nest` to the deepest producer that can take it, which leaves the others free to run beside it."""
    reasons = []
    operands = {read.buffer.name for read in nest.operands}
    for node in (node for node in producers if not operands.isdisjoint(node.group.members)):
        try:
            if node.group.nests[0].primitive:
                raise Refusal("a sort, a scan or a compaction is a region of its own")
            if nest.destination and _touches(node.group, nest, nest.destination):
                raise Refusal("one kernel would read the buffer that it updates")
            if nodes_apart(nest, apart) != nodes_apart(node.group.nests[0], apart):
                raise Refusal("a directive keeps them apart")
            if node.has_dependents and any(other.position > node.position for other in producers):
                raise Refusal("it also needs a value that is computed later")
            if len(node.group.members) >= _MOST_NESTS or node.group.operations >= _MOST_OPERATIONS:
                raise Refusal("that region is already as large as one kernel should be")
            crop = cropped(node.group, nest) if limits.fuses_crops else None
            pair = paired(node.group, nest)
            member = crop or pair or node.group.aligned(nest)
            _check_shape(Region((*node.group.nests, member.nest)), limits, pair is not None)
        except Refusal as refusal:
            reasons.append(f"not fused with its producer: {refusal}")
        else:
            node.group.add(member)
            return node
    remarks.extend(_remark("analysis", reason, nest) for reason in reasons[:1])
    return None


def _touches(group: Group, update: Nest, destination: Buffer) -> bool:
    """Whether the destination would have another use in the group than to be updated."""
    reads = (*update.operands, *(read for nest in group.nests for read in nest.reads))
    return destination.name in (*group.members, *(read.buffer.name for read in reads))


def _passes(nest: Nest, node_of: Mapping[str, _Node]) -> list[object]:
    """Names the passes that a plain reduction makes over an input, or over the results of a region."""
    if not nest.combiner or may_fault(nest):
        return []
    whole = (read for read in nest.reads if axes_in(read) >= set(nest.over) and not is_constant(read))
    return [(nest.axes, nest.over, node_of.get(read.buffer.name, read)) for read in whole]


def _beside_samplers(nests: Sequence[Nest]) -> set[str]:
    """The reductions with a sibling that reads their terms' buffer at a second place too.

    That sibling cannot join the buffer's producer, so these must not either, or there would be two passes.
    """

    def samples(nest: Nest) -> bool:
        return len({read.buffer for read in nest.reads}) < len(nest.reads)

    plain = [nest for nest in nests if nest.combiner and not _is_anchor(nest)]
    sampled = {key for nest in filter(samples, plain) for key in _passes(nest, {})}
    others = (nest for nest in plain if not samples(nest))
    return {nest.buffer.name for nest in others if sampled.intersection(_passes(nest, {}))}


def _beside_sibling(
    nest: Nest, siblings: Sequence[_Node | None], producers: Sequence[_Node], apart: Apart
) -> _Node | None:
    """Adds a reduction to one that makes the same pass, as a sum of squares does beside a sum."""
    for node in filter(None, siblings):
        is_in_time = not node.has_dependents or all(other.position < node.position for other in producers)
        is_allowed = nodes_apart(nest, apart) == nodes_apart(node.group.nests[0], apart)
        has_room = len(node.group.members) < _MOST_NESTS and not Region(node.group.nests).row_axes
        is_apart = node in producers or any(member.update for member in node.group.nests)
        if is_in_time and is_allowed and has_room and not is_apart:
            node.group.add(Member.of(nest))
            return node
    return None


def _check_shape(region: Region, limits: FusionLimits, is_pair: bool) -> None:
    """Every nest must range over the region's elements or over its rows."""
    anchor, last = region.nests[0], region.nests[-1]
    if attention := Region(region.nests[:-1]).attention:
        if last.combiner or set(last.axes) != set(attention.values.nest.axes):
            raise Refusal("only maps can follow attention")
        return
    if region.fourier:
        if last.combiner or set(last.axes[:-1] if is_pair else last.axes) != set(anchor.axes):
            raise Refusal("only maps can follow a Fourier transform")
        return
    elements = {axis for nest in region.nests for axis in nest.axes}
    columns = set(region.row_axes)
    for nest in region.nests:
        if set(nest.axes) not in (elements, elements - columns):
            raise Refusal("it does not range over the region's elements or its rows")
        is_row_reduction = set(nest.over) == columns and set(nest.all_axes) == elements
        repeats_anchor = not columns and not _is_anchor(anchor) and set(nest.all_axes) == set(anchor.all_axes)
        if nest.over and not (is_row_reduction or repeats_anchor or nest is anchor):
            raise Refusal("it reduces along other axes than the region does")
    if not columns:
        return
    if anchor.over and not _is_anchor(anchor) and not columns & set(anchor.over):
        raise Refusal("it combines partial results that many workers should compute at once")
    products = region.contraction or as_sum_of_products(anchor)
    if _is_anchor(anchor) and not (products and columns == set(products.columns or products.batch)):
        raise Refusal("it reduces along axes that the producer spreads over many tiles")
    width = upper(volume(columns))
    if not limits.holds_rows(products if _is_anchor(anchor) else None, width):
        raise Refusal(f"rows of {width} elements do not fit one tile")


def _attention_groups(
    program: Program, limits: FusionLimits, remarks: list[Remark]
) -> tuple[dict[str, Group], set[str]]:
    """The attention groups by the name of their result, and the names of the other nests inside them."""
    groups: dict[str, Group] = {}
    absorbed: set[str] = set()
    missed: dict[str, Remark] = {}
    for chain in in_order_of_merit(list(softmax_chains(program))):
        *inner, last = (nest.buffer.name for nest in chain)
        if any(name in absorbed or name in groups for name in (*inner, last)):
            continue
        remedy = "Apply a plain softmax along the keys, and change nothing between it and the second product"
        try:
            group = attention_group(chain)
            attention = Region(group.nests).attention
            if not attention:
                raise Refusal("no plain softmax lies between the two contractions")
            if not limits.fuses_attention(attention):
                remedy = "Use more heads that are each narrower, in float32 or a 16-bit type"
                raise Refusal("the target has no recipe for heads of this size and type")
        except Refusal as refusal:
            if any(map(exponentiates, chain[:-1])):  # a pool also takes a maximum
                message = f"attention is not streamed, so its scores go through memory: {refusal}. {remedy}"
                missed[last] = _remark("missed", message, chain[0])
        else:
            groups[last] = group
            absorbed.update(inner)
    # A product that makes a bias also starts a chain, which ends where that of the scores does.
    remarks.extend(remark for last, remark in missed.items() if last not in groups)
    return groups, absorbed


def _remark(kind: Literal["missed", "analysis"], message: str, nest: Nest) -> Remark:
    return Remark(kind, "fuse", message, nest.source)
