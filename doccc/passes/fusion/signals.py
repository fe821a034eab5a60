"""Computes a Fourier transform's samples, such as frames times a window, in the transform's own kernel.

The sum reads each sample once for every frequency, so the pass that inlines maps leaves them alone. The
kernel reads each only once.
"""

from collections.abc import Mapping

from doccc.ir.addressing import volume
from doccc.ir.expr import Load
from doccc.ir.fourier import are_one_transform, as_fourier
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.ir.transform import may_fault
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


def _can_follow_producer(nest: Nest, producers: Mapping[str, Nest]) -> bool:
    """Whether the map can be the epilogue of what it reads, which then need not be stored."""
    loads = (read for read in nest.reads if isinstance(read, Load) and not read.guard)
    return any(read.buffer.name in producers and read.buffer.size == nest.buffer.size for read in loads)
