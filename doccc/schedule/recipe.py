"""What a recipe is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar

from doccc.ir.program import Region, Stmt

Chip = TypeVar("Chip")


@dataclass(frozen=True)
class Schedule(ABC, Generic[Chip]):
    """A subclass is a recipe, and an instance is one choice of its parameters: integers, flags and names."""

    recipe: ClassVar[str]

    @classmethod
    @abstractmethod
    def default(cls, region: Region, chip: Chip) -> Self | None:
        """The parameters that a model of the chip favours, or None if the recipe does not suit the region."""

    @abstractmethod
    def apply(self, region: Region, chip: Chip) -> tuple[Stmt, ...]:
        """The scheduled body of a canonical region.

        It holds nests that pack constants, which run at build time, and then parallel loops, which run one
        after the other. Buffers that the recipe adds need names that are unique only within the region.
        """
