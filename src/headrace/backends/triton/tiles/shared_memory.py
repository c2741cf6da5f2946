"""Fits a tile's pipeline to the shared memory of the GPU in use."""

from headrace.backends.triton.launch import hardware

_RESERVED_SHARED_BYTES = 4096


def stages_that_fit(most: int, stage_bytes: int, other_bytes: int = 0) -> int:
    """How many pipeline stages, up to `most`, fit in shared memory beside `other_bytes`."""
    free_bytes = hardware().shared_memory - other_bytes - _RESERVED_SHARED_BYTES
    return max(1, min(most, free_bytes // stage_bytes))
