"""Takes programs as far as their packed constants, and looks at the result."""

from doccc.ir.program import tiles_in
from doccc.ir.verifier import verify
from doccc.options import Options
from tests.support.planning import plan_for


def scheduled(program, weights=None):
    result = plan_for(program, Options(archs=("x86-64-v4+vnni",), weights=weights)).program
    verify(result)
    return result


def stored_bytes(program):
    return sum(array.nbytes for array in program.constants.values())


def instructions_of(program):
    tiles = (tile for region in program.regions for tile in tiles_in(region.body))
    return [tile.instruction for tile in tiles if tile.nest.sums_products]
