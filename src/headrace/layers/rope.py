"""The table of rotary angles, with each way of stretching it to a longer context."""

import math

import torch
from torch import Tensor

from headrace.model_config import ModelConfig, RopeConfig


def rope_table(config: ModelConfig, max_len: int, device: torch.device, *, rope: RopeConfig | None = None) -> Tensor:
    """[positions, cos | sin] in fp32, as wide as the rotated part of a head. `rope` replaces the config's own."""
    rope = rope or config.rope
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
    frequencies = 1 / rope.rope_theta**exponents
    frequencies = torch.lerp(frequencies, frequencies / rope.factor, _stretched_share(rope, frequencies))
    positions = torch.arange(max_len, dtype=torch.float32, device=device)
    angles = positions[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(_magnitude(rope))


def yarn_magnitude(factor: float, mscale: float) -> float:
    """How much YaRN lengthens queries and keys, to keep attention as sharp over a context `factor` times as long."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def to_half_split(rows: Tensor, *, head_dim: int, rope_rows: slice) -> Tensor:
    """Reorder each head's RoPE rows to the even ones and then the odd ones.

    Done to queries and keys alike, half-split RoPE then gives the products that adjacent-pair RoPE would.
    """
    order = torch.arange(head_dim)
    order[rope_rows] = order[rope_rows].view(-1, 2).T.flatten()
    heads = rows.unflatten(0, (-1, head_dim))
    return heads.index_select(1, order.to(rows.device)).flatten(0, 1)


def _stretched_share(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """For each frequency: 0 leaves it as it was trained, and 1 slows it by the whole factor."""
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        return 1 - _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        first = _pair_that_turns(rope.beta_fast, rope, pairs)
        last = _pair_that_turns(rope.beta_slow, rope, pairs)
        if rope.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        return _ramp(torch.arange(pairs, dtype=torch.float32), max(first, 0), min(last, 2 * pairs - 1))
    return torch.ones_like(frequencies)


def _pair_that_turns(turns: float, rope: RopeConfig, pairs: int) -> float:
    """The index of the pair that turns this many times over the trained context."""
    return pairs * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, 1 from `end` on, and a straight line between."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)


def _magnitude(rope: RopeConfig) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:  # Latent attention puts the second in its softmax scale instead.
        return yarn_magnitude(rope.factor, rope.mscale) / yarn_magnitude(rope.factor, rope.mscale_all_dim)
    return yarn_magnitude(rope.factor, 1.0)
