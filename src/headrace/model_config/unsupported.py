"""Refuses the settings that would change a model's arithmetic in a way that is not served."""

from typing import Any

from headrace.errors import UserError
from headrace.model_config.settings import ModelConfig

# For each of these keys, a file may give only this value.
_ONLY_VALUES: dict[str, Any] = {
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "is_causal": True,
    "layer_scale": False,
    "linear_allow_neg_eigval": False,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "use_bidirectional_attention": False,
}
# For these, it may give only the family's default, if the family has one.
_FAMILY_KEYS = ("scoring_func", "use_routing_bias", "qkv_bias")
_SILU = ("silu", "swish")


def check_fixed_settings(values: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Check the keys that have only one served value, and so no place in `ModelConfig`."""
    served = _ONLY_VALUES | {key: defaults[key] for key in _FAMILY_KEYS if key in defaults}
    for key, value in served.items():
        if values.get(key, value) != value:
            raise UserError(f"{key} is not supported with the value {values[key]!r}")


def check_delta_net(config: ModelConfig) -> None:
    for name in ("hidden_act", "output_gate_type"):
        if getattr(config, name) not in _SILU:
            raise UserError(f"{name} {getattr(config, name)!r} is not supported with Gated DeltaNet; only silu is")
    if unknown := set(config.layer_types or ()) - {"linear_attention", "full_attention"}:
        raise UserError(f"layer_types may hold linear_attention and full_attention, but not {min(unknown)}")
    if not config.linear_num_key_heads or config.linear_num_value_heads % config.linear_num_key_heads:
        raise UserError(
            f"linear_num_key_heads ({config.linear_num_key_heads}) does not divide "
            f"linear_num_value_heads ({config.linear_num_value_heads})"
        )
