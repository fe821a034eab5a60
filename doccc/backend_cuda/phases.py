"""Lets kernels that do not depend on each other run side by side. doccc/device/order.cuh says how."""

from collections.abc import Sequence
from enum import Enum

from doccc.backend_cuda.emit.specialized import engine_copies
from doccc.codegen.launches import Launch
from doccc.ir.expr import Space
from doccc.ir.index import bounds


class Role(Enum):
    ALONE = 0
    LEADS = 1
    FOLLOWS = 2


def form_phases(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Groups of consecutive launches of which none reads what another writes."""
    phases: list[list[Launch]] = []
    for launch in launches:
        written = {name for other in phases[-1] for name in other.written} if phases else set()
        is_independent = not any(buffer.name in written for buffer in launch.arguments)
        if phases and is_independent and _can_lead(phases[-1][0]) and _can_follow(launch):
            phases[-1].append(launch)
        else:
            phases.append([launch])
    return phases


def with_roles(phases: Sequence[Sequence[Launch]]) -> list[tuple[Launch, Role]]:
    return [
        (launch, Role.FOLLOWS if position else Role.LEADS if len(phase) > 1 else Role.ALONE)
        for phase in phases
        for position, launch in enumerate(phase)
    ]


def _can_lead(launch: Launch) -> bool:
    """A kernel with no blocks is not launched, and so would not wait for the phase before."""
    return not launch.sizes and bounds(launch.kernel.loop.axis.extent)[0] > 0


def _can_follow(launch: Launch) -> bool:
    """A kernel that skips its wait might find stale data in L1, which the copy engine does not use."""
    copies = [copy.nest for copy in engine_copies(launch.kernel.loop.body)]
    others = (nest for nest in launch.kernel.region.nests if nest not in copies)
    return bool(copies) and all(
        read.buffer.space is not Space.GLOBAL for nest in others for read in nest.reads
    )
