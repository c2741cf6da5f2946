"""A model's settings, and what they say about each layer."""

import sys
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import asdict

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

# Older files give a rule where newer ones list each layer's type.
_LAYER_RULES = (
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "full_attention_interval",
    "first_k_dense_replace",
    "index_topk_freq",
    "index_skip_topk_offset",
)


class RopeConfig(Struct, kw_only=True):
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive
    original_max_position_embeddings: Size
    # Llama 3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True


class ModelConfig(Struct, kw_only=True):
    """The defaults here are those of a model without the feature. They also stand for a null in the file."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    use_qk_norm: bool = False
    mlp_bias: bool = False
    eos_token_id: Any = None
    dtype: str | None = None
    quantization_config: Any = None
    # `read_model_config` works these out if the file does not give them.
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    rotary_dim: Count = 0  # RoPE turns this many of a head's first values.
    rope: RopeConfig
    norm_weight_offset: float = 0.0  # Gemma and Qwen3-Next scale by 1 + weight.

    # Sliding windows
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_window_layers: Count = 0  # Layers from this one on have the window.
    layer_types: list[str] | None = None
    sliding_window_pattern: Count = 0  # The last of every so many layers has no window.
    local_rope: RopeConfig | None = None  # for the sliding layers, if they have their own

    # Gemma
    query_pre_attn_scalar: Positive = 1.0
    overflows_float16: bool = False

    # Granite
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    # Experts
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Count = 0
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count = 0  # Qwen3-Next's shared expert, which has a gate
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0
    topk_method: str = "greedy"
    n_group: Count = 1
    topk_group: Count = 1
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    # gpt-oss's clamped SwiGLU
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    # Gated DeltaNet, and the attention between its layers
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Size = 1
    linear_key_head_dim: Size = 1
    linear_value_head_dim: Size = 1
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2)] = 4
    full_attention_interval: Size = 1  # The last of every so many layers has attention.
    attn_output_gate: bool = False
    output_gate_type: str = "silu"

    # Latent attention
    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    v_head_dim: Count = 0
    rope_interleave: bool = True

    # Sparse attention
    index_topk: Count = 0
    index_head_dim: Count = 0
    index_n_heads: Count = 0
    indexer_rope_interleave: bool = False
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        names = ["mlp_layer_types", "indexer_types"]
        if self.layer_types and set(self.layer_types) != {"full_attention"}:
            names.append("layer_types")
        for name in names:
            by_layer = getattr(self, name)
            if by_layer and len(by_layer) < self.num_hidden_layers:
                raise ValueError(f"{name} has {len(by_layer)} entries for {self.num_hidden_layers} layers")

    @property
    def context_length(self) -> int:
        rope = self.rope
        if rope.rope_type == "linear" and not self.local_rope:  # Gemma 3 states the stretched length.
            return int(self.max_position_embeddings * rope.factor)
        if rope.rope_type == "yarn":
            return max(self.max_position_embeddings, int(rope.original_max_position_embeddings * rope.factor))
        return self.max_position_embeddings

    @property
    def window(self) -> int | None:
        """The sliding window, if any layer has one."""
        return self.sliding_window if any(map(self.is_sliding, range(self.num_hidden_layers))) else None

    def is_sliding(self, layer: int) -> bool:
        if not (self.sliding_window and self.use_sliding_window):
            return False
        if self.layer_types:
            return self.layer_types[layer : layer + 1] == ["sliding_attention"]
        if self.sliding_window_pattern:
            return (layer + 1) % self.sliding_window_pattern != 0
        return layer >= self.max_window_layers

    def layer_window(self, layer: int, max_len: int) -> int:
        """A layer's window, or 0 if it sees every token of sequences that are at most `max_len` long."""
        window = self.sliding_window or 0
        return window if self.is_sliding(layer) and window < max_len else 0

    def slides_within(self, max_len: int) -> bool:
        """Whether any layer's window is shorter than a sequence may be."""
        return any(self.layer_window(layer, max_len) for layer in range(self.num_hidden_layers))

    def differences(self, other: Self) -> list[str]:
        """The settings in which another model differs, however each file describes its layers."""
        ours = self._with_layers_listed()
        theirs = other._with_layers_listed()
        return [name for name in ours if ours[name] != theirs[name]]

    def _with_layers_listed(self) -> dict[str, Any]:
        layers = range(self.num_hidden_layers)
        settings = {name: value for name, value in asdict(self).items() if name not in _LAYER_RULES}
        return settings | {
            "sliding_window": self.window,
            "layer_types": [(self.is_sliding(layer), self.is_linear(layer)) for layer in layers],
            "mlp_layer_types": list(map(self.has_experts, layers)),
            "indexer_types": list(map(self.has_indexer, layers)),
        }

    def is_linear(self, layer: int) -> bool:
        """Whether a layer has Gated DeltaNet in place of attention. The prediction layer never does."""
        if layer >= self.num_hidden_layers:
            return False
        if self.layer_types:
            return self.layer_types[layer : layer + 1] == ["linear_attention"]
        return (layer + 1) % self.full_attention_interval != 0

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "sparse"
        if not self.num_experts or layer < self.first_k_dense_replace or layer in self.mlp_only_layers:
            return False
        return (layer + 1) % self.decoder_sparse_step == 0

    def has_indexer(self, layer: int) -> bool:
        """A sparse layer without an indexer uses the choice of the last layer that has one."""
        if self.indexer_types:
            return self.indexer_types[layer] == "full"
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0
