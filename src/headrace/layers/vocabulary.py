"""The embedding and the output head, with the vocabulary shared out over a replica's ranks.

Every rank samples from the very same gathered logits, so no token has to be broadcast.
"""

from typing import Any

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.parallel import Shard
from headrace.quantization import Unpacked

_ROW_MULTIPLE = 16  # keeps each rank's logits aligned for wide stores


class Vocabulary:
    """The matrices are quantized only by `quantization="int8"` or `"int4"`, and then to int8."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._group = weights.mesh.replica
        self._dtype = weights.backend.dtype
        self._size = config.vocab_size
        self._is_split = self._group.size > 1
        self._rows = self._size  # on each rank
        if self._is_split:
            self._rows = -(-self._size // (_ROW_MULTIPLE * self._group.size)) * _ROW_MULTIPLE
        self._first = self._group.rank * self._rows

        name = "model.embed_tokens.weight"
        if config.tie_word_embeddings and name not in weights and "lm_head.weight" in weights:
            name = "lm_head.weight"  # A tied pair is saved under either name.
        embedding = self._load(weights, name, config.hidden_size)
        head = embedding
        # As in transformers, a head in the file wins over a config that says tied.
        if not config.tie_word_embeddings or "lm_head.weight" in weights:
            head = self._load(weights, "lm_head.weight", config.hidden_size)
        self.is_tied = False
        self.embedding: Any = embedding  # A tied one is read from the packed head.
        if config.tie_word_embeddings and (head is embedding or _are_equal(head, embedding)):
            self.embedding = weights.backend.pack_weight(embedding)
            self.head = self.embedding[: self._rows]
            self.is_tied = True
        else:
            self.head = weights.backend.pack_weight(head[: self._rows])
            if isinstance(embedding, ops.Quantized):
                self.embedding = weights.backend.pack_weight(embedding)

    def embed(self, tokens: Tensor, scale: float = 1.0) -> Tensor:
        if self._is_split:
            zero_row = self._rows
            tokens = torch.where(tokens < self._first, zero_row, tokens - self._first).clamp_(max=zero_row)
        return self._group.all_reduce(ops.take_rows(self.embedding, tokens, scale, dtype=self._dtype))

    def logits(self, h: Tensor, norm: ops.Norm, *, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
        if not self._is_split:
            return ops.linear(h, self.head, norm=norm, scale=scale, out=out)
        own = ops.linear(h, self.head, norm=norm, scale=scale)
        by_rank = self._group.all_gather(own[None])
        logits = by_rank.transpose(0, 1).flatten(1)[:, : self._size]
        return logits if out is None else out.copy_(logits)

    def _load(self, weights: Weights, name: str, hidden: int) -> Unpacked:
        """Zeros pad every rank's shard to one size, and one more row of them stands for other ranks' tokens."""
        start = min(self._first, self._size)
        stop = min(self._first + self._rows, self._size)
        shard = Shard(start, stop, self._size)
        weights = weights.for_vocabulary()
        table = weights.empty_matrix(name, self._rows + self._is_split, hidden)
        ops.map_rows(table[shard.size :], Tensor.zero_)
        weights.read_into(table[: shard.size], name, shard, hidden)
        return table


def _are_equal(one: Unpacked, other: Unpacked) -> bool:
    if isinstance(one, ops.Quantized) and isinstance(other, ops.Quantized):
        return torch.equal(one.values, other.values) and torch.equal(one.scales, other.scales)
    assert isinstance(one, Tensor) and isinstance(other, Tensor)
    return torch.equal(one, other)
