"""The compiler's steps, as far as the plan that a back end prints."""

from dataclasses import replace

from doccc.backends import backend_for
from doccc.compiler import canonical_program, directives_for
from doccc.ir.phases import Phase
from doccc.ir.verifier import verify_phase
from doccc.passes.quantizer import Quantizer
from doccc.schedule.packed_tables import pack_tables
from doccc.schedule.packing import pack_constants
from doccc.schedule.scheduler import schedule
from doccc.schedule.tied_tables import tie_tables


def canonical(imported, options):
    return _canonical(imported, options, backend_for(options))[0]


def plan_for(imported, options, **chip):
    """For the options' one architecture, with no tuning. `chip` changes what is known of its chip."""
    backend = backend_for(options)
    program, directives = _canonical(imported, options, backend)
    (architecture,) = backend.architectures
    architecture = replace(architecture, chip=replace(architecture.chip, **chip))
    plan = tie_tables(schedule(pack_tables(program, architecture.packed_strip), architecture, directives))
    verify_phase(plan.program, Phase.SCHEDULED)
    return pack_constants(plan)


def _canonical(imported, options, backend):
    verify_phase(imported, Phase.IMPORTED)
    directives = directives_for(imported, options, backend)
    return canonical_program(imported, options, backend, directives, Quantizer(options.precision)), directives
