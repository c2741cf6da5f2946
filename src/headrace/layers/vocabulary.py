"""The embedding and the output head, with the vocabulary shared out over a replica's ranks.

So every rank samples from the very same gathered logits, and no token has to be broadcast.
"""

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.weights import Weights
from headrace.parallel import Shard


class Vocabulary:
    def __init__(self, weights: Weights, size: int, hidden: int, tied: bool) -> None:
        self._group, self._size = weights.mesh.replica, size
        split = self._group.size > 1
        self._rows = rows = -(-size // (16 * self._group.size)) * 16 if split else size
        self._first = self._group.rank * rows
        shard = Shard(min(self._first, size), min(self._first + rows, size), size)

        def load(name: str) -> Tensor:
            # Zeros pad every share to one size, and one more row of them stands for other ranks' tokens.
            table = weights.empty(rows + split, hidden)
            table[shard.size :] = 0
            weights.read_into(table[: shard.size], name, shard, hidden)
            return table

        head = load("model.embed_tokens.weight")
        self.embedding: ops.Matrix = head
        # As in transformers, a head in the file wins over a config that says tied.
        if not tied or "lm_head.weight" in weights:
            head = load("lm_head.weight")
            head = self.embedding if tied and torch.equal(head, self.embedding) else head
        self.head: ops.Matrix
        if weights.scheme and weights.scheme.head and head is not self.embedding:
            self.head = ops.quantize.reference(head[:rows], weights.scheme.dtype, ops.WHOLE_ROW)
        elif head is self.embedding:
            self.embedding = weights.backend.pack_weight(head)
            self.head = self.embedding[:rows]
        else:
            self.head = weights.backend.pack_weight(head[:rows])

    def embed(self, tokens: Tensor, scale: float) -> Tensor:
        if self._group.size > 1:
            tokens = torch.where(tokens < self._first, self._rows, tokens - self._first).clamp_(max=self._rows)
        return self._group.all_reduce(ops.take_rows(self.embedding, tokens, scale))

    def logits(self, h: Tensor, norm: ops.Norm, scale: float, out: Tensor | None) -> Tensor:
        if self._group.size == 1:
            return ops.linear(h, self.head, norm=norm, scale=scale, out=out)
        shards = self._group.all_gather(ops.linear(h, self.head, norm=norm, scale=scale)[None])
        logits = shards.transpose(0, 1).flatten(1)[:, : self._size]
        return logits if out is None else out.copy_(logits)
