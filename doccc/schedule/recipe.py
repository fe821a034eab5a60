"""What a recipe is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

from doccc.ir.program import Region, Stmt
from doccc.schedule.legality import Illegal

Chip = TypeVar("Chip")


@dataclass(frozen=True)
class Schedule(ABC, Generic[Chip]):
    """A subclass is a recipe, and an instance is one choice of its parameters.

    Those are integers, flags and tuples of integers.
    `max_registers` limits each thread of the region's kernels, on a target that can. Zero is no limit.
    """

    recipe: ClassVar[str]
    has_tiles: ClassVar[bool] = True  # whether it uses the matrix instructions
    runs_in_waves: ClassVar[bool] = False  # whether one tile too many can nearly double its time

    max_registers: int = field(default=0, kw_only=True, repr=False)

    @property
    def parameters(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    @classmethod
    @abstractmethod
    def default(cls, region: Region, chip: Chip) -> Self | None:
        """The parameters that a model of the chip favours, or None if the recipe does not suit the region."""

    @classmethod
    def candidates(cls, region: Region, chip: Chip) -> Sequence[Self]:
        """Records worth trying on a region that passes `check_region`, from the most promising."""
        default = cls.default(region, chip)
        return [default] if default else []

    @classmethod
    @abstractmethod
    def check_region(cls, region: Region, chip: Chip) -> None:
        """Raises Illegal if no record of this recipe can carry out the region."""

    @abstractmethod
    def check(self, region: Region, chip: Chip) -> None:
        """Raises Illegal unless this record, on a region that passes `check_region`, builds and is right."""

    def why_illegal(self, region: Region, chip: Chip) -> str | None:
        """Why this record is illegal for the region, or None if it is legal. It may hold any integers."""
        try:
            self.check_region(region, chip)
            self.check(region, chip)
        except Illegal as cause:
            return str(cause)
        return None

    def plainest(self, region: Region, chip: Chip) -> Self:
        """One spelling for all the legal records that give this one's kernels."""
        return self

    def expected_time(self, region: Region, chip: Chip) -> float | None:
        """In units that only compare this recipe's records. None if it has no model of the chip for that."""
        return None

    def packing(self, region: Region, chip: Chip) -> Hashable:
        """Equal for the recipe's records that one library may hold for different sizes, sharing weights."""
        return self

    def registers_needed(self, region: Region) -> int:
        """About how many registers each thread wants in order not to spill, where they can be limited."""
        return 0

    @abstractmethod
    def apply(self, region: Region, chip: Chip) -> tuple[Stmt, ...]:
        """The scheduled body of a canonical region.

        It holds nests that pack constants, which run at build time, and then parallel loops, which run one
        after the other. Buffers that the recipe adds need names that are unique only within the region.
        """
