"""Kernels in Python, for Numba. They take their target from the environment, so only the compiler imports them."""
