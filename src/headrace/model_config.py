"""A checkpoint's config.json, checked and with its family's defaults filled in.

The names are transformers', which is not imported: that alone takes seconds.
"""

import sys
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.errors import UserError

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

# Other types change their frequencies as a sequence grows, which would outdate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_SYNONYMS = (_ROPE_KEYS, _EXPERT_COUNT_KEYS, ("dtype", "torch_dtype"), ("indexer_types", "index_topk_pattern"))


class RopeConfig(Struct, kw_only=True):
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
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
    mlp_bias: bool = False
    eos_token_id: Any = None
    dtype: str | None = None
    quantization_config: Any = None
    # `read_model_config` works these out if the file does not give them.
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    rope: RopeConfig

    # Sliding windows
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_window_layers: Count = 0  # Layers from this one on have the window.
    layer_types: list[str] | None = None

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
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0
    topk_method: str = "greedy"
    n_group: Count = 1
    topk_group: Count = 1
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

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
        for name in ("mlp_layer_types", "indexer_types"):
            by_layer = getattr(self, name)
            if by_layer and len(by_layer) < self.num_hidden_layers:
                raise ValueError(f"{name} has {len(by_layer)} entries for {self.num_hidden_layers} layers")

    @property
    def context_length(self) -> int:
        rope = self.rope
        if rope.rope_type == "linear":
            return int(self.max_position_embeddings * rope.factor)
        if rope.rope_type == "yarn":
            return max(self.max_position_embeddings, int(rope.original_max_position_embeddings * rope.factor))
        return self.max_position_embeddings

    @property
    def window(self) -> int | None:
        """The sliding window, if any layer has one."""
        if self.layer_types:
            slides = "sliding_attention" in self.layer_types
        else:
            slides = self.max_window_layers < self.num_hidden_layers
        return self.sliding_window if slides and self.use_sliding_window else None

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


_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
_QWEN = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_DENSE = _QWEN | {"num_key_value_heads": 32, "max_window_layers": 28}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V3 = _MLA | {
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
}
_DEEPSEEK_V32 = _DEEPSEEK_V3 | {
    "max_position_embeddings": 163_840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}

# What each architecture assumes for a key that the file leaves out.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA
    | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "Qwen2ForCausalLM": _QWEN_DENSE,
    "Qwen3ForCausalLM": _QWEN_DENSE | {"head_dim": 128},
    "Qwen3MoeForCausalLM": {
        **_QWEN,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "GraniteForCausalLM": _LLAMA,
    "GraniteMoeForCausalLM": _LLAMA | {"num_experts": 8, "num_experts_per_tok": 2},
    "DeepseekV2ForCausalLM": _LLAMA | _MLA | {"num_experts": 64, "moe_intermediate_size": 1407, "n_shared_experts": 2},
    "DeepseekV3ForCausalLM": _DEEPSEEK_V3,
    "DeepseekV32ForCausalLM": _DEEPSEEK_V32,
    "GlmMoeDsaForCausalLM": {
        **_DEEPSEEK_V32,
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    },
}


def with_overrides(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json with these keys replaced, whichever of a setting's names each side uses."""
    values = dict(raw)
    for names in _SYNONYMS:
        if not overrides.keys().isdisjoint(names):
            values = {key: value for key, value in values.items() if key not in names}
    values |= overrides
    if overrides.keys().isdisjoint(("rope_theta", *_ROPE_KEYS)):
        return values
    # The base stands beside the other settings of RoPE or among them, and outlives a change of the scaling.
    for key in _ROPE_KEYS:
        if isinstance(raw.get(key), dict) and "rope_theta" in raw[key]:
            values["rope_theta"] = overrides.get("rope_theta", raw[key]["rope_theta"])
            if key in values and key not in overrides:
                values[key] = raw[key] | {"rope_theta": values["rope_theta"]}
    return values


def read_model_config(raw: dict[str, Any], model: str) -> tuple[str, ModelConfig]:
    """The architecture and the configuration, from the contents of `model`'s config.json."""
    architecture = _architecture(raw)
    values = _without_nulls(ARCHITECTURES[architecture] | raw)
    values |= _from_other_keys(_without_nulls(raw))
    if architecture == "Qwen3MoeForCausalLM":  # Its configs have this key, and its window covers every layer anyway.
        values.pop("max_window_layers", None)
    try:
        values["rope"] = _rope_values(values)
        config = msgspec.convert(values, ModelConfig, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"config.json of {model} is not valid: {error}".replace("`$.", "`")) from None
    config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
    config.head_dim = config.qk_rope_head_dim or config.head_dim or config.hidden_size // config.num_attention_heads
    return architecture, config


def _architecture(raw: dict[str, Any]) -> str:
    """Trainers can leave the name out, or write that of the class that wrapped the model."""
    named = raw.get("architectures")
    if named and isinstance(named, list):
        given = str(named[0])
        wanted = given.removeprefix("FSDP")
    else:
        given = str(raw.get("model_type", "(none given)"))
        wanted = given.replace("_", "") + "ForCausalLM"
    for architecture in ARCHITECTURES:
        if architecture.lower() == wanted.lower():
            return architecture
    raise UserError(f"the architecture {given} is not supported; these are: {', '.join(ARCHITECTURES)}")


def _from_other_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """The values that a file gives under an older name, or under its family's own."""
    values = {"dtype": raw.get("dtype", raw.get("torch_dtype"))}
    if counts := [raw[key] for key in _EXPERT_COUNT_KEYS if key in raw]:
        values["num_experts"] = counts[0]
    pattern = raw.get("index_topk_pattern")
    if isinstance(pattern, str):
        pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
    values["indexer_types"] = raw.get("indexer_types", pattern)
    return values


def _rope_values(values: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings, which older files spread over several keys."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise msgspec.ValidationError("rope_parameters must be one object for all the layers")
    rope: dict[str, Any] = {key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values}
    rope |= _without_nulls(given)
    rope_type = rope.setdefault("rope_type", rope.get("type", "default"))
    if rope_type not in _ROPE_TYPES:
        raise UserError(f"the RoPE type {rope_type!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("partial_rotary_factor is not supported")

    trained = values.get("max_position_embeddings")
    original = values.get("original_max_position_embeddings", rope.get("original_max_position_embeddings", trained))
    rope["original_max_position_embeddings"] = original
    if rope_type == "default":
        rope["factor"] = 1.0
    elif rope_type == "yarn" and "factor" not in rope:
        rope["factor"] = msgspec.convert(trained, Size) / msgspec.convert(original, Size)
    return rope


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
