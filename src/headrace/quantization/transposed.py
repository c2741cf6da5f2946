"""Reads matrices that a checkpoint stores with a column for each output."""

from collections.abc import Container, Sequence

from torch import Tensor

from headrace.parallel import Shard
from headrace.quantization.formats import WeightSource


class TransposedSource:
    """Another source, with the last two dimensions of the named tensors exchanged."""

    def __init__(self, source: WeightSource, *, names: Container[str]) -> None:
        self._source = source
        self._names = names
        self.read_whole = source.read_whole
        self.type_name = source.type_name

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if name not in self._names:
            self._source.read_into(name, shards, out)
            return
        *outer, rows, columns = shards
        stored = out.new_empty(out.mT.shape)
        self._source.read_into(name, [*outer, columns, rows], stored)
        out.copy_(stored.mT)
