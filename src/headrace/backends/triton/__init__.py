"""Triton kernels. A file of kernels mirrors the file of references with the same name in `ops/`."""
