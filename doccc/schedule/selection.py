"""Selects a region's schedule in each shape bucket: a directive's, else the tuner's, else the default."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain, compress
from types import MappingProxyType
from typing import Any, NamedTuple

from doccc.directives.entries import Entry
from doccc.directives.matching import Directives
from doccc.ir.buckets import DimProduct, ShapeBucket
from doccc.ir.program import Region
from doccc.ir.signature import Signature
from doccc.schedule.architecture import Architecture
from doccc.schedule.bucket_defaults import cut, defaults_by_bucket
from doccc.schedule.constraints import Constraints, choose
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Schedule


class Choice(NamedTuple):
    """A region's schedule at some sizes, where it came from, and what the tuner knows in its favour."""

    sizes: ShapeBucket
    schedule: Schedule[Any]
    source: str
    evidence: Mapping[str, object] = MappingProxyType({})


class TunedSchedule(NamedTuple):
    """The tuner's result for one bucket. With no schedule, the default is the best that it knows."""

    sizes: ShapeBucket
    schedule: Schedule[Any] | None
    source: str
    evidence: Mapping[str, object]


class Selector:
    """It remembers its answers, so regions should come with anonymous buffers."""

    def __init__(self, arch: Architecture[Any], signature: Signature, directives: Directives) -> None:
        self._directives = directives
        self._amended = partial(Constraints.amended, api=directives.target)
        self._constrained = cache(
            lambda region, constraints: choose(region, arch.recipes, arch.chip, constraints)
        )
        self._defaults = cache(lambda region, dims: defaults_by_bucket(region, dims, arch))
        self._dims = signature.dims
        whole = signature.lengths if arch.replays_steps else ()
        self._cut_by_default = tuple(dim for dim in signature.dims if dim not in whole)

    def choices(
        self, region: Region, entries: Sequence[Entry], place: str, tuned: Sequence[TunedSchedule] = ()
    ) -> Iterator[Choice]:
        """One for each bucket. `place` is for errors."""
        if all(self._amended(Constraints(), entry) == Constraints() for entry in entries):
            yield from self._tuned_or_default(region, tuned, _source(Constraints(), entries))
            return
        for sizes, applying in _by_bucket(entries, self._directives):
            history = list(accumulate(applying, self._amended, initial=Constraints()))
            try:
                chosen = self._constrained(region, history[-1])
            except Illegal as refusal:
                entry = _culprit(applying, history, partial(self._constrained, region), refusal)
                raise entry.error(f"illegal schedule for {place}: {refusal}") from None
            yield Choice(sizes, chosen, _source(history[-1], applying))

    def _tuned_or_default(
        self, region: Region, tuned: Sequence[TunedSchedule], source: str
    ) -> Iterator[Choice]:
        by_bucket = {frozenset(result.sizes): result for result in tuned}
        whole = by_bucket.get(frozenset(), TunedSchedule((), None, source, {}))
        dims = self._dims if any(result.schedule for result in tuned) else self._cut_by_default
        for sizes, default in [((), whole.schedule)] if whole.schedule else self._defaults(region, dims):
            result = by_bucket.get(frozenset(sizes), whole)
            yield Choice(sizes, result.schedule or default, result.source, result.evidence)


def _source(constraints: Constraints, entries: Sequence[Entry]) -> str:
    return (
        "directive"
        if constraints != Constraints() or any(entry.shapes_regions for entry in entries)
        else "default"
    )


def _by_bucket(entries: Sequence[Entry], directives: Directives) -> Iterator[tuple[ShapeBucket, list[Entry]]]:
    """Cuts the products' ranges wherever an entry's range ends, and gives each bucket's entries."""
    limits = [directives.sizes_of(entry) for entry in entries]
    starts: defaultdict[DimProduct, set[int]] = defaultdict(set)
    for factors, low, high in chain.from_iterable(limits):
        starts[factors] |= {low, high + 1}
    for sizes in cut(starts):
        firsts = {factors: first for factors, first, _ in sizes}
        holding = (all(low <= firsts.get(m, low) <= high for m, low, high in own) for own in limits)
        yield sizes, list(compress(entries, holding))


def _culprit(
    entries: Sequence[Entry],
    history: Sequence[Constraints],
    attempt: Callable[[Constraints], object],
    refusal: Illegal,
) -> Entry:
    """The entry from which on the schedule has been refused so. `history` has the constraints before each."""
    for entry, before in reversed(list(zip(entries, history, strict=False))):
        try:
            attempt(before)
        except Illegal as earlier:
            if earlier.args == refusal.args:
                continue
        return entry
    raise AssertionError("a default is always legal")
