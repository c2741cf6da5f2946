"""What precedes grouped-query attention: QK-norm, RoPE and the cache write. A decode's attention fuses these parts.

A token's row of `qkv` has QKV_WIDTH columns. Its queries are QUERY_STRIDE apart, and its keys and values follow them.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns, slot_offset
from headrace.backends.triton.cache_rows import cache_constants, store_part
from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.ops.attention import GqaHeads, GqaSpec
from headrace.ops.step import Step

HEADS_AT_ONCE = 8  # in the kernels that take a token at a time


@triton.jit
def load_heads(starts, live, norm_weight, angles, WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr):
    """All that `norm_and_rotate` needs for the heads at the pointers `starts`.

    RoPE mixes each of the first ROTARY values with a partner, and turns the others by an angle of 0.
    Nothing here waits for a load, so a caller can have several of these in flight together.
    """
    HALF: tl.constexpr = ROTARY // 2
    # Every tensor has the heads' shape, so that none has to change its layout through shared memory.
    d = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (starts.shape[0], BLOCK))
    partner = (d + HALF) % ROTARY
    mask = live[:, None] & (d < WIDTH)
    turns = live[:, None] & (d < ROTARY)
    x = tl.load(starts[:, None] + d, mask, other=0.0)
    y = tl.load(starts[:, None] + partner, turns, other=0.0)
    cos = tl.load(angles + d % HALF, turns, other=1.0)
    sin = tl.load(angles + HALF + d % HALF, turns, other=0.0)
    x_weight = 1.0
    y_weight = 1.0
    if norm_weight is not None:
        x_weight = tl.load(norm_weight + d, mask, other=0.0)
        y_weight = tl.load(norm_weight + partner, turns, other=0.0)
    return x, y, cos, sin, x_weight, y_weight


@triton.jit
def norm_and_rotate(heads, norm_weight, eps, WIDTH: tl.constexpr, ROTARY: tl.constexpr):
    """RMSNorm if it has a weight, and then RoPE, on what `load_heads` returned."""
    x, y, cos, sin, x_weight, y_weight = heads
    x = x.to(tl.float32)
    y = y.to(tl.float32)
    d = tl.arange(0, x.shape[1])[None, :]
    rotated = x * x_weight * cos + y * y_weight * tl.where(d < ROTARY // 2, -sin, sin)
    if norm_weight is not None:
        rotated *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    return rotated


@triton.jit
def load_token(
    token_keys, kv_head, k_norm_weight, angles,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One token's keys, as `load_heads` gives them, and its values, for a vector of heads."""
    live = kv_head < KV_HEADS
    key_rows = token_keys + kv_head * WIDTH
    keys = load_heads(key_rows, live, k_norm_weight, angles, WIDTH, ROTARY, BLOCK)
    return keys, load_columns(key_rows + KV_HEADS * WIDTH, live, WIDTH, BLOCK)


@triton.jit
def cache_token(destination, live, keys, values, k_norm_weight, eps, WIDTH: tl.constexpr, ROTARY: tl.constexpr):
    """Write what `load_token` returned to the pointers `destination`."""
    store_part(destination, live, norm_and_rotate(keys, k_norm_weight, eps, WIDTH, ROTARY), 0, WIDTH)
    store_part(destination, live, values.to(tl.float32), 1, WIDTH)


@triton.jit
def _rotate_and_cache(
    qkv, queries, cache, rope, q_norm_weight, k_norm_weight, eps, positions, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, QUERY_STRIDE: tl.constexpr, QKV_WIDTH: tl.constexpr,
    ROW: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Cache a token's keys and values, and rotate its queries if they are wanted, ROWS heads at a time."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + token)
    angles = rope + tl.load(positions + token) * ROTARY
    token_qkv = qkv + token * QKV_WIDTH
    token_keys = token_qkv + HEADS * QUERY_STRIDE
    if slot >= 0:
        if queries is not None:
            for first in tl.static_range(0, HEADS, ROWS):
                head = first + tl.arange(0, ROWS)
                starts = token_qkv + head * QUERY_STRIDE
                heads = load_heads(starts, head < HEADS, q_norm_weight, angles, WIDTH, ROTARY, BLOCK)
                q = norm_and_rotate(heads, q_norm_weight, eps, WIDTH, ROTARY)
                pointers = queries + (token * HEADS + head[:, None]) * WIDTH + d
                tl.store(pointers, q, (head < HEADS)[:, None] & (d < WIDTH))
        for first in tl.static_range(0, KV_HEADS, ROWS):
            head = first + tl.arange(0, ROWS)
            destination = cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW) + head.to(tl.int64) * HEAD_STRIDE
            keys, values = load_token(token_keys, head, k_norm_weight, angles, KV_HEADS, WIDTH, ROTARY, BLOCK)
            cache_token(destination, head < KV_HEADS, keys, values, k_norm_weight, eps, WIDTH, ROTARY)


def gqa_write(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step, queries: Tensor | None = None) -> None:
    launch(
        _rotate_and_cache,
        (len(qkv),),
        qkv=qkv,
        queries=queries,
        positions=step.positions,
        slots=step.slots,
        **layer_arguments(spec.split(qkv, cache), cache, spec),
        ROWS=HEADS_AT_ONCE,
    )


def layer_arguments(heads: GqaHeads, cache: Tensor, spec: GqaSpec) -> dict[str, Any]:
    """What both kernels need to know about a layer."""
    query_stride = 2 * heads.width if spec.output_gate else heads.width
    arguments: dict[str, Any] = {
        "cache": cache,
        "rope": spec.rope,
        "q_norm_weight": None,
        "k_norm_weight": None,
        "eps": 0.0,
        "HEADS": spec.heads,
        "KV_HEADS": cache.shape[1],
        "WIDTH": heads.width,
        "BLOCK": padded(heads.width),
        "ROTARY": spec.rope.shape[1],
        "QUERY_STRIDE": query_stride,
        "QKV_WIDTH": spec.heads * query_stride + 2 * cache.shape[1] * heads.width,
        "HEAD_STRIDE": cache.stride(1),
        **cache_constants(cache),
    }
    if spec.q_norm and spec.k_norm:
        arguments.update(q_norm_weight=spec.q_norm.weight, k_norm_weight=spec.k_norm.weight, eps=spec.q_norm.eps)
    return arguments
