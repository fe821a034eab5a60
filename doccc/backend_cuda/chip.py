"""The GPUs that libraries are built for, as the recipes see them."""

import re
from dataclasses import dataclass

from doccc.backend_cuda.constants import HOPPER, HOPPER_SHARED_BYTES, RESERVED_SHARED_BYTES
from doccc.errors import InputError

_KIB = 1024


@dataclass(frozen=True)
class Chip:
    """`multiprocessors` only guides the choice of tiles: a library runs on any number of them."""

    arch: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def highest_capability(self) -> int:
        """Code for sm_90a runs nowhere else. Other code carries its PTX, which any later GPU can run."""
        return self.capability if self.is_hopper else 9999

    @property
    def nvcc_flags(self) -> tuple[str, ...]:
        virtual = self.arch.replace("sm_", "compute_")
        code = self.arch if self.is_hopper else f"[{self.arch},{virtual}]"
        return ("-fatbin", f"-gencode=arch={virtual},code={code}", "-Xptxas=-v")

    def shared_bytes_for(self, resident: int) -> int:
        """What each block may have, if `resident` of them are to fit on a multiprocessor."""
        return self.shared_bytes // resident - RESERVED_SHARED_BYTES


def chip_named(arch: str) -> Chip:
    found = re.fullmatch(r"sm_(\d{2,3})", "sm_90" if arch == "sm_90a" else arch)
    if not found or int(found[1]) < 80:
        raise InputError(
            f"{arch!r} is not a CUDA architecture that doccc serves: give sm_90a, or sm_80 or later"
        )
    if arch == "sm_90a":
        return Chip(arch, HOPPER, 132, HOPPER_SHARED_BYTES)
    # The least that any later GPU has, since any of them may run this code through its PTX.
    return Chip(arch, int(found[1]), 108, 100 * _KIB)
