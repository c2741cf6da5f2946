import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns
from headrace.backends.triton.launch import launch, padded, wait_for_inputs


@triton.jit
def _merge_ranks(
    outs, lses, merged,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    row, part, d = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, BLOCK)
    at = part.to(tl.int64) * tl.num_programs(0) + row
    lse = tl.load(lses + at, part < PARTS, other=-float("inf"))
    has_keys = lse != -float("inf")
    shares = tl.where(has_keys, tl.exp(lse - tl.max(lse)), 0.0)
    total = tl.sum(shares[:, None] * load_columns(outs + at * WIDTH, has_keys, WIDTH, BLOCK).to(tl.float32), 0)
    tl.store(merged + row * WIDTH + d, total / tl.maximum(tl.sum(shares), 1.0), d < WIDTH)


def merge_parts(outs: Tensor, lses: Tensor) -> Tensor:
    parts, width, merged = len(outs), outs.shape[-1], outs.new_empty(outs.shape[1:])
    launch(
        _merge_ranks,
        (lses[0].numel(),),
        outs,
        lses,
        merged,
        PARTS=parts,
        WIDTH=width,
        LANES=padded(parts, 2),
        BLOCK=padded(width),
    )
    return merged
