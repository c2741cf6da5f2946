"""Triton kernels. Each file mirrors the file of definitions with the same name, one level up."""
