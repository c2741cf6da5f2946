"""The several ways in which files and overrides name and nest the same settings."""

from itertools import product
from typing import Any

from headrace.errors import UserError

_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# These stand beside the other settings of RoPE or among them, and outlive a change of the scaling.
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
# A file with a vision model nests its text model's settings, but for these.
_OUTER_KEYS = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
_SYNONYMS = (_ROPE_KEYS, _EXPERT_COUNT_KEYS, ("dtype", "torch_dtype"), ("indexer_types", "index_topk_pattern"))


def with_overrides(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a config.json, with these keys replaced. They too may be under `text_config`."""
    nested = _nested_settings(overrides)
    overrides = {key: value for key, value in overrides.items() if key != "text_config"}
    return _replaced(text_settings(raw), _split_rope(nested | overrides))


def text_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings, laid out as in the file of a model that has no other part."""
    if nested := _nested_settings(raw):
        outer = without_nulls({key: raw.get(key) for key in _OUTER_KEYS})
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
    for name, key in product(ROPE_BASICS, _ROPE_KEYS):
        is_touched = not overrides.keys().isdisjoint((name, *_ROPE_KEYS))
        if is_touched and isinstance(raw.get(key), dict) and name in raw[key]:
            values[name] = overrides.get(name, raw[key][name])
            if key in values and key not in overrides:
                values[key] = values[key] | {name: values[name]}
    return values


def from_other_keys(raw: dict[str, Any]) -> dict[str, Any]:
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


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
