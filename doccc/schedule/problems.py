"""What recipes are given to schedule. A recipe that needs to know more of a region extends one of these."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from doccc.ir.kinds import Attention, Contraction
from doccc.ir.program import Region

Chip = TypeVar("Chip")


@dataclass(frozen=True)
class Problem(Generic[Chip]):
    """A canonical region that a recipe has matched, and the chip to schedule it for."""

    region: Region
    chip: Chip


@dataclass(frozen=True)
class ContractionProblem(Problem[Chip]):
    contraction: Contraction


@dataclass(frozen=True)
class AttentionProblem(Problem[Chip]):
    attention: Attention
