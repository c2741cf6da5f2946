"""DeepSeek's multi-head latent attention (MLA), dense or sparse."""

from functools import partial

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.indexer import Indexer
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.rope import to_half_split, yarn_magnitude
from headrace.layers.weights import Dim, Weights
from headrace.model_config import ModelConfig


class LatentAttention:
    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        rope: Tensor,
        *,
        latent_eps: float,
        top_k: int | None,
        indexer: Indexer | None,
    ) -> None:
        """With `top_k` it is sparse. Without an indexer it then uses the choice of the last layer that has one."""
        self.indexer = indexer
        self.top_k = top_k
        self.weights = _MlaLoader(weights, config, indexer).load(rope, latent_eps)
        value_width = weights.mesh.tp.shard(config.num_attention_heads).times(config.v_head_dim)
        self.out = Linear.load(weights, {"o_proj": config.hidden_size}, value_width, bias=config.attention_bias)
        self.scale = _softmax_scale(config)
        self.cache = weights.cache_field(1, config.kv_lora_rank, rest=config.qk_rope_head_dim)
        self.cache_fields = [self.cache]
        if indexer:
            self.cache_fields.append(indexer.cache)
        self._latent_width = config.kv_lora_rank
        self._expanded_width = config.qk_nope_head_dim + config.v_head_dim
        self._expanded_keys = weights.backend.platform.expanded_keys
        self._expands = weights.backend.expands_latents

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        x = residual.x
        # The step's first requests attend to the latents as they are cached. The rest expand them to keys and values.
        absorbed = ops.Absorbed(step.shape.requests, step.shape.tokens)
        if self._expands:
            absorbed = step.shared(ops.choose_absorbed, self._latent_width, self._expanded_width, self.top_k)
        cache = step.context.open_cache(self.cache.pages)
        q = ops.mla_preprocess(x, residual.norm, self.weights, cache, step, absorbed.tokens)
        step.context.commit_cache(cache, self.cache.pages, step)
        if self.indexer:
            step.chosen = self.indexer(q, step, absorbed)

        heads, v_head_dim, _ = self.weights.value_up.shape
        values = x.new_empty(len(x), heads, v_head_dim)
        if absorbed.tokens:
            latents = step.context.absorbed_attention(q, cache, step, scale=self.scale, requests=absorbed.requests)
            ops.head_linear(latents, self.weights.value_up, values[: absorbed.tokens])
        if absorbed.tokens < len(x):
            ops.expanded_attention(
                q, cache, self.weights, self.scale, step, absorbed.requests, self._expanded_keys, values
            )
        residual.add_projection(self.out, values.flatten(1))


def _softmax_scale(config: ModelConfig) -> float:
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    return scale * yarn_magnitude(config.rope.factor, config.rope.mscale_all_dim) ** 2


class _MlaLoader:
    """Joins a layer's projections into two matrices: `down` takes its input, and `q_up` takes the query latent."""

    def __init__(self, weights: Weights, config: ModelConfig, indexer: Indexer | None) -> None:
        self._weights = weights
        self._config = config
        self._indexer = indexer
        self._heads = weights.mesh.tp.shard(config.num_attention_heads)
        self._kv_width = config.kv_lora_rank + config.qk_rope_head_dim

    def load(self, rope: Tensor, latent_eps: float) -> ops.MlaWeights:
        weights = self._weights
        config = self._config
        q_norm = None
        q_up = None
        first: ops.Matrix
        if config.q_lora_rank:
            first_name = "q_a_proj.weight"
            first = weights.matrix({first_name: config.q_lora_rank}, config.hidden_size)
            q_norm = weights.norm("q_a_layernorm", config.q_lora_rank, latent_eps)
            q_up = self._query_up()
        else:
            first_name = "q_proj.weight"
            first = self._queries(first_name, config.hidden_size)
        kv_down = self._with_rope("kv_a_proj_with_mqa.weight", self._kv_width, config.hidden_size, self._kv_width)
        down = [first, kv_down]

        index_down = None
        if self._indexer:
            index_rows = self._indexer.input_rows(weights / "indexer")
            if weights.is_quantized(first_name):
                index_down = self._pack([index_rows])  # They stay unquantized, so they cannot join the others.
            else:
                down.append(index_rows)

        key_up, value_up = self._key_and_value_up()
        return ops.MlaWeights(
            down=self._pack(down),
            down_bias=self._down_bias(down) if config.attention_bias else None,
            q_norm=q_norm,
            q_up=q_up,
            kv_norm=weights.norm("kv_a_layernorm", config.kv_lora_rank, latent_eps),
            key_up=weights.backend.pack_weight(key_up),
            value_up=weights.backend.pack_weight(value_up),
            rope=rope,
            index_down=index_down,
        )

    def _query_up(self) -> ops.Matrix:
        parts = [self._queries("q_b_proj.weight", self._config.q_lora_rank)]
        if self._indexer:
            parts.append(self._indexer.query_rows(self._weights / "indexer"))
        return self._pack(parts)

    def _queries(self, name: str, inputs: int) -> ops.Matrix:
        head_dim = self._config.qk_nope_head_dim + self._config.qk_rope_head_dim
        return self._with_rope(name, self._heads.times(head_dim), inputs, head_dim)

    def _down_bias(self, down: list[ops.Matrix]) -> Tensor:
        """Zero for the parts that have no bias."""
        weights = self._weights
        biases = [weights.empty(len(part)).zero_() for part in down]
        if self._config.q_lora_rank:
            biases[0] = weights.take("q_a_proj.bias", self._config.q_lora_rank)
        biases[1] = self._reordered(weights.take("kv_a_proj_with_mqa.bias", self._kv_width), self._kv_width)
        return torch.cat(biases)

    def _key_and_value_up(self) -> tuple[Tensor, Tensor]:
        """The paper's W_UK as [heads, latent, nope], and its W_UV as [heads, value, latent]."""
        config = self._config
        widths = [config.qk_nope_head_dim, config.v_head_dim]
        both = self._weights.take("kv_b_proj.weight", self._heads.times(sum(widths)), config.kv_lora_rank)
        key_up, value_up = both.unflatten(0, (self._heads.size, -1)).split(widths, 1)
        dense = torch.contiguous_format
        return key_up.mT.clone(memory_format=dense), value_up.clone(memory_format=dense)

    def _with_rope(self, name: str, rows: Dim, columns: int, head_dim: int) -> ops.Matrix:
        """A matrix each of whose heads ends in RoPE's rows."""
        matrix = self._weights.matrix({name: rows}, columns)
        return ops.map_rows(matrix, partial(self._reordered, head_dim=head_dim))

    def _reordered(self, rows: Tensor, head_dim: int) -> Tensor:
        if not self._config.rope_interleave:
            return rows
        return to_half_split(rows, head_dim=head_dim, rope_rows=slice(-self._config.qk_rope_head_dim, None))

    def _pack(self, parts: list[ops.Matrix]) -> ops.Matrix:
        backend = self._weights.backend
        return backend.pack_weight(ops.join_rows(parts, backend.dtype))
