"""Lets kernels that do not depend on each other run side by side. doccc/device/order.cuh says how."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby, zip_longest

from doccc.backend_cuda.emit.specialized import engine_copies
from doccc.codegen.launches import Launch
from doccc.ir.expr import Space
from doccc.ir.index import bounds


class Role(Enum):
    ALONE = 0
    LEADS = 1
    FOLLOWS = 2


@dataclass(frozen=True)
class Turn:
    """Launches that take one place in the order, each at its own sizes. If `is_filled`, one always does."""

    launches: Sequence[Launch]
    is_filled: bool


Phase = list[Turn]


def form_phases(launches: Sequence[Launch]) -> list[Phase]:
    """Groups of consecutive turns of which none reads what another writes."""
    phases: list[Phase] = []
    written: set[str] = set()
    for turn in _turns(launches):
        is_independent = not any(b.name in written for launch in turn.launches for b in launch.arguments)
        if not (
            phases and is_independent and _can_lead(phases[-1][0]) and all(map(_can_follow, turn.launches))
        ):
            phases.append([])
            written.clear()
        phases[-1].append(turn)
        written.update(*(launch.written for launch in turn.launches))
    return phases


def with_roles(phase: Phase) -> list[tuple[Launch, Role]]:
    first, *others = phase
    return [
        *((launch, Role.LEADS if others or _holds_back(launch) else Role.ALONE) for launch in first.launches),
        *((launch, Role.FOLLOWS) for turn in others for launch in turn.launches),
    ]


def _turns(launches: Sequence[Launch]) -> Iterator[Turn]:
    for _, region in groupby(launches, lambda launch: launch.region):
        variants = [list(own) for _, own in groupby(region, lambda launch: launch.sizes)]
        for alternatives in zip_longest(*variants):
            yield Turn([launch for launch in alternatives if launch], all(alternatives))


def _holds_back(launch: Launch) -> bool:
    """Blocks that start several kernels ahead crowd onto the few multiprocessors that are free by then.

    A contraction lasts long enough for the next kernel to start up during its own work, so it leads even
    where none follows.
    """
    return bool(engine_copies(launch.kernel.loop.body))


def _can_lead(turn: Turn) -> bool:
    """A kernel with no blocks is not launched, and so would not wait for the phase before."""
    return turn.is_filled and all(bounds(launch.kernel.loop.axis.extent)[0] > 0 for launch in turn.launches)


def _can_follow(launch: Launch) -> bool:
    """A kernel that skips its wait might find stale data in L1, which the copy engine does not use."""
    copies = [copy.nest for copy in engine_copies(launch.kernel.loop.body)]
    others = (nest for nest in launch.kernel.region.nests if nest not in copies)
    return bool(copies) and all(
        read.buffer.space is not Space.GLOBAL for nest in others for read in nest.reads
    )
