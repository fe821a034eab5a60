"""A recurrence: a region that holds a serial loop, so that all the loop's steps are one kernel."""

from __future__ import annotations

from dataclasses import dataclass

from doccc.ir.index import Axis
from doccc.ir.nests import Nest


@dataclass(frozen=True)
class Recurrence:
    """Each `row` goes through all steps of `time` by itself, and a step is the `nests`.

    Those pass values in locals, as the nests of any region do. They may read what the same row stored in
    earlier steps, but nothing that their own step stores.
    """

    row: Axis
    time: Axis
    nests: tuple[Nest, ...]
