"""Merges the kernels of a call that has one row, such as a language model's step for one token.

Such kernels take a microsecond or two each, which is about what the next one must then wait. Fusion cannot
merge them, since with more rows each needs tiles of its own. So this works on the scheduled variants for one
row, and leaves the regions and their other variants as they are.
"""

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.merging.chains import chained
from doccc.backend_cuda.merging.kernels import Kernel, OneRow
from doccc.backend_cuda.merging.pairs import paired
from doccc.backend_cuda.merging.prologues import with_prologues
from doccc.backend_cuda.merging.side_by_side import side_by_side
from doccc.ir.control import blocks_in
from doccc.ir.program import Program
from doccc.schedule.plan import Plan


def merge_kernels(program: Program, plan: Plan, chip: Chip) -> Plan:
    """`program` holds the canonical regions that `plan` schedules."""
    one_row = OneRow.of(program, plan, chip)
    if one_row is None:
        return plan
    merged: list[Kernel] = []
    for block in blocks_in(program.steps):
        kernels = paired(list(map(one_row.kernel, block.regions)), one_row.temporaries)
        kernels = side_by_side(chained(kernels, one_row.temporaries), chip)
        merged += (kernel for kernel in with_prologues(kernels, one_row.temporaries) if kernel.guests)
    return one_row.plan_with(merged) if merged else plan
