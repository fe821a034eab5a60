"""Gives each update its destination's storage, where nothing needs the old contents any more.

The passes before this one are pure: each buffer has one value. Afterwards a chain of updates has one name,
which is in `Program.mutable`, and the order of the regions says which value a read finds. An update whose
destination must be kept gets a copy of it, and a remark says why.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from doccc.ir.control import Block, Branch, Repeat, Step, Subview, map_blocks, scalar_of, walk
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import product
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region, Remark
from doccc.ir.signature import Port
from doccc.ir.transform import replace_buffers
from doccc.ir.updates import copy_of, reads_what_it_overwrites, with_destination

_COSTLY_BYTES = 1 << 20


def assign_storage(program: Program) -> Program:
    if not any(nest.update for nest in program.nests):
        return program
    chains = _Chains(program)
    bodies: list[list[Region]] = []
    remarks = []
    for position, region in enumerate(program.regions):
        copies = []
        for nest in (nest for nest in region.nests if nest.update):
            if (destination := nest.destination) and (reason := chains.obstacle(nest, position)):
                copies.append(Region((copy_of(destination, nest.buffer.name, nest.sources),)))
                message = f"copies {destination.most_bytes:,} bytes to update them: {reason}"
                is_costly = destination.most_bytes >= _COSTLY_BYTES
                remarks.append(Remark("missed" if is_costly else "analysis", "storage", message, nest.source))
                destination = None
            chains.add(nest.buffer, destination)
        bodies.append([*copies, region])

    storages = chains.storages()
    regions: list[Region] = []

    def changed(block: Block) -> Block:
        start = len(regions)
        for region in (region for position in block.regions for region in bodies[position]):
            regions.append(Region(tuple(_in_place(nest, storages) for nest in region.nests)))
        return Block(range(start, len(regions)))

    control = map_blocks(program.steps, changed)
    mutable = frozenset(storage.name for storage in storages.values())
    outputs = (port for port in program.signature.outputs if not chains.is_in_place(port))
    program = replace(
        program,
        signature=replace(program.signature, outputs=tuple(outputs)),
        control=program.control and control,
        subviews=chains.subviews(),
        mutable=mutable,
    )
    return program.with_regions(regions, remarks=remarks)


def _in_place(nest: Nest, storages: dict[str, Buffer]) -> Nest:
    """Only a scatter still needs its update, to say where it stores."""
    if nest.update and not nest.scatter:
        nest = replace(nest, value=nest.update.new)
    elif nest.destination:
        nest = with_destination(nest, nest.buffer)
    return replace_buffers(nest, storages)


class _Chains:
    """The buffers that share each storage, from the first value that it holds to the last."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._chains: dict[str, list[Buffer]] = {}
        self._places = dict(_places(program.steps, ()))
        self._subviews = {subview.buffer.name: subview for subview in program.subviews}
        self._inputs = program.signature.read_only
        scalars = (scalar.name for scalar in map(scalar_of, walk(program.steps)) if scalar)
        bases = (subview.base.name for subview in program.subviews)
        self._placed = {*program.signature.storages, *self._subviews, *bases, *scalars}  # They cannot move.
        self._writers = {b.name: n for n, region in enumerate(program.regions) for b in region.outputs}
        self._last_readers = {b.name: n for n, region in enumerate(program.regions) for b in region.inputs}
        # To its updates, state is what a loop of calls carries.
        self._carried: dict[str, tuple[tuple[Repeat, ...], str]] = {
            port.replaces: ((), port.storage) for port in program.signature.outputs if port.replaces
        }
        self._carried |= self._carried_values()

    def obstacle(self, nest: Nest, position: int) -> str | None:
        """Why the update cannot take its destination's storage."""
        assert nest.destination
        name, result = nest.destination.name, nest.buffer.name
        first = self._chains.get(name, [nest.destination])[0].name
        block, loops = self._places[position]
        others = (other for other in self._program.regions[position].nests if other is not nest)
        if nest.destination.space is Space.CONSTANT:
            return "they are constants"
        if name in self._inputs:
            return "they are an input, which belongs to the caller"
        if name in self._placed and name not in self._carried:
            return "they are an output, or a value that a loop or a branch keeps"
        if self._last_readers[name] > position:
            return "their old values are read later"
        if reads_what_it_overwrites(nest) or any(r.buffer.name == name for n in others for r in n.reads):
            return "the same kernel reads their old values"
        if loops != (
            self._carried[name][0] if name in self._carried else self._places[self._writers[name]][1]
        ):
            return "each iteration of the loop starts from their old values"
        if first in self._carried:
            is_elsewhere = result in self._placed and result != self._carried[first][1]
        else:
            is_elsewhere = result in self._subviews and self._places[self._writers[first]][0] != block
        return "the result goes to a loop or a branch that keeps it elsewhere" if is_elsewhere else None

    def add(self, result: Buffer, destination: Buffer | None) -> None:
        chain = self._chains.setdefault(destination.name, [destination]) if destination else []
        chain.append(result)
        self._chains[result.name] = chain

    def storages(self) -> dict[str, Buffer]:
        """A chain lies where its loop carries it, or else where its last value must."""
        return {
            name: chain[0 if chain[0].name in self._carried else -1] for name, chain in self._chains.items()
        }

    def subviews(self) -> tuple[Subview, ...]:
        """A value that a loop updates in place needs one slot, rather than two that take turns."""
        merged = {new for old, (_, new) in self._carried.items() if self._is_one_chain(old, new)}
        merged &= self._subviews.keys()
        bases = {self._subviews[name].base for name in merged}
        slots = {base: replace(base, shape=(1, *base.shape[1:])) for base in bases}
        kept = (subview for subview in self._program.subviews if subview.buffer.name not in merged)
        return tuple(Subview(s.buffer, slots[s.base], 0) if s.base in slots else s for s in kept)

    def is_in_place(self, output: Port) -> bool:
        """Whether the output is a state's new value that already lies in place of the old one."""
        return self._is_one_chain(output.replaces, output.storage)

    def _is_one_chain(self, old: str, new: str) -> bool:
        return old in self._chains and self._chains[old][-1].name == new

    def _carried_values(self) -> Iterator[tuple[str, tuple[tuple[Repeat, ...], str]]]:
        """Each value that a loop carries in two slots: its name, its loops, and the next value's name."""
        for new in (subview for name, subview in self._subviews.items() if name in self._writers):
            _, loops = self._places[self._writers[new.buffer.name]]
            is_stacked = new.base.name in self._last_readers
            if not loops or is_stacked or new.base.shape[:1] != (2,):
                continue
            counter, slot = loops[-1].counter, product(new.base.shape[1:])
            for name, old in self._subviews.items():
                takes_turns = (old.offset, new.offset) == (counter % 2 * slot, (counter + 1) % 2 * slot)
                if old.base == new.base and takes_turns and name not in self._writers and counter.high:
                    yield name, (loops, new.buffer.name)


def _places(
    steps: Iterable[Step], loops: tuple[Repeat, ...]
) -> Iterator[tuple[int, tuple[Block, tuple[Repeat, ...]]]]:
    """Each region's position, with its block and the loops around that."""
    for step in steps:
        if isinstance(step, Block):
            yield from ((position, (step, loops)) for position in step.regions)
        elif isinstance(step, Repeat):
            yield from _places(step.body, (*loops, step))
        elif isinstance(step, Branch):
            yield from _places(step.then + step.otherwise, loops)
