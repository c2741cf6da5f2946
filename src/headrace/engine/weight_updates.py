"""Checks new weights, hands them to the ranks a layer at a time, and knows whether the model is whole."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from xxhash import xxh3_128

from headrace.checkpoint import Checkpoint
from headrace.control import DescribeWeights, LoadFiles
from headrace.engine.tensor_names import TIED_NAMES, TensorNames, check_tied
from headrace.errors import UserError
from headrace.models.parts import part_of
from headrace.models.sources import FileWeights
from headrace.transfer.fingerprint import Fingerprint
from headrace.workers.ranks import Ranks

_MAX_HELD_BYTES = 2**30  # beside those of the layer that is arriving
_EXPERT_STACK = re.compile(r".*\.experts\.\w+_proj")
_FREE_CONFIG_FIELDS = {"dtype", "eos_token_id"}  # A trainer may save other values, and the weights fit all the same.


class WeightUpdates:
    """A layer's tensors are held until all of them have come, or until `finish`. One load then takes them all."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks, fingerprint: bytes | None) -> None:
        """`fingerprint` is that of the loaded weights, if the engine has a pool."""
        self._checkpoint = checkpoint
        self._ranks = ranks
        self._names = TensorNames(ranks.control(DescribeWeights()), checkpoint.config.num_hidden_layers)
        self._parts: dict[str, set[str]] = defaultdict(set)
        for name in self._names.shapes:
            self._parts[part_of(name)].add(name)
        self._held: dict[str, dict[str, Tensor]] = {}  # by part
        self._held_bytes = 0
        self._doubtful: set[str] = set()  # The model cannot run until an update that has these has ended well.
        self._folder_fingerprint = fingerprint
        self._digests: dict[str, bytes] = {}  # of the tensors that have replaced the folder's

    @property
    def fingerprint(self) -> bytes | None:
        """Engines that load the same folder, and then the same tensors, have the same one."""
        if self._folder_fingerprint is None or not self._digests:
            return self._folder_fingerprint
        return sha256(self._folder_fingerprint + msgspec.msgpack.encode(self._digests, order="sorted")).digest()

    def discard(self) -> None:
        """Note that the ranks are about to lose all their weights."""
        self._doubtful = set(self._names.shapes)
        self._held.clear()
        self._held_bytes = 0

    def finish(self) -> None:
        """Load what is still held. Raises UserError if the model is then a mixture, or lacks some weights."""
        if self._doubtful:
            raise UserError(
                f"{len(self._doubtful)} tensors, such as {min(self._doubtful)}, were discarded by sleep(level=2) "
                "or belong to an update that failed; give them to update_weights before generating"
            )
        for part in list(self._held):
            self._load(part)

    def from_folder(self, folder: str | os.PathLike[str]) -> None:
        checkpoint = self._open(Path(folder).expanduser().resolve())
        fingerprint = Fingerprint(checkpoint) if self._folder_fingerprint else None
        files = checkpoint.weight_files()
        stored_names = self._stored_names(FileWeights(files))
        self.discard()
        self._ranks.control(LoadFiles({str(file): names for file, names in files.items()}, stored_names))
        if fingerprint:
            self._folder_fingerprint = fingerprint.finish(self._ranks.capacity.page_format)
        self._digests.clear()
        self._doubtful.clear()

    def from_tensors(self, weights: Any) -> None:
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        if not isinstance(pairs, Iterable):
            raise UserError(f"update_weights takes a folder or named tensors, not {type(weights).__name__}")
        # A collection is checked whole before any change. An iterator may reuse its buffer, so its tensors are copied.
        is_collection = isinstance(pairs, Collection)
        tensors = self._checked(pairs, copy=not is_collection)
        if is_collection:
            tensors = list(tensors)
            self._doubtful.update(name for name, _ in tensors)  # A failure must not leave the later ones old.
        given = set()
        for name, tensor in tensors:
            self._doubtful.add(name)
            given.add(name)
            self._hold(name, tensor)
        for held in self._held.values():
            for name in held.keys() & given:  # The trainer may now change its own, and wants its GPU's memory.
                held[name] = held[name].to("cpu", copy=is_collection)
        self._doubtful -= given

    def _checked(self, pairs: Iterable[Any], *, copy: bool) -> Iterable[tuple[str, Tensor]]:
        tied: dict[str, Tensor] = {}
        for name, tensor in itertools.chain.from_iterable(map(self._names.translate, pairs)):
            if name in tied:
                check_tied(tied[name], tensor)
                continue
            if copy:
                tensor = tensor.clone()
            if self._names.is_tied and name in TIED_NAMES:
                tied[name] = tensor
            yield name, tensor

    def _hold(self, name: str, tensor: Tensor) -> None:
        part = part_of(name)
        if part not in self._held and self._held_bytes > _MAX_HELD_BYTES:
            for other in list(self._held):
                self._load(other)
        held = self._held.setdefault(part, {})
        held[name] = tensor
        self._held_bytes += tensor.nbytes
        if len(held) == len(self._parts[part]):
            self._load(part)

    def _load(self, part: str) -> None:
        """If this fails, the tensors are still held or become doubtful, so no step runs until they have loaded."""
        tensors = self._held[part]
        if missing := self._parts[part] - tensors.keys():
            _check_can_merge(tensors, missing)
        try:
            self._ranks.load_tensors(tensors)
        except Exception:  # A bad tensor that stayed held would fail the corrected update too.
            self._doubtful.update(tensors)
            self._drop(part)
            raise
        if self._folder_fingerprint:
            self._digests |= {name: _digest(tensor) for name, tensor in tensors.items()}
        self._drop(part)

    def _drop(self, part: str) -> None:
        del self._held[part]
        self._held_bytes = sum(tensor.nbytes for held in self._held.values() for tensor in held.values())

    def _open(self, folder: Path) -> Checkpoint:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder")
        loaded = self._checkpoint
        checkpoint = Checkpoint(msgspec.structs.replace(loaded.options, model=str(folder), load_format="auto"))
        changed = [name for name in loaded.config.differences(checkpoint.config) if name not in _FREE_CONFIG_FIELDS]
        if loaded.architecture != checkpoint.architecture:
            changed.append("architectures")
        if changed:
            raise UserError(f"{folder} holds another model, which needs a new engine: {', '.join(changed)} differ")
        return checkpoint

    def _stored_names(self, files: FileWeights) -> dict[str, str]:
        """Each of the model's tensors, with its name in the files."""
        stored_names = {name: name for name in self._names.shapes}
        tied = [name for name in TIED_NAMES if name in files and self._names.is_tied]
        if tied:
            stored_names |= dict.fromkeys(self._names.own_names(tied[0]), tied[0])
        for name, stored_name in stored_names.items():
            self._names.check_shape(name, files.shape_of(stored_name))
        if len(tied) > 1:
            check_tied(*map(files.read_whole, tied))
        return stored_names


def _check_can_merge(tensors: dict[str, Tensor], missing: set[str]) -> None:
    """Refuse some of a layer's tensors, if they cannot be told from the rest."""
    missing_by_module = {_module_of(name): name for name in missing if not name.endswith("bias")}
    for name, tensor in tensors.items():
        if not name.endswith("bias") and (other := missing_by_module.get(_module_of(name))):
            raise UserError(f"the update has {name} without {other}; a quantized matrix needs all its tensors")
        if tensor.itemsize > 1 and not tensor.isfinite().all():
            raise UserError(f"the tensor {name} holds NaN or infinity")


def _module_of(name: str) -> str:
    """The matrix that a tensor belongs to. A stack of experts has its scales under a suffix, with no dot."""
    stack = _EXPERT_STACK.match(name)
    return stack[0] if stack else name.rpartition(".")[0]


def _digest(tensor: Tensor) -> bytes:
    digest = xxh3_128(str(tensor.dtype).encode())
    digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
