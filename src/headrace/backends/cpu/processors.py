"""Which processors this process may use, and how many."""

import math
import os
from contextlib import suppress

import psutil
import torch

from headrace.backends.cgroups import cgroup_folders

_OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_PARALLEL_ELEMENTS = 2**20  # enough for PyTorch to start its threads


def affinity_mask() -> set[int] | None:
    """The processors that the process may run on, or None if the system does not say."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    mask = os.sched_getaffinity(0)
    if any(name in os.environ for name in _OPENMP_BINDINGS):
        # OpenMP has then narrowed this thread to one core, and its other threads show the rest.
        torch.ones(_PARALLEL_ELEMENTS, device="cpu")
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                mask |= os.sched_getaffinity(thread.id)
    return mask


def usable_processors() -> int:
    """The size of the affinity mask, or the container's quota if that is less."""
    mask = affinity_mask()
    counts = [len(mask) if mask else psutil.cpu_count()]
    for folder in cgroup_folders("cpu"):
        # cgroup v2 has the quota and its period in one file, and v1 in two.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():
                    counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)
