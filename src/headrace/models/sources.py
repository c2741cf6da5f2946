"""Where weights come from: safetensors files, or a random generator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.checkpoint import Checkpoint
from headrace.layers.weights import WeightSource

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class FileWeights:
    def __init__(self, files: dict[str, Any]) -> None:
        self._files = files  # tensor name -> its open file

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read_into(self, name: str, out: Tensor) -> None:
        if name not in self._files:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != out.shape:
            raise ValueError(f"the tensor {name} has shape {list(tensor.shape)}; config.json implies {list(out.shape)}")
        if tensor.dtype not in _FLOAT_TYPES:
            raise ValueError(f"the tensor {name} is quantised ({tensor.dtype}), which is not supported")
        out.copy_(tensor)


class DummyWeights:
    """Matrices from N(0, 0.02), norms of 1 and biases of 0. Optional tensors are absent."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def __contains__(self, name: str) -> bool:
        return False

    def read_into(self, name: str, out: Tensor) -> None:
        if out.ndim > 1:
            out.normal_(0, 0.02, generator=self._generator)
        else:
            out.fill_(0 if name.endswith("bias") else 1)


@contextmanager
def open_weights(checkpoint: Checkpoint, device: torch.device) -> Iterator[WeightSource]:
    if checkpoint.options.load_format == "dummy":
        yield DummyWeights(checkpoint.options.seed, device)
        return
    files: dict[str, Any] = {}
    with ExitStack() as stack:
        for path, indexed in checkpoint.weight_files().items():
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is cut short or is not a safetensors file: {error}") from error
            files |= {name: file for name in file.keys() if indexed is None or name in indexed}  # noqa: SIM118
        yield FileWeights(files)
