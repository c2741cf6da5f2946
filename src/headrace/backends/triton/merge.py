"""Merges attention from several ranks by log-sum-exp."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns
from headrace.backends.triton.launch import launch, padded, wait_for_inputs


@triton.jit
def _merge_ranks(
    outs, lses, merged,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, PART_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program for each head of each token."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, PART_BLOCK)
    d = tl.arange(0, BLOCK)
    at = part.to(tl.int64) * tl.num_programs(0) + row
    lse = tl.load(lses + at, part < PARTS, other=-float("inf"))
    has_keys = lse != -float("inf")
    weights = tl.where(has_keys, tl.exp(lse - tl.max(lse)), 0.0)
    weighted = weights[:, None] * load_columns(outs + at * WIDTH, has_keys, WIDTH, BLOCK).to(tl.float32)
    total = tl.sum(weighted, 0)
    tl.store(merged + row * WIDTH + d, total / tl.maximum(tl.sum(weights), 1.0), d < WIDTH)


def merge_parts(outs: Tensor, lses: Tensor) -> Tensor:
    num_parts, *_, width = outs.shape
    merged = outs.new_empty(outs.shape[1:])
    launch(
        _merge_ranks,
        (lses[0].numel(),),
        outs=outs,
        lses=lses,
        merged=merged,
        PARTS=num_parts,
        WIDTH=width,
        PART_BLOCK=padded(num_parts, least=2),
        BLOCK=padded(width),
    )
    return merged
