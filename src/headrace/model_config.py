"""A checkpoint's config.json, checked and with its family's defaults filled in.

The names are transformers', which is not imported: that alone takes seconds.
"""

import sys
from itertools import product
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from headrace.errors import UserError

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

# Other types change their frequencies as a sequence grows, which would outdate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# These stand beside the other settings of RoPE or among them, and outlive a change of the scaling.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
# A file with a vision model nests its text model's settings, but for these.
_OUTER_KEYS = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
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
_SYNONYMS = (_ROPE_KEYS, _EXPERT_COUNT_KEYS, ("dtype", "torch_dtype"), ("indexer_types", "index_topk_pattern"))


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
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | str = False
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
    layer_scale: bool = False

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
_GLM_4 = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
}
_QWEN3_5 = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "norm_weight_offset": 1.0,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN3_NEXT = _QWEN3_5 | {
    "intermediate_size": 5632,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}

# What each architecture assumes for a key that the file leaves out.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA
    | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "MixtralForCausalLM": {
        **_LLAMA,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
        "num_key_value_heads": 8,
        "sliding_window": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "Qwen2ForCausalLM": _QWEN_DENSE,
    "Qwen3ForCausalLM": _QWEN_DENSE | {"head_dim": 128},
    "Qwen3MoeForCausalLM": {
        **_QWEN,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "GptOssForCausalLM": {
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rope_theta": 150_000.0,
        "rope_parameters": {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
        "sliding_window": 128,
        "sliding_window_pattern": 2,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    },
    "Qwen3NextForCausalLM": _QWEN3_NEXT,
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForCausalLM": _QWEN3_NEXT | {"num_experts": 256, "num_experts_per_tok": 8},
    "GraniteForCausalLM": _LLAMA,
    "GraniteMoeForCausalLM": _LLAMA | {"num_experts": 8, "num_experts_per_tok": 2},
    # Google's files leave out even the sizes that have these values.
    "Gemma3ForCausalLM": {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "eos_token_id": 1,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "norm_weight_offset": 1.0,
        "overflows_float16": True,
    },
    "MiniMaxM2ForCausalLM": {
        "max_position_embeddings": 196_608,
        "eos_token_id": 200_020,
        "rope_theta": 5_000_000,
        "partial_rotary_factor": 1.0,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    "Glm4MoeForCausalLM": {
        **_GLM_4,
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.5,
        "num_key_value_heads": 8,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
    },
    "Glm4MoeLiteForCausalLM": {
        **_GLM_4,
        **_MLA,
        "max_position_embeddings": 202_752,
        "eos_token_id": 1,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
    },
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

# Models that also take images, with the architecture of the text model that is served from each.
TEXT_MODELS: dict[str, str] = {
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "KimiK25ForConditionalGeneration": "DeepseekV3ForCausalLM",
    "Qwen3_5ForConditionalGeneration": "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
}


def with_overrides(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a config.json, with these keys replaced. They too may be under `text_config`."""
    nested = _nested_settings(overrides)
    overrides = {key: value for key, value in overrides.items() if key != "text_config"}
    return _replaced(_text_settings(raw), _split_rope(nested | overrides))


def _text_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings, laid out as in the file of a model that has no other part."""
    if nested := _nested_settings(raw):
        outer = _without_nulls({key: raw.get(key) for key in _OUTER_KEYS})
        raw = _replaced(nested, outer) | {key: raw.get(key) for key in ("architectures", "model_type")}
    return _split_rope(raw)


def _nested_settings(raw: dict[str, Any]) -> dict[str, Any]:
    nested = raw.get("text_config") or {}
    if not isinstance(nested, dict):
        raise UserError("text_config must be a JSON object")
    return nested


def _split_rope(values: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings by layer type, as a key for each type."""
    by_type = values.get("rope_parameters")
    if not isinstance(by_type, dict) or by_type.keys().isdisjoint(("full_attention", "sliding_attention")):
        return values
    return values | {
        "rope_parameters": by_type.get("full_attention") or {},
        "local_rope_parameters": by_type.get("sliding_attention") or {},
    }


def _replaced(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The settings with these keys replaced, whichever of a setting's names each side uses."""
    values = dict(raw)
    for names in _SYNONYMS:
        if not overrides.keys().isdisjoint(names):
            values = {key: value for key, value in values.items() if key not in names}
    values |= overrides
    for name, key in product(_ROPE_BASICS, _ROPE_KEYS):
        is_touched = not overrides.keys().isdisjoint((name, *_ROPE_KEYS))
        if is_touched and isinstance(raw.get(key), dict) and name in raw[key]:
            values[name] = overrides.get(name, raw[key][name])
            if key in values and key not in overrides:
                values[key] = values[key] | {name: values[name]}
    return values


def read_model_config(raw: dict[str, Any], model: str) -> tuple[str, ModelConfig]:
    """The architecture and the configuration, from the contents of `model`'s config.json."""
    architecture = _architecture(raw)
    defaults = ARCHITECTURES[architecture]
    raw = _text_settings(raw)
    values = _without_nulls(defaults | raw)
    values |= _from_other_keys(_without_nulls(raw))
    if architecture == "Qwen3MoeForCausalLM":  # Its configs have this key, and its window covers every layer anyway.
        values.pop("max_window_layers", None)
    try:
        values["rope"] = _rope_values(values)
        values["local_rope"] = _local_rope_values(values, defaults)
        config = msgspec.convert(values, ModelConfig, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"config.json of {model} is not valid: {error}".replace("`$.", "`")) from None
    config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
    config.head_dim = config.qk_rope_head_dim or config.head_dim or config.hidden_size // config.num_attention_heads
    if config.overflows_float16 and config.dtype == "float16":  # Quantizers write this for any model.
        config.dtype = "bfloat16"
    config.rotary_dim = _rotary_dim(config, defaults)
    config.rope.partial_rotary_factor = config.rotary_dim / max(config.head_dim, 1)
    return architecture, config


def _rotary_dim(config: ModelConfig, defaults: dict[str, Any]) -> int:
    """A family that can rotate only part of a head has `partial_rotary_factor` among its defaults."""
    factor = config.rope.partial_rotary_factor
    if "partial_rotary_factor" not in defaults:
        if factor != 1:
            raise UserError("partial_rotary_factor is not supported for this architecture")
        return config.head_dim
    width = int(config.head_dim * factor)
    if factor == 1:
        width = config.rotary_dim or width
    if width % 2 or not 0 < width <= config.head_dim:
        raise UserError(
            f"partial_rotary_factor or rotary_dim gives RoPE {width} of a head's {config.head_dim} values; "
            "that must be an even number of them"
        )
    return width


def _architecture(raw: dict[str, Any]) -> str:
    """Trainers can leave the name out, or write that of the class that wrapped the model."""
    named = raw.get("architectures")
    if named and isinstance(named, list):
        given = str(named[0])
        wanted = [given.removeprefix("FSDP")]
    else:
        given = str(raw.get("model_type") or "(none given)")
        wanted = [given.removesuffix("_text") + "ForCausalLM", given + "ForConditionalGeneration"]
    served = {name: name for name in ARCHITECTURES} | TEXT_MODELS
    for name, architecture in served.items():
        if _letters(name) in map(_letters, wanted):
            return architecture
    raise UserError(f"the architecture {given} is not supported; these are: {', '.join(served)}")


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _from_other_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """The values that a file gives under an older name, or under its family's own."""
    values = {"dtype": raw.get("dtype", raw.get("torch_dtype"))}
    if "hidden_activation" in raw:
        values["hidden_act"] = raw["hidden_activation"]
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
    rope: dict[str, Any] = {key: values[key] for key in _ROPE_BASICS if key in values}
    rope |= _without_nulls(given)
    rope_type = rope.setdefault("rope_type", rope.get("type", "default"))
    if rope_type not in _ROPE_TYPES:
        raise UserError(f"the RoPE type {rope_type!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")

    trained = values.get("max_position_embeddings")
    original = values.get("original_max_position_embeddings", rope.get("original_max_position_embeddings", trained))
    rope["original_max_position_embeddings"] = original
    if rope_type == "default":
        rope["factor"] = 1.0
    elif rope_type == "yarn" and "factor" not in rope:
        rope["factor"] = msgspec.convert(trained, Size) / msgspec.convert(original, Size)
    return rope


def _local_rope_values(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any] | None:
    """A family whose sliding layers have their own RoPE has `rope_local_base_freq` among its defaults."""
    if "rope_local_base_freq" not in defaults:
        if "local_rope_parameters" in values:
            raise msgspec.ValidationError("rope_parameters must be one object for all the layers")
        return None
    local = {
        "rope_theta": values.get("rope_local_base_freq"),
        "rope_parameters": values.get("local_rope_parameters"),
        "max_position_embeddings": values.get("max_position_embeddings"),
    }
    return _rope_values(_without_nulls(local))


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
