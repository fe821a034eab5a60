"""What joins a Fourier transform's kernel beside plain maps: its samples, and the pairing of its results.

The sum reads each sample once for every frequency, so the pass that inlines maps leaves samples such as
frames times a window alone. The kernel reads each only once.
"""

from collections.abc import Mapping

from doccc.ir.addressing import volume
from doccc.ir.expr import Load
from doccc.ir.fourier import are_one_transform, as_fourier
from doccc.ir.index import axes_of, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.ir.transform import may_fault
from doccc.passes.fusion.group import Group, Member
from doccc.passes.inline import with_inlined


def inline_samples(program: Program) -> Program:
    nests = {nest.buffer.name: nest for nest in program.nests}
    kept = program.pinned | program.tables
    inlined: dict[str, Nest] = {}
    for name, nest in nests.items():
        readers = program.readers(nest)
        if name in kept or nest.combiner or may_fault(nest) or not are_one_transform(readers):
            continue
        transform = as_fourier(readers[0])
        assert transform
        samples = upper(volume((*transform.rows, *transform.time_axes)))
        if samples <= upper(nest.buffer.size) and not _can_follow_producer(nest, nests):
            inlined[name] = nest
    return program.with_nests(
        with_inlined(nest, inlined) for name, nest in nests.items() if name not in inlined
    )


def paired(group: Group, nest: Nest) -> Member | None:
    """A map that puts a transform's real and imaginary parts side by side, over its axes and one more."""
    if not as_fourier(group.nests[0]) or nest.combiner or nest.update or not nest.axes:
        return None
    inside = (read for read in nest.reads if read.buffer.name in group.members)
    part = nest.axes[-1]
    if part.extent != 2 or any(part in axes_of(*read.indices) for read in inside):
        return None
    return group.aligned(nest, own={part}, may_mask=True)


def _can_follow_producer(nest: Nest, producers: Mapping[str, Nest]) -> bool:
    """Whether the map can be the epilogue of what it reads, which then need not be stored."""
    loads = (read for read in nest.reads if isinstance(read, Load) and not read.guard)
    return any(read.buffer.name in producers and read.buffer.size == nest.buffer.size for read in loads)
