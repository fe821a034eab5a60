"""What a recipe is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

from doccc.ir.kinds import Attention, Contraction
from doccc.ir.program import Region, Stmt
from doccc.schedule.legality import Illegal, require
from doccc.schedule.problems import Problem

Matched = TypeVar("Matched", bound=Problem[Any])


@dataclass(frozen=True)
class Schedule(ABC, Generic[Matched]):
    """A subclass is a recipe, and an instance is one choice of its parameters.

    Those are integers, flags and tuples of integers. `match` turns a region into the recipe's own type of
    problem, which the other methods take, so none of them asks again whether the region suits.

    `max_registers` limits each thread of the region's kernels, on a target that can. Zero is no limit.
    """

    recipe: ClassVar[str]
    has_tiles: ClassVar[bool] = True  # whether it uses the matrix instructions
    runs_in_waves: ClassVar[bool] = False  # whether one tile too many can nearly double its time
    specializes: ClassVar[bool] = False  # whether the next recipe takes the parameters that it refuses
    keeps_weights_packed: ClassVar[bool] = False  # whether quantized weights stay as small as they came
    skips_unread: ClassVar[bool] = False  # whether it leaves out the tiles that no result depends on
    runs_recurrences: ClassVar[bool] = False  # whether it takes regions that hold a serial loop
    runs_transforms: ClassVar[bool] = False  # whether it takes Fourier transforms
    runs_loops: ClassVar[bool] = False  # whether it takes regions that hold the user's own loops

    max_registers: int = field(default=0, kw_only=True, repr=False)

    @property
    def parameters(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    @classmethod
    def holds_rows(cls, anchor: Contraction | None, width: int, chip: Any) -> bool:
        """Whether fusion should give it whole rows of `width` elements, made by `anchor` if there is one.

        An anchor with no columns is a depthwise filter.
        """
        return False

    @classmethod
    def fuses_attention(cls, attention: Attention) -> bool:
        """Whether fusion should give it this attention as one region."""
        return False

    @classmethod
    @abstractmethod
    def match(cls, region: Region, chip: Any) -> Matched:
        """Raises Illegal if no record of this recipe can carry out the region."""

    @classmethod
    @abstractmethod
    def default(cls, problem: Matched) -> Self | None:
        """The parameters that a model of the chip favours, or None if a later recipe would be faster."""

    @classmethod
    def candidates(cls, problem: Matched) -> Sequence[Self]:
        """Records worth trying, from the most promising."""
        default = cls.default(problem)
        return [default] if default else []

    @abstractmethod
    def check(self, problem: Matched) -> None:
        """Raises Illegal unless this record builds and is right."""

    def why_illegal(self, problem: Matched) -> str | None:
        """Why this record is illegal, or None if it is legal. It may hold any integers."""
        try:
            self.check(problem)
        except Illegal as cause:
            return str(cause)
        return None

    def plainest(self, problem: Matched) -> Self:
        """One spelling for all the legal records that give this one's kernels."""
        return self

    def expected_time(self, problem: Matched) -> float | None:
        """In units that only compare this recipe's records. None if it has no model of the chip for that."""
        return None

    def sharing_weights_with(self, others: Sequence["Schedule[Any]"]) -> Self:
        """A record, perhaps a slower one, that reads the packed weights of the region's `others`."""
        return self

    def packing(self, problem: Matched) -> Hashable:
        """Equal for the recipe's records that one library may hold for different sizes, sharing weights."""
        return self

    def registers_needed(self, problem: Matched) -> int:
        """About how many registers each thread wants in order not to spill, where they can be limited."""
        return 0

    @abstractmethod
    def apply(self, problem: Matched) -> tuple[Stmt, ...]:
        """The scheduled body of the region.

        It holds nests that pack constants, which run at build time, and then parallel loops, which run one
        after the other. Buffers that the recipe adds need names that are unique only within the region.
        """


def matched(recipe: type[Schedule[Matched]], region: Region, chip: object) -> Matched:
    """As `recipe.match`, which need not look out for a serial loop or a Fourier transform."""
    require(recipe.runs_recurrences or not region.recurrence, "it cannot take a recurrence")
    require(recipe.runs_transforms or not region.fourier, "it cannot take a Fourier transform")
    require(recipe.runs_loops or not region.loops, "it cannot take loops that stay inside the kernel")
    return recipe.match(region, chip)


def matches(
    recipes: Iterable[type[Schedule[Any]]], region: Region, chip: object
) -> Iterator[tuple[type[Schedule[Any]], Problem[Any]]]:
    """The recipes that can carry out the region, each with its problem."""
    for recipe in recipes:
        try:
            problem = matched(recipe, region, chip)
        except Illegal:
            continue
        yield recipe, problem
