"""Where weights come from: safetensors files, or a random generator."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.layers.weights import WeightSource
from headrace.parallel import Shard

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e8m0fnu)


class FileWeights:
    def __init__(self, files: dict[str, Any]) -> None:
        self._files = files  # tensor name -> its open file

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if name not in self._files:
            raise UserError(f"the checkpoint lacks the tensor {name}")
        stored, shape = self._files[name].get_slice(name), [shard.whole for shard in shards]
        if stored.get_shape() != shape:
            raise UserError(f"the tensor {name} has shape {stored.get_shape()}; config.json implies {shape}")
        if not out.numel():
            return
        tensor = stored[tuple(slice(shard.start, shard.stop) for shard in shards)]
        if out.dtype not in _FLOAT_TYPES and tensor.dtype != out.dtype:
            raise UserError(f"the tensor {name} is {tensor.dtype}; quantization_config implies {out.dtype}")
        if out.dtype in _FLOAT_TYPES and tensor.dtype not in _FLOAT_TYPES:
            raise UserError(
                f"the tensor {name} is quantized ({tensor.dtype}), but the checkpoint lacks a quantization_config, "
                f"or the scales {name}_scale_inv or {name}_scale"
            )
        out.copy_(tensor)


class DummyWeights:
    """Matrices from N(0, 0.02), norms of 1 and biases of 0. Optional tensors are absent."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._generator = seed, None if device.type == "meta" else torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if out.ndim > 1:
            if self._generator:  # Ranks that hold the same part of a tensor must draw the same values.
                # A pool's keys stand for the weights that this text draws, so it must not change.
                parts = ", ".join(f"Share(start={start}, stop={stop}, whole={whole})" for start, stop, whole in shards)
                self._generator.manual_seed(zlib.crc32(f"{self._seed} {name} [{parts}]".encode()))
            out.normal_(0, 0.02, generator=self._generator)
        else:
            out.fill_(0 if name.endswith("bias") else 1)


@contextmanager
def open_weights(checkpoint: Checkpoint, device: torch.device) -> Iterator[WeightSource]:
    if checkpoint.options.load_format == "dummy":
        yield DummyWeights(checkpoint.options.dummy_weights_seed, device)
        return
    files: dict[str, Any] = {}
    with ExitStack() as stack:
        for path, indexed in checkpoint.weight_files().items():
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is cut short or is not a safetensors file: {error}") from error
            files |= {name: file for name in file.keys() if indexed is None or name in indexed}  # noqa: SIM118
        yield FileWeights(files)
