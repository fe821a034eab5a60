"""What a server takes. Each check is cheap, and comes before the work that it guards."""

import ast
import math

from msgspec import Struct

from doccc.errors import InputError
from doccc.ir.addressing import extents
from doccc.ir.index import axes_of, upper
from doccc.ir.printer import IR_VERSION
from doccc.ir.program import Program
from doccc.tuner.messages import Request
from doccc.tuner.workload import read_region


class Limits(Struct, frozen=True):
    request_bytes: int = 4 << 20
    regions: int = 1024
    uses: int = 50_000
    region_characters: int = 100_000
    depth: int = 100  # of the syntax of a region's text
    axes: int = 24  # of one region, and so the rank of its buffers
    dims: int = 6  # of one region
    elements: int = 1 << 40  # of one buffer
    memory_bytes: int = 16 << 30  # of all the buffers of the regions that a job runs
    queue: int = 16  # jobs that wait or run
    seconds: int = 3600  # of one job


class PastLimit(InputError):
    def __init__(self, what: str, amount: float, limit: int) -> None:
        super().__init__(f"{what} is {round(amount):,}, and the limit is {limit:,}")


def within(what: str, amount: float, limit: int) -> None:
    if amount > limit:
        raise PastLimit(what, amount, limit)


def admit(request: Request, limits: Limits) -> None:
    """Raises InputError unless the request is within the limits, and its parts fit each other."""
    if request.ir_version != IR_VERSION:
        raise InputError(f"this server reads version {IR_VERSION} of the IR, not {request.ir_version}")
    within("the number of distinct regions", len(request.regions), limits.regions)
    within("the length of the program", len(request.program), limits.uses)
    programs = [_read(text, limits) for text in request.regions]
    for use in request.program:
        if use.region >= len(programs):
            raise InputError(f"the program uses region {use.region}, which is not in the request")
        program = programs[use.region]
        buffers = len(program.regions[0].parameters)
        if (len(use.buffers), len(use.dims)) != (buffers, len(program.signature.all_dims)):
            raise InputError(f"a use of region {use.region} must number each of its buffers and dimensions")
        if len(set(use.dims)) < len(use.dims):
            raise InputError(f"a use of region {use.region} gives two dimensions one number")


def _read(text: str, limits: Limits) -> Program:
    within("the length of a region's text", len(text), limits.region_characters)
    within("the depth of a region's text", _depth(text), limits.depth)
    program = read_region(text)
    (region,) = program.regions
    within("the number of a region's dimensions", len(program.signature.all_dims), limits.dims)
    axes = {axis for nest in region.nests for axis in nest.all_axes}
    within("the number of a region's axes", len(axes), limits.axes)
    views = {access.buffer for nest in region.nests for access in (nest, *nest.reads)}
    within("the rank of a buffer", max(len(buffer.shape) for buffer in views), limits.axes)
    sizes = [*extents(axes), *(size for buffer in views for size in buffer.shape)]
    if any(upper(size) < 0 for size in sizes) or axes_of(*sizes):
        raise InputError("a size must not be negative, or depend on a loop")
    within("the size of a buffer", max(math.prod(map(upper, b.shape)) for b in views), limits.elements)
    return program


def _depth(text: str) -> int:
    try:
        level: list[ast.AST] = [ast.parse(text)]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"a region's text cannot be read: {error}") from error
    depth = 0
    while level:
        level, depth = [child for node in level for child in ast.iter_child_nodes(node)], depth + 1
    return depth
