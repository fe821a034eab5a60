"""Takes programs as far as their packed constants, and looks at the result."""

from doccc.backend_cpu.backend import CpuBackend
from doccc.ir.program import tiles_in
from doccc.ir.verifier import verify
from doccc.options import Options
from doccc.passes.pipeline import optimize
from tests.support.planning import plan_for


def scheduled(program, **options):
    """`options` go to `optimize`."""
    backend = CpuBackend(Options(archs=("x86-64-v4+vnni",)))
    canonical = optimize(program, backend.limits, None, **options)
    result = plan_for(canonical, *backend.architectures).program
    verify(result)
    return result


def stored_bytes(program):
    return sum(array.nbytes for array in program.constants.values())


def instructions_of(program):
    tiles = (tile for region in program.regions for tile in tiles_in(region.body))
    return [tile.instruction for tile in tiles if tile.nest.sums_products]
