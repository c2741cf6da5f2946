"""Turns the contents of a config.json into a `ModelConfig`."""

from typing import Any

import msgspec

from headrace.errors import UserError
from headrace.model_config.architectures import ARCHITECTURES, find_architecture
from headrace.model_config.keys import ROPE_BASICS, from_other_keys, text_settings, without_nulls
from headrace.model_config.settings import ModelConfig, Size
from headrace.model_config.unsupported import check_delta_net, check_fixed_settings

# Other types change their frequencies as a sequence grows, which would outdate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_model_config(raw: dict[str, Any], model: str) -> tuple[str, ModelConfig]:
    """The architecture and the configuration, from the contents of `model`'s config.json."""
    architecture = find_architecture(raw)
    defaults = ARCHITECTURES[architecture]
    raw = text_settings(raw)
    values = without_nulls(defaults | raw)
    values |= from_other_keys(without_nulls(raw))
    check_fixed_settings(values, defaults)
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
    config.dtype = config.dtype or defaults.get("dtype")
    if config.overflows_float16 and config.dtype == "float16":  # Quantizers write this for any model.
        config.dtype = "bfloat16"
    config.rotary_dim = _rotary_dim(config, defaults)
    config.rope.partial_rotary_factor = config.rotary_dim / max(config.head_dim, 1)
    if "linear_num_key_heads" in defaults:
        check_delta_net(config)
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


def _rope_values(values: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings, which older files spread over several keys."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise msgspec.ValidationError("rope_parameters must be one object for all the layers")
    rope: dict[str, Any] = {key: values[key] for key in ROPE_BASICS if key in values}
    rope |= without_nulls(given)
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
    return _rope_values(without_nulls(local))
