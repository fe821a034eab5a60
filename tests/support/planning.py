"""The compiler's steps from an optimized program to the plan that a back end prints."""

from doccc.directives.matching import NO_DIRECTIVES
from doccc.ir.phases import Phase
from doccc.ir.verifier import verify_phase
from doccc.schedule.packed_tables import pack_tables
from doccc.schedule.packing import pack_constants
from doccc.schedule.scheduler import schedule
from doccc.schedule.tied_tables import tie_tables


def plan_for(program, architecture, directives=NO_DIRECTIVES):
    plan = tie_tables(schedule(pack_tables(program), architecture, directives))
    verify_phase(plan.program, Phase.SCHEDULED)
    return pack_constants(plan)
