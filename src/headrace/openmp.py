"""Keeps PyTorch's threads from taking the cores that the CPU kernels' threads need."""

import os


def shorten_openmp_spin() -> None:
    """After each op, OpenMP's threads spin for milliseconds. This makes it microseconds, if PyTorch has yet to load."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
