"""Writing files so that no reader, and no crash, ever sees half of one."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_DRAFT = ".doccc-{}.tmp"
_SECONDS_UNTIL_ABANDONED = 24 * 3600


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a name beside `path` to write to. It replaces `path` only if the block ends without an error."""
    with _draft_of(path) as draft:
        yield draft
        draft.replace(path)


@contextmanager
def replacing_both(first: Path, second: Path) -> Iterator[tuple[Path, Path]]:
    """As `replacing`, for two files of one folder. Of two writers at once, one leaves both of its files."""
    with _draft_of(first) as first_draft, _draft_of(second) as second_draft:
        yield first_draft, second_draft
        with _locked(first.parent):
            first_draft.replace(first)
            second_draft.replace(second)


def remove_abandoned_drafts(folder: Path, within: str = ".") -> None:
    """A process that is killed cannot remove its own. `within` is a glob over subfolders."""
    for draft in folder.glob(f"{within}/{_DRAFT.format('[0-9a-f]' * 16)}"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                draft.unlink()


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    draft = path.with_name(_DRAFT.format(os.urandom(8).hex()))
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a network file system may not lock folders
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child that forks now shares the lock
        yield
