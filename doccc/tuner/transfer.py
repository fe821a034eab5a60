"""Gives a region that was never measured the schedule of the most similar one that was."""

from collections.abc import Sequence
from typing import Any

from doccc.schedule.architecture import Architecture
from doccc.schedule.constraints import choose
from doccc.tuner.features import features_of
from doccc.tuner.messages import Result
from doccc.tuner.space import Space, record_of
from doccc.tuner.store import Best
from doccc.tuner.workload import Workload, read_region

NEAR_ENOUGH = 2.0
_LASTING_GAIN = 1.05  # a smaller one does not survive a change of shape


def transferred(workload: Workload, known: Sequence[Best], arch: Architecture[Any]) -> Result | None:
    """The region takes its own default if nothing clearly beat the neighbour's, or what did is unsuited."""
    whole = [best for best in known if not best.sizes]
    if not whole or workload.signature.dims:  # its defaults may differ over the sizes
        return None
    features = features_of(workload)
    nearest = min(whole, key=lambda best: (features.distance(best.features), best.hash))
    if (distance := features.distance(nearest.features)) > NEAR_ENOUGH:
        return None
    record = None
    if nearest.schedule and nearest.gain >= _LASTING_GAIN:
        space = Space(workload.region, arch, choose(workload.region, arch.recipes, arch.chip))
        if (schedule := space.adapted(nearest.schedule)) is None:
            return None
        if _has_like_default(space, nearest, arch) and not space.seems_slower(schedule):
            record = record_of(schedule)
    return Result("transferred", record, round(nearest.gain, 3), (), nearest.hash, round(distance, 3))


def _has_like_default(space: Space, neighbour: Best, arch: Architecture[Any]) -> bool:
    """Where tiles run in waves, beating one says little about another: each fits its own count of rows."""
    if not space.default.runs_in_waves:
        return True
    (region,) = read_region(neighbour.text).regions
    return space.adapted(record_of(choose(region, arch.recipes, arch.chip))) == space.default
