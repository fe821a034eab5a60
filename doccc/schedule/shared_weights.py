"""Has a library's functions pack the weights that they share alike, so that those are stored once.

On the CPU, a product of one row would choose other panels than one of many rows. The region with the most
work keeps its default, since it has most to lose. The others take the fastest schedule over its panels.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from doccc.ir.addressing import volume
from doccc.ir.index import Dim, upper
from doccc.ir.kinds import is_constant
from doccc.ir.program import Program, Region
from doccc.ir.transform import anonymous
from doccc.ir.traversal import accesses
from doccc.schedule.architecture import Architecture
from doccc.schedule.bucket_defaults import defaults_by_bucket, within_bucket
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Schedule, matched
from doccc.schedule.scheduler import TunedSchedules
from doccc.schedule.selection import TunedSchedule

_SAMPLED_ELEMENTS = 1024
_SMALLEST_BYTES = 1 << 16  # Smaller weights are not worth a slower kernel.


class _Product(NamedTuple):
    """A contraction with constant weights. `region` has anonymous buffers."""

    function: str
    position: int
    region: Region
    dims: tuple[Dim, ...]
    work: int


def packed_alike(programs: Mapping[str, Program], arch: Architecture[Any]) -> dict[str, TunedSchedules]:
    """For each function, the schedules to take in place of some defaults."""
    found: dict[str, dict[tuple[str, int], list[TunedSchedule]]] = {name: {} for name in programs}
    following = cache(partial(_following, arch))
    for products in () if arch.packs_alike or len(programs) == 1 else _by_weights(programs):
        leader = max(products, key=lambda each: each.work)
        for each in (each for each in products if each.function != leader.function):
            schedules = following(each.region, each.dims, leader.region, leader.dims)
            found[each.function][arch.name, each.position] = schedules
    return {**found}


def _by_weights(programs: Mapping[str, Program]) -> list[list[_Product]]:
    """Weights are told apart by a sample. Two that only seem equal lose a little speed, and nothing else."""
    groups: defaultdict[Hashable, list[_Product]] = defaultdict(list)
    for function, program in programs.items():
        for position, region in enumerate(program.regions):
            contraction = region.contraction
            if not (contraction and is_constant(contraction.right)):
                continue
            arrays = (program.constants[read.buffer.name] for read in accesses(contraction.right))
            weights = max(arrays, key=lambda array: array.nbytes, default=None)
            if weights is not None and weights.nbytes >= _SMALLEST_BYTES:
                sample = weights.flat[:: weights.size // _SAMPLED_ELEMENTS].tobytes()
                own, work = Region(anonymous(region.body)[0]), upper(volume(contraction.nest.all_axes))
                groups[weights.size, sample].append(
                    _Product(function, position, own, program.signature.dims, work)
                )
    return list(groups.values())


def _following(
    arch: Architecture[Any],
    region: Region,
    dims: tuple[Dim, ...],
    leading: Region,
    leading_dims: tuple[Dim, ...],
) -> list[TunedSchedule]:
    """A schedule for each of the region's buckets in which one can read the leading region's weights."""
    (_, leader), *_ = defaults_by_bucket(leading, leading_dims, arch)
    packing, results = leader.packing(leader.match(leading, arch.chip)), []
    for sizes, default in defaults_by_bucket(region, dims, arch):
        try:
            whole = matched(type(leader), region, arch.chip)
            narrow = matched(type(leader), within_bucket(region, sizes), arch.chip)
        except Illegal:
            continue
        own = default if type(default) is type(leader) else leader
        options = dict.fromkeys((*_blends(own, leader), *leader.candidates(narrow)))
        alike = (each for each in options if not each.why_illegal(whole) and each.packing(whole) == packing)
        best = min(alike, key=lambda each: each.expected_time(narrow) or 0, default=None)
        if best and not (type(default) is type(leader) and default.packing(whole) == packing):
            results.append(TunedSchedule(sizes, best, "default", {}))
    return results


def _blends(own: Schedule[Any], other: Schedule[Any]) -> Iterator[Schedule[Any]]:
    """The records that have each parameter from one of the two."""
    choices = {name: dict.fromkeys((value, other.parameters[name])) for name, value in own.parameters.items()}
    for values in product(*choices.values()):
        yield replace(own, **dict(zip(choices, values, strict=True)))
