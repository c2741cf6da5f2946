"""One token's row in an FP8 cache, which is a tensor of bytes: [scales | FP8 parts | the rest, unrounded].

Each part (a key, a value, a latent) has one fp32 scale. A row holds all that it needs, so it moves like any other.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.errors import UserError
from headrace.ops.quantized import FP8, WHOLE_ROW, Quantized, dequantize, quantize

SCALE_BYTES = 16  # more than the scales need, so that the values stay aligned for wide loads


def fp8_row_bytes(parts: Sequence[int], rest: int, dtype: torch.dtype) -> int:
    if sum(parts) % 4 or rest % 2:
        raise UserError(f"kv_cache_dtype=fp8 needs cached widths that are multiples of 4, not {sum(parts)}")
    return SCALE_BYTES + sum(parts) + rest * dtype.itemsize


def encode_rows(rows: Tensor, cache: Tensor, *parts: int) -> Tensor:
    """Rows as `cache` stores them. `parts` are the widths, from the first column on, that an FP8 cache rounds."""
    if cache.dtype is not torch.uint8:
        return rows
    *wide, rest = rows.split([*parts, rows.shape[-1] - sum(parts)], -1)
    narrow = [quantize.reference(part, FP8, WHOLE_ROW) for part in wide]
    scales = F.pad(torch.cat([part.scales for part in narrow], -1), (0, SCALE_BYTES // 4 - len(parts)))
    pieces = scales, *(part.values for part in narrow), rest
    return torch.cat([piece.view(torch.uint8) for piece in pieces], -1)


def decode_rows(rows: Tensor, dtype: torch.dtype, *parts: int) -> Tensor:
    if rows.dtype is not torch.uint8:
        return rows
    scales, *narrow, rest = rows.split([SCALE_BYTES, *parts, rows.shape[-1] - SCALE_BYTES - sum(parts)], -1)
    each_scale = scales.view(torch.float32).split(1, -1)
    wide = [dequantize(Quantized(part.view(FP8), scale, WHOLE_ROW), dtype) for part, scale in zip(narrow, each_scale)]
    return torch.cat([*wide, rest.view(dtype)], -1)
