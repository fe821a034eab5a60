"""Chooses a region's schedules over all its sizes: by directives, else by advice, else the defaults."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain, compress
from types import MappingProxyType
from typing import Any, NamedTuple

from doccc.directives.entries import Entry
from doccc.directives.steering import Steering
from doccc.ir.index import Dim
from doccc.ir.measures import Measure, Sizes
from doccc.ir.program import Region
from doccc.schedule.architecture import Architecture
from doccc.schedule.choice import Wish, choose
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Schedule
from doccc.schedule.sizes import cut, defaults_by_size


class Choice(NamedTuple):
    """A region's schedule at some sizes, where it came from, and what the tuner knows in its favour."""

    sizes: Sizes
    schedule: Schedule[Any]
    source: str
    evidence: Mapping[str, object] = MappingProxyType({})


class Hint(NamedTuple):
    """The tuner's advice for some sizes. With no schedule, it says that the default is the best it knows."""

    sizes: Sizes
    schedule: Schedule[Any] | None
    source: str
    evidence: Mapping[str, object]


class Chooser:
    """It remembers its answers, so regions should come with anonymous buffers."""

    def __init__(self, arch: Architecture[Any], dims: Sequence[Dim], steering: Steering) -> None:
        self._steering = steering
        self._amended = partial(Wish.amended, api=steering.target)
        self._wished = cache(lambda region, wish: choose(region, arch.recipes, arch.chip, wish))
        self._defaults = cache(lambda region: defaults_by_size(region, dims, arch))

    def choices(
        self, region: Region, entries: Sequence[Entry], place: str, advice: Sequence[Hint] = ()
    ) -> Iterator[Choice]:
        """One for each part of the sizes. `place` is for errors."""
        if all(self._amended(Wish(), entry) == Wish() for entry in entries):
            yield from self._advised(region, advice, _source(Wish(), entries))
            return
        for sizes, applying in _by_sizes(entries, self._steering):
            wishes = list(accumulate(applying, self._amended, initial=Wish()))
            try:
                chosen = self._wished(region, wishes[-1])
            except Illegal as fault:
                entry = _culprit(applying, wishes, partial(self._wished, region), fault)
                raise entry.error(f"illegal schedule for {place}: {fault}") from None
            yield Choice(sizes, chosen, _source(wishes[-1], applying))

    def _advised(self, region: Region, advice: Sequence[Hint], source: str) -> Iterator[Choice]:
        hints = {frozenset(hint.sizes): hint for hint in advice}
        whole = hints.get(frozenset(), Hint((), None, source, {}))
        for sizes, default in [((), whole.schedule)] if whole.schedule else self._defaults(region):
            hint = hints.get(frozenset(sizes), whole)
            yield Choice(sizes, hint.schedule or default, hint.source, hint.evidence)


def _source(wish: Wish, entries: Sequence[Entry]) -> str:
    return "directive" if wish != Wish() or any(entry.shapes_regions for entry in entries) else "default"


def _by_sizes(entries: Sequence[Entry], steering: Steering) -> Iterator[tuple[Sizes, list[Entry]]]:
    """Cuts the measures' ranges wherever an entry's range ends, and gives each part's entries."""
    limits = [steering.sizes_of(entry) for entry in entries]
    starts: defaultdict[Measure, set[int]] = defaultdict(set)
    for measure, low, high in chain.from_iterable(limits):
        starts[measure] |= {low, high + 1}
    for sizes in cut(starts):
        firsts = {measure: first for measure, first, _ in sizes}
        holding = (all(low <= firsts.get(m, low) <= high for m, low, high in own) for own in limits)
        yield sizes, list(compress(entries, holding))


def _culprit(
    entries: Sequence[Entry], wishes: Sequence[Wish], attempt: Callable[[Wish], object], fault: Illegal
) -> Entry:
    """The entry from which on the wish has had this fault. `wishes` has the one before each entry."""
    for entry, before in reversed(list(zip(entries, wishes, strict=False))):
        try:
            attempt(before)
        except Illegal as earlier:
            if earlier.args == fault.args:
                continue
        return entry
    raise AssertionError("a default is always legal")
