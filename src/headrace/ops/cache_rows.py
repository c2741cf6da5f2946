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
    """The size of a row with FP8 parts of these widths, followed by `rest` values in `dtype`."""
    if sum(parts) % 4 or rest % 2:
        raise UserError(f"kv_cache_dtype=fp8 needs cached widths that are multiples of 4, not {sum(parts)}")
    return SCALE_BYTES + sum(parts) + rest * dtype.itemsize


def encode_rows(rows: Tensor, cache: Tensor, *parts: int) -> Tensor:
    """Rows as `cache` stores them. `parts` are the widths, from the first column on, that an FP8 cache rounds."""
    if cache.dtype is not torch.uint8:
        return rows
    *pieces, rest = rows.split([*parts, rows.shape[-1] - sum(parts)], dim=-1)
    quantized = [quantize.reference(piece, FP8, WHOLE_ROW) for piece in pieces]
    scales = torch.cat([piece.scales for piece in quantized], dim=-1)
    scales = F.pad(scales, (0, SCALE_BYTES // scales.itemsize - len(parts)))
    fields = [scales, *(piece.values for piece in quantized), rest]
    return torch.cat([field.view(torch.uint8) for field in fields], dim=-1)


def decode_rows(rows: Tensor, dtype: torch.dtype, *parts: int) -> Tensor:
    """The inverse of `encode_rows`, for rows read from a cache of either kind."""
    if rows.dtype is not torch.uint8:
        return rows
    rest_bytes = rows.shape[-1] - SCALE_BYTES - sum(parts)
    scales, *pieces, rest = rows.split([SCALE_BYTES, *parts, rest_bytes], dim=-1)
    fields = []
    for piece, scale in zip(pieces, scales.view(torch.float32).split(1, dim=-1)):
        fields.append(dequantize(Quantized(piece.view(FP8), scale, WHOLE_ROW), dtype))
    return torch.cat([*fields, rest.view(dtype)], dim=-1)
