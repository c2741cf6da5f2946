"""The lightning indexer. Its projections ride in those of latent attention, which have the same inputs."""

from typing import Any

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.rope import to_half_split
from headrace.layers.weights import Weights


class Indexer:
    def __init__(self, weights: Weights, config: Any, rope: Tensor, interleaved: bool) -> None:
        self._width, self._rope_width, self._interleaved = config.index_head_dim, rope.shape[1], interleaved
        gain, bias = (self._reordered(weights.take(f"k_norm.{name}", self._width)) for name in ("weight", "bias"))
        self.spec = ops.IndexerSpec(config.index_topk, ops.Norm(gain, 1e-6, bias), rope)
        self.cache = weights.cache_field(1, self._width)

    def projections(self, weights: Weights, config: Any) -> tuple[Tensor, ops.Matrix]:
        """The rows that apply to the layer's input, and those that apply to the query latent.

        The first are never quantized: they are few, and published checkpoints leave `weights_proj` as it is.
        """
        heads, hidden = config.index_n_heads, config.hidden_size
        key = self._reordered(weights.take("wk.weight", self._width, hidden))
        queries = weights.matrix({"wq_b.weight": heads * self._width}, config.q_lora_rank)
        queries = ops.map_rows(queries, self._reordered)
        return torch.cat([key, weights.take("weights_proj.weight", heads, hidden)]), queries

    def __call__(self, q: ops.MlaQueries, step: ops.Step, absorbed: ops.Absorbed) -> Tensor:
        return step.context.lightning_index(q, self.cache.pages, step, spec=self.spec, absorbed=absorbed)

    def _reordered(self, rows: Tensor) -> Tensor:
        return to_half_split(rows, self._width, 0, self._rope_width) if self._interleaved else rows
