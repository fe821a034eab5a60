"""How many cores this process can keep busy.

In a container the affinity mask often shows every core of the host, while a control group's quota grants
the time of only a few. Libraries apply the same rule when they size their thread pool: see `usable_cores`
in doccc/cpu/system.h.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return within_quotas(allowed, Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def within_quotas(cores: int, groups: Path, mount: Path) -> int:
    """`cores`, or fewer if one of the process's control groups, or a group above it, has a smaller quota.

    The file `groups` lists the process's control groups, and `mount` is where they are mounted.
    """
    for folder in _group_folders(groups, mount):
        version_2 = _text(folder / "cpu.max").split()
        version_1 = [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
        quota, period = version_2 or version_1
        if quota.isdigit() and period.isdigit():  # a group with no quota has "max" or -1
            cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def _group_folders(groups: Path, mount: Path) -> Iterator[Path]:
    for line in _text(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2 names no controllers
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / controllers / each for each in (group, *group.parents))


def _text(path: Path) -> str:
    """Empty for a file that is absent, as those of the other version of control groups are."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
