"""Gated DeltaNet for prefills: the convolution before the chunked delta rule, and the gated norm after it."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.delta_chunks import Chunks, plan_chunks, read_chunk
from headrace.backends.triton.delta_parts import (
    channel_arguments,
    gated_norm,
    history_blocks,
    l2_norm,
    load_inputs,
    save_histories,
    silu,
)
from headrace.backends.triton.delta_rule import chunked_delta_rule
from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.backends.triton.tiles.delta_net import DELTA_ROWS, delta_prefill_tile
from headrace.ops.delta_net import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from headrace.ops.step import Step


@triton.jit
def _convolve_rows(
    x, history, conv, index, column, live, has_history,
    TOKEN_STRIDE: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The convolution and its SiLU, for a tile of tokens."""
    live = live & (column < WIDTH)
    total = 0.0
    for tap in tl.static_range(TAPS):
        earlier = index + tap - (TAPS - 1)
        inputs = load_inputs(x, history, earlier, column, live, has_history, TOKEN_STRIDE, CHANNELS, TAPS)
        total += inputs * tl.load(conv + tap * CHANNELS + column, column < WIDTH, other=0.0)
    return silu(total)


@triton.jit
def _convolve_chunks(
    q, k, v, state, conv, channels, items, query_starts, sources,
    TOKEN_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, HISTORY_START: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    QUERY_SCALE: tl.constexpr, ROWS: tl.constexpr, KEY_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each key head of each few tokens of a chunk."""
    wait_for_inputs(PDL)
    request, start, end = read_chunk(items, tl.program_id(0))
    start += tl.program_id(2) * ROWS
    if start >= end:
        return
    key_head = tl.program_id(1)
    first = tl.load(query_starts + request)
    source = tl.load(sources + request)
    has_source = source >= 0
    token = start + tl.arange(0, ROWS)[:, None]
    index = token - first
    live = token < end
    column = tl.arange(0, KEY_BLOCK)[None, :]

    first_row = first.to(tl.int64) * TOKEN_STRIDE
    q += first_row + key_head * KEY_HEAD_STRIDE
    k += first_row + key_head * KEY_HEAD_STRIDE
    v += first_row + key_head * VALUE_HEAD_STRIDE
    history = state + source.to(tl.int64) * SLOT_STRIDE + key_head * ROW_STRIDE + HISTORY_START
    conv += key_head * TAPS * CHANNELS
    channels += (token.to(tl.int64) * KEY_HEADS + key_head) * CHANNELS

    query = _convolve_rows(q, history, conv, index, column, live, has_source, TOKEN_STRIDE, KEY_DIM, CHANNELS, TAPS)
    tl.store(channels + column, l2_norm(query) * QUERY_SCALE, live & (column < KEY_DIM))
    key = _convolve_rows(
        k, history + KEY_DIM, conv + KEY_DIM, index, column, live, has_source,
        TOKEN_STRIDE, KEY_DIM, CHANNELS, TAPS,
    )  # fmt: skip
    tl.store(channels + KEY_DIM + column, l2_norm(key), live & (column < KEY_DIM))
    VALUES: tl.constexpr = CHANNELS - 2 * KEY_DIM
    for offset in range(0, VALUES, KEY_BLOCK):
        at = offset + column
        value = _convolve_rows(
            v, history + 2 * KEY_DIM, conv + 2 * KEY_DIM, index, at, live, has_source,
            TOKEN_STRIDE, VALUES, CHANNELS, TAPS,
        )  # fmt: skip
        tl.store(channels + 2 * KEY_DIM + at, value, live & (at < VALUES))


@triton.jit
def _save_prefill_histories(
    q, k, v, state, query_starts, first_prefill, sources, saves,
    TOKEN_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, HISTORY_START: tl.constexpr,
    KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    HISTORY_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each key head of each prefill."""
    wait_for_inputs(PDL)
    key_head = tl.program_id(0)
    request = tl.load(first_prefill) + tl.program_id(1)
    first = tl.load(query_starts + request)
    end = tl.load(query_starts + request + 1)
    if first == end:
        return
    first_row = first.to(tl.int64) * TOKEN_STRIDE
    save_histories(
        q + first_row + key_head * KEY_HEAD_STRIDE,
        k + first_row + key_head * KEY_HEAD_STRIDE,
        v + first_row + key_head * VALUE_HEAD_STRIDE,
        state + key_head * ROW_STRIDE + HISTORY_START,
        saves, tl.load(sources + request), first, end,
        TOKEN_STRIDE, SLOT_STRIDE, KEY_DIM, CHANNELS, TAPS, HISTORY_BLOCK, CHANNEL_BLOCK,
    )  # fmt: skip


@triton.jit
def _gated_norm_chunks(
    out, z, norm_weight, eps, items,
    TOKEN_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, VALUE_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each value head of each few tokens of a chunk. It works in place."""
    wait_for_inputs(PDL)
    _, start, end = read_chunk(items, tl.program_id(0))
    head = tl.program_id(1)
    token = (start + tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    live = (token < end) & (column < VALUE_DIM)
    out += (token * HEADS + head) * VALUE_DIM
    z += token * TOKEN_STRIDE + head // GROUP * VALUE_HEAD_STRIDE + head % GROUP * VALUE_DIM
    result = gated_norm(
        tl.load(out + column, live, other=0.0).to(tl.float32),
        tl.load(z + column, live, other=0.0),
        tl.load(norm_weight + column, column < VALUE_DIM, other=0.0),
        eps,
        VALUE_DIM,
    )
    tl.debug_barrier()
    tl.store(out + column, result, live)


def prefill(inputs: DeltaNetInputs, state: Tensor, weights: DeltaNetWeights, step: Step, *, out: Tensor) -> None:
    """Fill the rows of `out` that belong to requests of several tokens."""
    tile = delta_prefill_tile(out.dtype)
    chunks = step.shared(plan_chunks, tile.chunk)
    channels = _convolve(inputs, state, weights, step=step, chunks=chunks)
    chunked_delta_rule(channels, inputs, state, weights=weights, step=step, chunks=chunks, tile=tile, out=out)
    _normalize(out, inputs.z, weights, chunks=chunks)


def _convolve(inputs: DeltaNetInputs, state: Tensor, weights: DeltaNetWeights, *, step: Step, chunks: Chunks) -> Tensor:
    """[tokens, key heads, channels], with the L2 norms applied. A second launch then saves the histories."""
    assert step.states is not None
    shape = DeltaNetShape.of(weights)
    tokens, key_heads, _ = inputs.q.shape
    channels = inputs.q.new_empty(tokens, key_heads, shape.channels)
    shared = channel_arguments(inputs, state, shape)
    shared |= {"query_starts": step.query_starts, "sources": step.states.sources}
    launch(
        _convolve_chunks,
        (len(chunks.items), key_heads, chunks.size // DELTA_ROWS),
        **shared,
        conv=weights.conv,
        channels=channels,
        items=chunks.items,
        KEY_HEADS=key_heads,
        QUERY_SCALE=shape.key_dim**-0.5,
        ROWS=DELTA_ROWS,
        KEY_BLOCK=padded(shape.key_dim),
    )
    launch(
        _save_prefill_histories,
        (key_heads, step.shape.prefills),
        **shared,
        first_prefill=chunks.first_prefill,
        saves=step.states.saves,
        **history_blocks(shape),
        num_warps=8,
    )
    return channels


def _normalize(out: Tensor, z: Tensor, weights: DeltaNetWeights, *, chunks: Chunks) -> None:
    shape = DeltaNetShape.of(weights)
    heads = weights.dt_bias.numel()
    launch(
        _gated_norm_chunks,
        (len(chunks.items), heads, chunks.size // DELTA_ROWS),
        out=out,
        z=z,
        norm_weight=weights.norm.weight,
        eps=weights.norm.eps,
        items=chunks.items,
        TOKEN_STRIDE=z.stride(0),
        VALUE_HEAD_STRIDE=z.stride(1),
        HEADS=heads,
        GROUP=shape.group,
        VALUE_DIM=shape.value_dim,
        ROWS=DELTA_ROWS,
        VALUE_BLOCK=padded(shape.value_dim),
    )
