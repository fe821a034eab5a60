"""Which directives bear on which region of one build."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from doccc.directives.entries import SHARED_KEYS, Entry, Nodes, Ranges
from doccc.directives.reading import unknown_name
from doccc.ir.buckets import TIMES, DimProduct, ShapeBucket, index_of
from doccc.ir.index import Dim, bounds

_LIMITED_API = "cuda"
_WHOLE_LOOPS = ("recurrence", "loops")  # the recipes that run all of a loop's steps in one kernel


@dataclass(frozen=True)
class Directives:
    """`ranges` has each of the model's named dimensions, even one that an option has fixed."""

    entries: Sequence[Entry] = ()
    target: str = "cpu"
    archs: Sequence[str] = ()
    ranges: Ranges = field(default_factory=dict)

    def __post_init__(self) -> None:
        for entry in self.entries:
            names = (name for key in entry.dims for name in self._factors(key))
            if unknown := [name for name in names if name not in self.ranges]:
                raise entry.error(f"dims has the {unknown_name('dimension', unknown[0], self.ranges)}")
        for entry in self._in_force:
            shared = [key for key in SHARED_KEYS if getattr(entry, key) is not None]
            if shared and not self._is_unlimited(entry):
                raise entry.error(
                    f"{shared[0]} holds for all of a library's architectures and sizes: "
                    "leave out arch and dims, or build a library for just those"
                )
            if entry.precision in ("tf32", "fp8") and self.target == "cpu":
                takes = "the cpu target takes fp32, fp16, bf16 or int8"
                raise entry.error(f"CPUs have no {entry.precision}: {takes}")

    def keeps_apart(self, names: tuple[str, ...]) -> bool:
        """Whether the node that goes by these names must share no kernel with another."""
        says = [e.fuse for e in self._in_force if e.fuse is not None and any(map(e.matches, names))]
        return bool(says) and not says[-1]

    def counts_on_regions(self, names: Sequence[str]) -> bool:
        """Whether the entries for a loop's nodes are about the regions of its body, which must then stay."""
        entries = [entry for entry in self._in_force if any(map(entry.matches, names))]
        if any(entry.recipe in _WHOLE_LOOPS for entry in entries):
            return False
        has_schedule = any(entry.recipe or entry.parameters or entry.max_registers for entry in entries)
        return has_schedule or any(entry.part is not None or entry.fuse is False for entry in entries)

    def asks_for_precision(self, precision: str) -> bool:
        """Whether any region may get it. Which ones do is known only after fusion."""
        return any(entry.precision == precision for entry in self._in_force)

    @property
    def asks_for_streams(self) -> bool:
        return any(entry.stream for entry in self._in_force)

    def selections(self, nodes: Nodes, arch: str | None = None) -> list[list[Entry]]:
        """Each region's entries in the file's order: for one architecture, or else for any."""
        selections: list[list[Entry]] = [[] for _ in nodes]
        for entry in self._in_force:
            if arch is None or entry.arch in (None, arch):
                for position in entry.selects(nodes):
                    selections[position].append(entry)
        return selections

    def deciding(self, key: str, nodes: Nodes) -> list[Entry | None]:
        """For each region, the last of its entries that sets `key`."""
        setting = ([e for e in entries if getattr(e, key) is not None] for entries in self.selections(nodes))
        return [entries[-1] if entries else None for entries in setting]

    def precisions(self, nodes: Nodes, is_open: bool) -> list[str | None]:
        """The precision that each region's entries give it, if any.

        `quick` is only for a region that rounds its factors, so it asks for tf32 if no option says otherwise.
        """
        precisions = []
        for entry, entries in zip(self.deciding("precision", nodes), self.selections(nodes), strict=True):
            quick = [each.parameters["quick"] for each in entries if "quick" in each.parameters]
            implied = "tf32" if is_open and quick and quick[-1] is True else None
            precisions.append(entry.precision if entry else implied)
        return precisions

    def sizes_of(self, entry: Entry) -> ShapeBucket:
        """The ranges that its `dims` give, with each product's factors in the model's order."""

        def factors(key: str) -> DimProduct:
            names = sorted(self._factors(key), key=list(self.ranges).index)
            return tuple(Dim(name, *self.ranges[name]) for name in names)

        return tuple((factors(key), low, high) for key, (low, high) in entry.dims.items())

    def matching(self, nodes: Nodes) -> set[int]:
        """The numbers of the entries that select a region."""
        return {entry.number for entry in self._in_force if entry.selects(nodes)}

    def warnings(self, matching: Container[int]) -> Iterator[str]:
        """`matching` has the numbers of the entries that select a region in any function."""
        apis = dict.fromkeys(api for entry in self.entries for api in entry.max_registers)
        for api in (api for api in apis if api != _LIMITED_API):
            yield f"max_registers: {api} has no control of registers, so its limit is ignored"
        for arch in dict.fromkeys(entry.arch for entry in self.entries):
            if arch and arch not in self.archs:
                yield f"entries for arch {arch!r} are not used: the library is for {', '.join(self.archs)}"
        for entry in (entry for entry in self._in_force if entry.number not in matching):
            lacking = "no node that is in a region" if entry.part is None else f"no part {entry.part}"
            yield f"{entry.title} matches nothing: there is {lacking} for it. `doccc explain` lists the nodes"

    @cached_property
    def _in_force(self) -> list[Entry]:
        def meets_sizes(entry: Entry) -> bool:
            return all(low <= own[1] and own[0] <= high for low, high, own in self._compared(entry))

        return [entry for entry in self.entries if entry.arch in (None, *self.archs) and meets_sizes(entry)]

    def _is_unlimited(self, entry: Entry) -> bool:
        has_all_sizes = all(low <= own[0] and own[1] <= high for low, high, own in self._compared(entry))
        return has_all_sizes and (entry.arch is None or len(self.archs) == 1)

    def _compared(self, entry: Entry) -> Iterator[tuple[int, int, tuple[int, int]]]:
        """Each of the entry's ranges, beside the library's own."""
        return ((low, high, bounds(index_of(factors))) for factors, low, high in self.sizes_of(entry))

    def _factors(self, key: str) -> list[str]:
        return [key] if key in self.ranges else key.split(TIMES)


NO_DIRECTIVES = Directives()
