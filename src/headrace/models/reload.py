"""Puts new weights into a loaded model, one part at a time.

A part is loaded again by the code that first loaded it, which shards, joins, reorders and quantizes as it did then.
The result is copied over the old weights. Where an update lacks a tensor, NaN is read in its place, and marks the
values that are to stay as they are.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace import ops
from headrace.backends import Backend
from headrace.errors import UserError
from headrace.layers.weights import Weights
from headrace.models.decoder import Decoder
from headrace.models.parts import Part, paired_weights, part_of, tensors_in
from headrace.models.sources import FileWeights, LoggedSource, TensorWeights
from headrace.ops.packed import PackedMatrix
from headrace.parallel import Shard
from headrace.quantization import Unpacked, WeightSource

NewWeights = FileWeights | TensorWeights


class ModelWeights:
    """One rank's model, and what is needed to load it again."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        source: LoggedSource,
        open_source: Callable[[WeightSource, Backend], Weights],
        backend: Backend,
        rope: Tensor,
    ) -> None:
        self.decoder = decoder
        self.shapes = source.shapes  # of the checkpoint's tensors that this rank reads
        self._found = source.found
        self._type_names = source.type_names
        self._open_source = open_source
        self._backend = backend
        self._rope = rope

    def tensors_by_part(self) -> list[list[Tensor]]:
        """Every tensor that holds weights, once."""
        seen = {id(table) for table in (self._rope, *self.decoder.tables)}
        parts = []
        for part in self.decoder.parts.values():
            tensors = {id(each): each for each in tensors_in(part.loaded) if id(each) not in seen and each.numel()}
            seen.update(tensors)
            parts.append(list(tensors.values()))
        return parts

    def update(self, source: NewWeights, stored_names: Mapping[str, str]) -> None:
        """Replace these tensors, each of which `source` has under its stored name."""
        update = _Update(source, stored_names, found=self._found, type_names=self._type_names)
        given = {part_of(name) for name in self.shapes if name in stored_names}
        incomplete = {part_of(name) for name in self.shapes if name not in stored_names}
        for name, part in self.decoder.parts.items():
            if name in given and name in incomplete:
                self._merge(part, update)
            elif name in given:
                self._replace(part, update)
        self._backend.platform.release_memory()

    def _replace(self, part: Part, update: "_Update") -> None:
        loaded = part.load(self._open_source(update, self._backend))
        for old, new in paired_weights(part.loaded, loaded):
            self._overwrite(old, new)

    def _merge(self, part: Part, update: "_Update") -> None:
        gating: dict[int, bool] = {}

        def leave_unpacked(weight: ops.Matrix, *, gated: bool = False) -> ops.Matrix:
            gating[id(weight)] = gated
            return weight

        unpacking: Any = copy.copy(self._backend)
        unpacking.pack_weight = leave_unpacked
        loaded = part.load(self._open_source(update, unpacking))
        for old, new in paired_weights(part.loaded, loaded):
            if not _fill_gaps(new, old):
                continue
            if isinstance(old, PackedMatrix):
                new = self._backend.pack_weight(new, gated=gating[id(new)])
            self._overwrite(old, new)

    def _overwrite(self, old: ops.Matrix, new: ops.Matrix) -> None:
        if isinstance(new, PackedMatrix) and not isinstance(old, PackedMatrix):
            new = new.unpack()  # The embedding and the head now happen to be equal.
        if isinstance(old, PackedMatrix) and self._backend.moves_packed_weights and type(new) is type(old):
            vars(old).update(vars(new))
            return
        if _layout_of(old) != _layout_of(new):
            raise UserError("the new weights are not quantized as the loaded ones are, so they need a new engine")
        for old_tensor, new_tensor in zip(tensors_in(old), tensors_in(new)):
            old_tensor.copy_(new_tensor)


class _Update:
    """A source that looks like the first checkpoint, so that the model takes the same form."""

    def __init__(
        self, source: NewWeights, stored_names: Mapping[str, str], *, found: set[str], type_names: dict[str, str]
    ) -> None:
        self._source = source
        self._stored_names = stored_names
        self._found = found
        self._type_names = type_names

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if name in self._stored_names:
            self._source.read_into(self._stored_names[name], shards, out)
        elif out.is_floating_point():
            out.fill_(torch.nan)
        elif out.dtype is torch.uint8:
            out.fill_(255)  # As an exponent of MXFP4 it is NaN.
        else:
            out.zero_()  # These are quantized values, and their scales mark them.

    def read_whole(self, name: str) -> Tensor:
        if name not in self._stored_names:
            raise UserError(f"the update lacks {name}; with this quantization it must hold whole layers")
        return self._source.read_whole(self._stored_names[name])

    def type_name(self, name: str) -> str:
        return self._type_names[name]


def _layout_of(weight: ops.Matrix) -> list[object]:
    return [type(weight), *((tensor.shape, tensor.dtype) for tensor in tensors_in(weight))]


def _gaps_in(new: Unpacked) -> Tensor:
    if isinstance(new, ops.Quantized):
        return ~new.scales.isfinite().all(-1, keepdim=True)  # Each row comes from one tensor.
    return new.isnan()


def _fill_gaps(new: Any, old: Any) -> bool:
    """Give `new` the old values that the update lacks. Returns False, and does nothing, if it lacks them all."""
    gaps = _gaps_in(new)
    if gaps.all():
        return False
    if not gaps.any():
        return True
    if isinstance(old, PackedMatrix):
        old = old.unpack()
    for new_tensor, old_tensor in zip(tensors_in(new), tensors_in(old), strict=True):
        new_tensor.copy_(torch.where(gaps, old_tensor, new_tensor))
    return True
