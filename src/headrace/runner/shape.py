"""Names a model by its shape, so that what was learnt about its kernels can be found again."""

from hashlib import sha256
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.runner.runner import Runner


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:20]


def model_shape(runner: "Runner") -> str:
    """The same for all checkpoints whose ranks launch the same kernels on the same sizes."""
    options = runner.options
    return digest(
        runner.checkpoint.architecture,
        runner.checkpoint.config,
        runner.dtype,
        options.quantization,
        options.kv_cache_dtype,
        options.block_size,
        runner.mesh.config,
    )
