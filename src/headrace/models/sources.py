"""Where weights come from: safetensors files, a trainer's tensors, or a random generator."""

import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.backends.copies import copy_from_host
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.models.names import text_model_name
from headrace.models.read_ahead import ReadAhead
from headrace.parallel import Shard
from headrace.quantization import WeightSource

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e8m0fnu)
MAPPED_VALUES = 2**24  # After this many have been read from a mapping, it is dropped.


def open_weights(checkpoint: Checkpoint, device: torch.device) -> WeightSource:
    if checkpoint.options.load_format == "dummy":
        return DummyWeights(checkpoint.options.dummy_weights_seed, device)
    return FileWeights(checkpoint.weight_files())


class FileWeights:
    """What has been read through a mapping stays resident, so files are mapped one at a time, and only briefly."""

    def __init__(self, files: dict[Path, set[str]]) -> None:
        """Each file comes with the tensors that the index assigns to it."""
        self._paths = _locate_tensors(files)
        self._stored_names = {text_model_name(name): name for name in self._paths}
        self._read_ahead = ReadAhead(self._paths)
        self._file: Any = None
        self._file_path: Path | None = None
        self._values_read = 0  # from `_file`

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def shape_of(self, name: str) -> list[int]:
        return self._stored(name).get_shape()

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        shape = [shard.whole for shard in shards]
        stored_shape = self.shape_of(name)
        if stored_shape != shape:
            raise UserError(f"the tensor {name} has shape {stored_shape}; config.json implies {shape}")
        if not out.numel():
            return
        rows, *others = shards
        self._read_ahead.follow(self._stored_names[name], rows)
        columns = [slice(shard.start, shard.stop) for shard in others]
        row_values = math.prod(shape[1:])
        first = rows.start
        for part in out.split(max(MAPPED_VALUES // row_values, 1)):
            stored = self._stored(name)[first : first + len(part), *columns]
            _check_dtype(name, stored.dtype, out.dtype)
            copy_from_host(part, stored)
            first += len(part)
            self._values_read += len(part) * row_values

    def read_whole(self, name: str) -> Tensor:
        return self._file_of(name).get_tensor(self._stored_names[name])

    def type_name(self, name: str) -> str:
        return self._stored(name).get_dtype()

    def _stored(self, name: str) -> Any:
        return self._file_of(name).get_slice(self._stored_names[name])

    def _file_of(self, name: str) -> Any:
        if name not in self:
            raise UserError(f"the checkpoint lacks the tensor {name}")
        path = self._paths[self._stored_names[name]]
        if path != self._file_path or self._values_read >= MAPPED_VALUES:
            self._file = _open(path)
            self._file_path = path
            self._values_read = 0
        return self._file


def _locate_tensors(files: dict[Path, set[str]]) -> dict[str, Path]:
    """The file of each tensor. An index can be out of date, so it decides only between files that hold the same one."""
    holders: dict[str, list[Path]] = {}
    for path in files:
        names = _open(path).keys()
        for name in names:
            holders.setdefault(name, []).append(path)
    located = {}
    for name, paths in holders.items():
        assigned = [path for path in paths if name in files[path]]
        if len(paths) > 1 and not assigned:
            raise UserError(f"both {paths[0]} and {paths[1]} hold the tensor {name}; remove the older set of files")
        located[name] = (assigned or paths)[0]
    return located


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut short or is not a safetensors file: {error}") from error


def _check_dtype(name: str, stored: torch.dtype, wanted: torch.dtype) -> None:
    if wanted not in _FLOAT_TYPES and stored != wanted:
        raise UserError(f"the tensor {name} is {stored}; quantization_config implies {wanted}")
    if wanted in _FLOAT_TYPES and stored not in _FLOAT_TYPES:
        raise UserError(
            f"the tensor {name} is quantized ({stored}), but the checkpoint lacks a quantization_config, "
            f"or the scales {name}_scale_inv or {name}_scale"
        )


class TensorWeights:
    """An update's whole tensors, of the right shapes, on any device."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        tensor = self._tensors[name]
        _check_dtype(name, tensor.dtype, out.dtype)
        out.copy_(tensor[tuple(slice(shard.start, shard.stop) for shard in shards)])

    def read_whole(self, name: str) -> Tensor:
        return self._tensors[name].cpu()


class LoggedSource:
    """Notes what a load finds in another source, and what it reads."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self.found: set[str] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.type_names: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        if name in self._source:
            self.found.add(name)
        return name in self.found

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        self._source.read_into(name, shards, out)
        self.shapes[name] = tuple(shard.whole for shard in shards)

    def read_whole(self, name: str) -> Tensor:
        tensor = self._source.read_whole(name)
        self.shapes[name] = tuple(tensor.shape)
        return tensor

    def type_name(self, name: str) -> str:
        self.type_names[name] = self._source.type_name(name)
        return self.type_names[name]


class DummyWeights:
    """Matrices from N(0, 0.02), norms of 1 and biases of 0. Optional tensors are absent."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if out.ndim == 1:
            out.fill_(0 if name.endswith("bias") else 1)
        elif not out.is_meta:
            out.normal_(0, 0.02, generator=self._generator(name, shards))

    def read_whole(self, name: str) -> Tensor:
        raise UserError(f"dummy weights lack the tensor {name}")

    def type_name(self, name: str) -> str:
        raise UserError(f"dummy weights lack the tensor {name}")

    def _generator(self, name: str, shards: Sequence[Shard]) -> torch.Generator:
        """Ranks that hold the same part of a tensor draw the same values."""
        # A pool's keys stand for the weights that this text draws, so it must not change.
        parts = ", ".join(f"Share(start={start}, stop={stop}, whole={whole})" for start, stop, whole in shards)
        seed = zlib.crc32(f"{self._seed} {name} [{parts}]".encode())
        return torch.Generator(self._device).manual_seed(seed)
