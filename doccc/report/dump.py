"""`--dump`: the program after every stage, verified, and the generated sources."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from doccc.codegen.toolchain import Unit
from doccc.errors import InputError
from doccc.ir.printer import program_text
from doccc.ir.program import Program
from doccc.ir.verifier import verify
from doccc.options import Progress
from doccc.schedule.plan import Plan


class Dump:
    """Each method hands back what it was shown, so that it fits into the pipeline's own lines."""

    def __init__(self, folder: Path | None, progress: Progress | None) -> None:
        self._folder = folder
        self._progress = progress
        self._numbers = itertools.count(1)

    def of_function(self, name: str) -> "Dump":
        """Each of several functions has a folder of its own."""
        progress = self._progress
        return Dump(self._folder and self._folder / name, progress and partial(_titled, progress, name))

    def stage(self, name: str, program: Program) -> Program:
        if self._progress:
            self._progress(name, 0, 1)
        if self._folder:
            self._write(self._folder, f"{name}.ir", program_text(program))
            verify(program)
        return program

    def plan(self, name: str, plan: Plan) -> Plan:
        self.stage(f"{name}-{plan.arch}", plan.program)
        return plan

    def sources(self, units: Sequence[Unit]) -> Sequence[Unit]:
        if self._folder:
            for unit in units:
                self._write(
                    self._folder, "source.cu" if unit.language == "cuda" else "source.cc", unit.source
                )
        return units

    def _write(self, folder: Path, name: str, text: str) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{next(self._numbers):02}-{name}").write_text(text, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write the dump to {folder}: {error.strerror}") from error


def _titled(progress: Progress, function: str, stage: str, done: int, total: int) -> None:
    progress(f"{function}: {stage}", done, total)
