"""What a rank does between steps for a trainer: it sleeps, wakes, and takes new weights."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from headrace.control import (
    Control,
    ControlResult,
    DescribeWeights,
    LoadFiles,
    LoadPieces,
    Memory,
    Piece,
    Sleep,
    Wake,
)
from headrace.models.reload import NewWeights
from headrace.models.sources import FileWeights, TensorWeights
from headrace.runner.runner import Runner


class Controls:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._received = bytearray()

    def obey(self, control: Control) -> ControlResult:
        runner = self._runner
        platform = runner.backend.platform
        match control:
            case DescribeWeights():
                return ControlResult(shapes=runner.weights.shapes, is_tied=runner.model.vocabulary.is_tied)
            case Sleep(memory, keep_values):
                with runner.backend.activate():
                    platform.sleep(self._tensors(memory), keep_values=keep_values)
            case Wake(memory):
                with runner.backend.activate():
                    platform.wake(self._tensors(memory))
            case LoadFiles(files, stored_names):
                self._load(FileWeights({Path(file): names for file, names in files.items()}), stored_names)
            case Piece(start, data):
                self._received[start:] = data
            case LoadPieces():
                tensors = safetensors.torch.load(bytes(self._received))
                self._received.clear()
                self.load_tensors(tensors)
        return ControlResult()

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self._load(TensorWeights(tensors), {name: name for name in tensors})

    def _load(self, source: NewWeights, stored_names: Mapping[str, str]) -> None:
        runner = self._runner
        if runner.backend.moves_packed_weights and runner.graphs:
            runner.capture(runner.backend.capture)  # These are recorded on first use, so after the update.
        with runner.backend.activate():
            runner.weights.update(source, stored_names)

    def _tensors(self, memory: Memory) -> list[Tensor]:
        if memory == "kv_cache":
            return list(self._runner.caches.values())
        return [tensor for part in self._runner.weights.tensors_by_part() for tensor in part]
