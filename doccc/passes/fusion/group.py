"""A region while it grows: nests restated over the axes of the first one, passing values in locals."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property

from doccc.analysis.axes import invert
from doccc.ir.addressing import Guard, ravel
from doccc.ir.expr import Buffer, Expr, Gather, Load, Update, load
from doccc.ir.index import Axis, Index, axes_of, product
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import define, map_loads, reindex, result_of
from doccc.ir.traversal import postorder, with_operands


class Refusal(Exception):
    """A nest cannot join a group. The text says why, and becomes a remark."""


@dataclass(frozen=True)
class Member:
    """A nest that fills a local, and where each of its values belongs in the buffer that it stands for.

    If they are only some of that buffer's elements, `update` says what the others are.
    """

    nest: Nest
    buffer: Buffer
    indices: tuple[Index, ...]
    update: Update | None = None
    crop: Guard = ()  # fails at the points that are not stored

    @staticmethod
    def of(nest: Nest) -> "Member":
        value = nest.update.new if nest.update else nest.value
        local = define(f"{nest.buffer.name}_local", nest.axes, value)
        filler = replace(nest, buffer=local.buffer, indices=nest.axes, value=value)
        return Member(filler, nest.buffer, nest.indices, nest.update)

    @cached_property
    def address(self) -> Index:
        return ravel(self.indices, self.buffer.shape)

    def matched(self, read: Load) -> dict[Axis, Index] | None:
        """The values of the reader's axes at which it reads this element, if it reads each element once.

        An axis that runs along a whole dimension is matched with it directly, since the index algebra cannot
        divide an address by a size that is a sum, such as a cache's length and the new tokens.
        """
        if read.buffer != self.buffer:
            return None
        direct: dict[Axis, Index] = {}
        rest = []
        for position, (index, size) in enumerate(zip(read.indices, self.buffer.shape, strict=True)):
            others = axes_of(*read.indices[:position], *read.indices[position + 1 :])
            if isinstance(index, Axis) and index.extent == size and index not in others:
                direct[index] = self.indices[position]
            else:
                rest.append(position)
        shape = [self.buffer.shape[n] for n in rest]
        theirs, ours = (ravel([indices[n] for n in rest], shape) for indices in (read.indices, self.indices))
        inverse = invert(theirs, product(shape), ours)
        return None if inverse is None else direct | inverse


class Group:
    def __init__(self, anchor: Nest) -> None:
        self.members: dict[str, Member] = {}
        self.operations = 0
        self.add(Member.of(anchor))

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(member.nest for member in self.members.values())

    def add(self, member: Member) -> None:
        self.members[member.buffer.name] = member
        self.operations += len(postorder(member.nest.value))

    def aligned(self, nest: Nest, own: Set[Axis] = frozenset(), may_mask: bool = False) -> Member:
        """`nest` over the group's axes. It must read each member only where that member is computed.

        The axes in `own` are not matched with the group's; they come along as new ones.
        With `may_mask`, a guard may hide a member's element.
        """
        inside = [read for read in nest.reads if read.buffer.name in self.members]
        if any(self.members[read.buffer.name].update for read in inside):
            raise Refusal("that region writes only a part of the value")
        if any(member.crop for member in self.members.values()):
            raise Refusal("that region ends by cropping its result")
        if any(isinstance(read, Gather) or (read.guard and not may_mask) for read in inside):
            raise Refusal("it reads the value through padding or a gather")
        mapping = next(self._alignments(nest, set(nest.all_axes) - own), None)
        if mapping is None:
            raise Refusal("it does not read each element exactly once")
        new = {axis: Axis(f"own_{axis.name}", axis.extent) for axis in nest.axes if axis in own}
        mapping.update(new)
        order = [*dict.fromkeys(axis for member in self.nests for axis in member.all_axes), *new.values()]
        kept, reduced = (axes_of(*(mapping[axis] for axis in axes)) for axes in (nest.axes, nest.over))
        if kept & reduced:
            raise Refusal("it reduces only a part of an axis")
        moved = reindex(nest, mapping, (a for a in order if a in kept), (a for a in order if a in reduced))
        return Member.of(map_loads(moved, self._localized))

    def _alignments(self, nest: Nest, axes: Set[Axis]) -> Iterator[dict[Axis, Index]]:
        """Matches the nest's axes with the group's through a buffer that both visit whole."""
        addresses = {name: member.address for name, member in self.members.items()}
        for read in (read for member in self.nests for read in member.reads):
            if isinstance(read, Gather) or read.guard or read.buffer.is_private:
                continue
            if invert(read.address, read.buffer.size, 0) is not None:
                addresses.setdefault(read.buffer.name, read.address)
        for read in sorted(nest.operands, key=lambda read: read.buffer.name not in self.members):
            if isinstance(read, Load) and read.buffer.name in addresses and axes_of(read.address) == axes:
                member = self.members.get(read.buffer.name)
                mapping = member.matched(read) if member else None
                mapping = mapping or invert(read.address, read.buffer.size, addresses[read.buffer.name])
                if mapping is not None:
                    yield mapping

    def _localized(self, access: Load) -> Expr:
        member = self.members.get(access.buffer.name)
        if member is None:
            return access
        if access.address != member.address:
            raise Refusal("it needs elements other than the one at hand")
        return load(member.nest.buffer, member.nest.indices, access.guard, access.fill.value)

    def region(self, escaping: Set[str]) -> Region:
        """The finished region, which stores the members named in `escaping`."""
        read = {access.buffer for nest in self.nests for access in nest.reads}
        body: list[Nest] = []
        for name, member in self.members.items():
            nest = member.nest
            if nest.combiner or nest.buffer in read or nest.guard != member.crop:
                body.append(nest)
                nest = define("", nest.axes, result_of(nest), sources=nest.sources)
            if name in escaping:
                value = nest.value
                if update := member.update:
                    value = with_operands(update, (value, *update.operands[1:]))
                store = replace(nest, buffer=member.buffer, indices=member.indices)
                body.append(replace(store, value=value, guard=member.crop))
        return Region(tuple(body))
