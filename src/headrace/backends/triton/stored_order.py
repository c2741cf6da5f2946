"""Puts tokens' columns in the order in which a quantized weight stores its own."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.ops.quantized import Matrix, Quantized

_BLOCK = 1024


@triton.jit
def _reorder_columns(
    x, order, experts, out,
    K: tl.constexpr, STORED: tl.constexpr, X_STRIDE: tl.constexpr, ROUTES_PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program fills BLOCK of one row. Without an `order`, it only pads the row with zeros."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    stored = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = stored
    if order is not None:
        if experts is not None:  # A route to no expert is never multiplied, so any order will do.
            order += tl.maximum(tl.load(experts + row), 0) * STORED
        column = tl.load(order + stored, stored < STORED, other=K)
    values = tl.load(x + row // ROUTES_PER_ROW * X_STRIDE + column, column < K, other=0.0)
    tl.store(out + row * STORED + stored, values, stored < STORED)


def is_reordered(weight: Matrix) -> bool:
    """Whether its stored columns differ from its input's, in order or in number."""
    if not isinstance(weight, Quantized):
        return False
    return weight.order is not None or weight.stored_columns != weight.shape[-1]


def in_stored_order(x: Tensor, weight: Matrix, experts: Tensor | None = None) -> Tensor:
    """The input for a weight's stored columns.

    Each matrix of a stack has its own order. It then takes every route's expert, and gives a row for each route.
    """
    if not is_reordered(weight):
        return x
    assert isinstance(weight, Quantized)
    rows = len(x) if experts is None else experts.numel()
    stored = weight.stored_columns
    out = x.new_empty(rows, stored)
    block = min(padded(stored), _BLOCK)
    launch(
        _reorder_columns,
        (rows, cdiv(stored, block)),
        x=x,
        order=weight.order,
        experts=experts,
        out=out,
        K=x.shape[1],
        STORED=stored,
        X_STRIDE=x.stride(0),
        ROUTES_PER_ROW=rows // len(x),
        BLOCK=block,
    )
    return out
