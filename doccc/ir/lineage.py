"""Which of a program's inputs each buffer's values depend on."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from doccc.ir.expr import Buffer, Gather, Load
from doccc.ir.nests import Nest
from doccc.ir.program import Program


def _all_reads(nest: Nest) -> Iterable[Load | Gather]:
    return nest.reads


class Lineage:
    """Nothing is traced until it is asked for, which for most programs is never.

    `followed` may leave out some of a nest's reads, to trace one kind of dependence alone.
    """

    def __init__(
        self, program: Program, followed: Callable[[Nest], Iterable[Load | Gather]] = _all_reads
    ) -> None:
        self._followed = followed
        self._program = program
        self._bases = {subview.buffer.name: subview.base.name for subview in program.subviews}
        self._inputs: defaultdict[str, set[int]] = defaultdict(set)
        self._is_traced = False

    def inputs_behind(self, buffers: Iterable[Buffer], region: int) -> tuple[str, ...]:
        """The names of the inputs that reach any of these buffers of one region."""
        if not self._is_traced:
            self._trace()
        positions = set[int]().union(*(self._of(buffer, region) for buffer in buffers))
        return tuple(self._program.signature.inputs[position].name for position in sorted(positions))

    def _trace(self) -> None:
        for position, port in enumerate(self._program.signature.inputs):
            self._inputs[port.storage].add(position)
        while self._spread() and self._program.control:  # a loop carries values back to earlier regions
            pass
        self._is_traced = True

    def _spread(self) -> bool:
        has_grown = False
        for position, region in enumerate(self._program.regions):
            for nest in region.nests:
                inputs = self._of(nest.buffer, position)
                count = len(inputs)
                inputs.update(*(self._of(read.buffer, position) for read in self._followed(nest)))
                has_grown |= len(inputs) > count
        return has_grown

    def _of(self, buffer: Buffer, region: int) -> set[int]:
        if buffer.is_private:  # regions give their locals the same names
            return self._inputs[f"{buffer.name} of region {region}"]
        return self._inputs[self._bases.get(buffer.name, buffer.name)]
