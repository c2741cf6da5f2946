"""What surrounds MLA: absorption, RoPE and the cache write in one launch, and a matrix for each head."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns, rotate_into, slot_offset
from headrace.backends.triton.cache_rows import cache_constants, rest_of, store_part
from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.matmul_parts import tile_product
from headrace.backends.triton.tiles import matmul as tiles
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights, project_down_and_up
from headrace.ops.norm import Norm
from headrace.ops.step import Step

_CACHED_AT_ONCE = tl.constexpr(4)  # tokens


@triton.jit
def _head_tile(
    x, weight, out, first_token, num_tokens, head, tile,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """TOKENS tokens of one head, times ROWS rows of that head's matrix."""
    token = first_token + tl.arange(0, TOKENS).to(tl.int64)
    column = tile * ROWS + tl.arange(0, ROWS)
    x_rows = x + tl.minimum(token, num_tokens - 1) * TOKEN_STRIDE + head * HEAD_STRIDE
    weight_rows = weight + (head * N + tl.minimum(column, N - 1)) * K
    y = tile_product(x_rows, weight_rows, K, BLOCK_K)
    live = (token < num_tokens)[:, None] & (column < N)[None, :]
    tl.store(out + (token[:, None] * HEADS + head) * N + column[None, :], y, live)


@triton.jit(do_not_specialize=["num_tokens"])
def _head_linear(
    x, weight, out, num_tokens,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    first_token = tl.program_id(1) * TOKENS
    head = tl.program_id(2)
    tile = tl.program_id(0)
    _head_tile(
        x, weight, out, first_token, num_tokens, head, tile,
        HEADS, N, K, TOKEN_STRIDE, HEAD_STRIDE, TOKENS, ROWS, BLOCK_K,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens", "num_absorbed"])
def _absorb_rotate_and_cache(
    q, kv, key_up, kv_norm_weight, rope, positions, slots,
    q_latent, q_rope, cache, eps, num_tokens, num_absorbed,
    KV_STRIDE: tl.constexpr, ROPE: tl.constexpr, LATENT_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Three independent jobs in one launch. N is the latent's width, and K that of a query's nope part."""
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    first_token = tl.program_id(1) * TOKENS
    head = tl.program_id(2)
    if head < HEADS:
        if tile == 0:  # Rotate this head's queries.
            token = first_token + tl.arange(0, TOKENS).to(tl.int64)
            live = token < num_tokens
            angles = rope + tl.load(positions + token, live, other=0) * ROPE
            source = q + token * TOKEN_STRIDE + head * HEAD_STRIDE + K
            rotate_into(q_rope + (token * HEADS + head) * ROPE, source, angles, live, ROPE, HALF_BLOCK)
        if first_token < num_absorbed:  # Absorb them.
            _head_tile(
                q, key_up, q_latent, first_token, num_absorbed, head, tile,
                HEADS, N, K, TOKEN_STRIDE, HEAD_STRIDE, TOKENS, ROWS, BLOCK_K,
            )  # fmt: skip
    else:  # The programs of one extra head share out the cache write.
        d = tl.arange(0, LATENT_BLOCK)[None, :]
        for offset in range(tile * _CACHED_AT_ONCE, TOKENS, tl.num_programs(0) * _CACHED_AT_ONCE):
            kv_token = first_token + offset + tl.arange(0, _CACHED_AT_ONCE).to(tl.int64)
            slot = tl.load(slots + kv_token, kv_token < num_tokens, other=-1)
            rows = kv + kv_token * KV_STRIDE
            destination = cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW)
            has_slot = slot >= 0

            latent = load_columns(rows, has_slot, N, LATENT_BLOCK).to(tl.float32)
            inverse_rms = tl.rsqrt(tl.sum(latent * latent, 1) / N + eps)[:, None]
            latent *= inverse_rms * tl.load(kv_norm_weight + d, d < N).to(tl.float32)
            store_part(destination, has_slot, latent, 0, N)

            key_angles = rope + tl.load(positions + kv_token, has_slot, other=0) * ROPE
            key_destination = rest_of(destination, kv.dtype.element_ty, N)
            rotate_into(key_destination, rows + N, key_angles, has_slot, ROPE, HALF_BLOCK)


def _head_tiling(x: Tensor, weight: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The first two sides of the grid, and the constants of `_head_tile`."""
    heads, n, k = weight.shape
    tile = tiles.head_linear_tile(tokens=len(x), rows=n, k=k, itemsize=x.itemsize)
    grid = (cdiv(n, tile.rows), cdiv(len(x), tile.tokens))
    constants = {
        "HEADS": heads,
        "N": n,
        "K": k,
        "TOKEN_STRIDE": x.stride(0),
        "HEAD_STRIDE": x.stride(1),
        "TOKENS": tile.tokens,
        "ROWS": tile.rows,
        "BLOCK_K": tile.block_k,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
    }
    return grid, constants


def head_linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    grid, constants = _head_tiling(x, weight)
    launch(_head_linear, (*grid, len(weight)), x=x, weight=weight, out=out, num_tokens=len(x), **constants)


def mla_preprocess(
    h: Tensor, norm: Norm | None, weights: MlaWeights, cache: Tensor, step: Step, absorbed: int
) -> MlaQueries:
    assert isinstance(weights.key_up, Tensor)  # Only a CPU packs it.
    heads, latent, nope = weights.key_up.shape
    rope = weights.rope.shape[1]
    projected = project_down_and_up(h, norm, weights)
    q_latent = h.new_empty(max(absorbed, 1), heads, latent)
    q_rope = h.new_empty(len(h), heads, rope)
    grid, constants = _head_tiling(projected.q, weights.key_up)
    launch(
        _absorb_rotate_and_cache,
        (*grid, heads + 1),
        q=projected.q,
        kv=projected.kv,
        key_up=weights.key_up,
        kv_norm_weight=weights.kv_norm.weight,
        rope=weights.rope,
        positions=step.positions,
        slots=step.slots,
        q_latent=q_latent,
        q_rope=q_rope,
        cache=cache,
        eps=weights.kv_norm.eps,
        num_tokens=len(h),
        num_absorbed=absorbed,
        KV_STRIDE=projected.kv.stride(0),
        ROPE=rope,
        LATENT_BLOCK=padded(latent),
        HALF_BLOCK=padded(rope // 2, least=1),
        **cache_constants(cache),
        **constants,
    )
    return MlaQueries(
        absorbed=q_latent[:absorbed],
        nope=projected.q[..., :nope],
        rope=q_rope,
        index_queries=projected.index_queries,
        index_inputs=projected.index_inputs,
    )
