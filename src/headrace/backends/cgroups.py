"""A container's limits, read from this process's control groups."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")
_MEMORY_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")  # cgroup v2's and v1's


def cgroup_folders(controller: str) -> list[Path]:
    """The folders of this process's group and of every group above it, since each one's limit applies.

    Some may not exist: a container often has its own group mounted as the root.
    """
    if not MEMBERSHIP.exists():
        return []
    folders = []
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # Version 2 names none.
            continue
        group = PurePosixPath(path.lstrip("/"))
        folders += [MOUNT / controllers / each for each in (group, *group.parents)]
    return folders


def memory_limit() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for folder in cgroup_folders("memory"):
        for name in _MEMORY_LIMIT_FILES:
            with suppress(OSError):
                limit = (folder / name).read_text().strip()
                if limit != "max":
                    limits.append(int(limit))
    return min(limits)
