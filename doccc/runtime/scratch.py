"""The home of a library that was compiled with no output path."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """A temporary folder, removed with the last reference to this object or when the process exits."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="doccc-model-"))
        weakref.finalize(self, _remove, self.folder, os.getpid())


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not take the folder from its parent
        shutil.rmtree(folder, ignore_errors=True)
