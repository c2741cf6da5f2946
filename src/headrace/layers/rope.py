"""The table of rotary angles."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import UserError

# The other types change their frequencies as a sequence grows, which would outdate cached keys.
_TYPES = ("default", "linear", "llama3", "yarn")


def rope_table(config: Any, max_len: int, device: torch.device) -> Tensor:
    """[positions, cos | sin] in fp32."""
    rope = config.rope_parameters
    if rope["rope_type"] not in _TYPES:
        raise UserError(f"the RoPE type {rope['rope_type']!r} is not supported; these are: {', '.join(_TYPES)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("partial_rotary_factor is not supported")
    if rope["rope_type"] == "default":
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        frequencies, gain = 1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(max_len, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(gain)


def to_half_split(rows: Tensor, head_width: int, first: int, count: int) -> Tensor:
    """Reorder each head's `count` RoPE rows, from `first` on, to the even ones and then the odd ones.

    Done to queries and keys alike, half-split RoPE then gives the products that adjacent-pair RoPE would.
    """
    order = torch.arange(head_width)
    order[first : first + count] = order[first : first + count].view(-1, 2).T.flatten()
    return rows.unflatten(0, (-1, head_width)).index_select(1, order.to(rows.device)).flatten(0, 1)
