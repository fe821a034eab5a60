"""Groups the kernels that may run side by side under programmatic dependent launch.

doccc/device/dependent_launch.cuh says when a kernel in each role waits, and when it lets the next one start.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from itertools import groupby, zip_longest

from doccc.backend_cuda import constants
from doccc.backend_cuda.emit.specialized import tma_copies
from doccc.backend_cuda.recipes.packed_gemv import staged_bytes
from doccc.codegen.launches import Launch
from doccc.codegen.packed import is_packed
from doccc.ir.expr import Space
from doccc.ir.index import bounds
from doccc.ir.nests import Nest
from doccc.ir.program import Program, tiles_in

# A kernel that stages its weights gains by starting far ahead. But three in a row fill shared memory, so the
# third holds back the next, whose blocks would crowd into the few gaps.
_STAGED_AT_ONCE = 3


class LaunchRole(Enum):
    ALONE = constants.ALONE
    LEADS = constants.LEADS
    FOLLOWS = constants.FOLLOWS


@dataclass(frozen=True)
class Alternatives:
    """Launches that take one place in the order, each for its own range of sizes.

    If they `cover_all_sizes`, every call makes one of them.
    """

    launches: Sequence[Launch]
    cover_all_sizes: bool


LaunchGroup = list[Alternatives]


def concurrent_groups(launches: Sequence[Launch], inputs: Set[str]) -> list[LaunchGroup]:
    """Runs of consecutive launches of which none writes a buffer that another reads or writes.

    `inputs` names the buffers that no kernel of the call writes.
    """
    groups: list[LaunchGroup] = []
    used: set[str] = set()
    written: set[str] = set()
    for place in _places(launches):
        uses = {buffer.name for launch in place.launches for buffer in launch.arguments}
        writes = {name for launch in place.launches for name in launch.written}
        is_independent = uses.isdisjoint(written) and writes.isdisjoint(used)
        has_leader = bool(groups) and _can_lead(groups[-1][0])
        can_follow = all(_reads_by_tma(launch) or _maps_inputs(launch, inputs) for launch in place.launches)
        if not (has_leader and is_independent and can_follow):
            groups.append([])
            used, written = set(), set()
        groups[-1].append(place)
        used |= uses
        written |= writes
    return groups


def with_roles(groups: Sequence[LaunchGroup]) -> Iterator[list[tuple[Launch, LaunchRole]]]:
    staged = 0  # the kernels in a row that stage their weights, among those for the smallest sizes
    for first, *others in groups:
        roles = []
        for launch in first.launches:
            if staged_bytes(launch.kernel.loop.body):
                staged += 1
                holds_back = staged % _STAGED_AT_ONCE == 0
            else:
                if all(low <= 1 for _, low, _ in launch.sizes):
                    staged = 0
                holds_back = _holds_back_the_next(launch)
            roles.append((launch, LaunchRole.LEADS if others or holds_back else LaunchRole.ALONE))
        yield roles + [(launch, LaunchRole.FOLLOWS) for place in others for launch in place.launches]


def _places(launches: Sequence[Launch]) -> Iterator[Alternatives]:
    for _, region in groupby(launches, lambda launch: launch.region):
        variants = [list(own) for _, own in groupby(region, lambda launch: launch.sizes)]
        for alternatives in zip_longest(*variants):
            own = [launch for launch in alternatives if launch]
            yield Alternatives(own, all(alternatives) and not own[0].has_empty_sibling)


def _holds_back_the_next(launch: Launch) -> bool:
    """Blocks that start several kernels ahead crowd onto the few multiprocessors that are free by then.

    A contraction lasts long enough for the next kernel to start up during its own work, so it leads even
    where none follows.
    """
    body = launch.kernel.loop.body
    return bool(tma_copies(body)) or any(map(is_packed, tiles_in(body)))


def _can_lead(place: Alternatives) -> bool:
    """A kernel with no blocks is not launched, so nothing would wait for the group before."""
    always_has_blocks = all(bounds(launch.kernel.loop.axis.extent)[0] > 0 for launch in place.launches)
    return place.cover_all_sizes and always_has_blocks


def _reads_by_tma(launch: Launch) -> bool:
    """A follower skips its wait and might find stale data in L1, which TMA bypasses."""
    copies = [copy.nest for copy in tma_copies(launch.kernel.loop.body)]
    other_reads = (read for nest in launch.kernel.region.nests if nest not in copies for read in nest.reads)
    return bool(copies) and all(read.buffer.space is not Space.GLOBAL for read in other_reads)


def _maps_inputs(launch: Launch, inputs: Set[str]) -> bool:
    """Whether it only converts the call's inputs, as the kernel that packs run-time weights does."""
    kernel = launch.kernel
    is_map = all(isinstance(each, Nest) and not (each.combiner or each.update) for each in kernel.loop.body)
    read = {access.buffer.name for nest in kernel.region.nests for access in nest.reads}
    pairs = zip(kernel.parameters, launch.arguments, strict=True)
    sources = (argument for parameter, argument in pairs if parameter.name in read)
    return is_map and all(buffer.space is Space.CONSTANT or buffer.name in inputs for buffer in sources)


def unchanged_inputs(program: Program) -> set[str]:
    written = {buffer.name for region in program.regions for buffer in region.outputs}
    bases = {subview.base.name for subview in program.subviews}
    return {port.storage for port in program.signature.inputs} - written - bases
