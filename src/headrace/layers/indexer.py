"""The lightning indexer. Its projections ride in those of latent attention, which have the same inputs."""

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.rope import to_half_split
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig

_KEY_NORM_EPS = 1e-6


class Indexer:
    def __init__(self, weights: Weights, config: ModelConfig, rope: Tensor) -> None:
        self._config = config
        width = config.index_head_dim
        # Its makers keep this norm in fp32, and rounding it would change which keys are chosen.
        key_norm = ops.Norm(
            weight=self._reordered(weights.take("k_norm.weight", width, dtype=torch.float32)),
            eps=_KEY_NORM_EPS,
            bias=self._reordered(weights.take("k_norm.bias", width, dtype=torch.float32)),
        )
        self.spec = ops.IndexerSpec(top_k=config.index_topk, key_norm=key_norm, rope=rope)
        self.cache = weights.cache_field(1, width)

    def input_rows(self, weights: Weights) -> Tensor:
        """The matrix that gives a token's key and head weights from the layer's input.

        It is never quantized: it is small, and published checkpoints leave `weights_proj` as it is.
        """
        config = self._config
        key = weights.take("wk.weight", config.index_head_dim, config.hidden_size)
        head_weights = weights.take("weights_proj.weight", config.index_n_heads, config.hidden_size)
        return torch.cat([self._reordered(key), head_weights])

    def query_rows(self, weights: Weights) -> ops.Matrix:
        """The matrix that gives a token's queries from its query latent."""
        config = self._config
        queries = weights.matrix({"wq_b.weight": config.index_n_heads * config.index_head_dim}, config.q_lora_rank)
        return ops.map_rows(queries, self._reordered)

    def __call__(self, q: ops.MlaQueries, step: ops.Step, absorbed: ops.Absorbed) -> Tensor:
        return step.context.lightning_index(q, self.cache.pages, step, spec=self.spec, absorbed=absorbed)

    def _reordered(self, rows: Tensor) -> Tensor:
        config = self._config
        if not config.indexer_rope_interleave:
            return rows
        return to_half_split(rows, head_dim=config.index_head_dim, rope_rows=slice(config.qk_rope_head_dim))
