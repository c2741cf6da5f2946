"""The gated delta rule, a chunk at a time, on tensor cores.

Within a chunk, let g be the running sum of the log decays, D[i, j] = exp(g[i] - g[j]) for j <= i, and S the matrix
before the chunk. What the tokens write, U, solves (I + A) U = beta (V - exp(g) K S), where A is the strictly lower part
of beta (K K' * D). The outputs are exp(g) Q S + (Q K' * D) U. `_solve_chunks` does all that does not depend on S, for
every chunk at once, and `_scan_chunks` then carries S through them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.delta_chunks import Chunks, read_chunk
from headrace.backends.triton.delta_parts import log_decay, next_save
from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.tiles.delta_net import DeltaTile
from headrace.ops.delta_net import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from headrace.ops.step import Step


@triton.jit
def _invert(lower, row, column, dtype: tl.constexpr, LEVELS: tl.constexpr):
    """The inverse of I + `lower`, from the inverses of ever larger blocks on its diagonal.

    No value on the way exceeds 1, whereas the powers in a series for the inverse grow vast when keys repeat.
    """
    apart = row ^ column  # Its highest bit is the level at which the two first share a block.
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0).to(dtype)
        blocks = inverse.to(dtype)
        half = tl.dot(blocks, corners, input_precision="ieee")
        inverse -= tl.dot(half.to(dtype), blocks, input_precision="ieee")
    return inverse


@triton.jit
def _solve_chunks(
    channels, b, a, decay_rates, dt_bias, items, betas, log_decays, scores, inverses,
    GATE_TOKEN_STRIDE: tl.constexpr, GATE_HEAD_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, KEY_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each value head of each chunk."""
    wait_for_inputs(PDL)
    _, start, end = read_chunk(items, tl.program_id(0))
    if start >= end:
        return
    head = tl.program_id(1)
    key_head = head // GROUP
    lane = tl.arange(0, CHUNK)
    live = start + lane < end
    token = (start + lane).to(tl.int64)

    gate = token * GATE_TOKEN_STRIDE + key_head * GATE_HEAD_STRIDE + head % GROUP
    beta = tl.sigmoid(tl.load(b + gate, live, other=0.0).to(tl.float32))
    steps = log_decay(tl.load(a + gate, live, other=0.0), tl.load(decay_rates + head), tl.load(dt_bias + head))
    g = tl.cumsum(steps, 0)
    entry = token * KEY_HEADS * GROUP + head
    tl.store(betas + entry, beta, live)
    tl.store(log_decays + entry, g, live)

    dim = tl.arange(0, KEY_BLOCK)[None, :]
    queries = channels + (token[:, None] * KEY_HEADS + key_head) * CHANNELS + dim
    q = tl.load(queries, live[:, None] & (dim < KEY_DIM), other=0.0)
    k = tl.load(queries + KEY_DIM, live[:, None] & (dim < KEY_DIM), other=0.0)
    row = lane[:, None]
    column = lane[None, :]
    decay = tl.where(row >= column, tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0)), 0.0)
    square = entry[:, None] * CHUNK + column
    tl.store(scores + square, tl.dot(q, tl.trans(k), input_precision="ieee") * decay, live[:, None])
    lower = tl.where(row > column, tl.dot(k, tl.trans(k), input_precision="ieee") * decay * beta[:, None], 0.0)
    tl.store(inverses + square, _invert(lower, row, column, inverses.dtype.element_ty, LEVELS), live[:, None])


@triton.jit
def _scan_chunks(
    channels, betas, log_decays, scores, inverses, state, out, query_starts, first_prefill, sources, saves,
    SLOT_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr, CHUNK: tl.constexpr, KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each few columns of each value head of each prefill.

    It runs from one token that saves to the next, so a chunk may be visited in parts. That needs no other inverse,
    since a block on the diagonal of a triangular matrix's inverse is the inverse of that block.
    """
    wait_for_inputs(PDL)
    head = tl.program_id(1)
    request = tl.load(first_prefill) + tl.program_id(2)
    first = tl.load(query_starts + request)
    end = tl.load(query_starts + request + 1)
    if first == end:
        return
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    dtype: tl.constexpr = channels.dtype.element_ty
    key_head = head // GROUP
    member = head % GROUP
    lane = tl.arange(0, CHUNK)
    dim = tl.arange(0, KEY_BLOCK)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    state += key_head * ROW_STRIDE
    cells = (member * KEY_DIM + dim[:, None]) * VALUE_DIM + column
    in_matrix = (dim[:, None] < KEY_DIM) & (column < VALUE_DIM)
    source = tl.load(sources + request)
    matrix = tl.load(state + source.to(tl.int64) * SLOT_STRIDE + cells, in_matrix & (source >= 0), other=0.0)
    tl.debug_barrier()  # A token may save in place.

    start = first
    while start < end:
        last = next_save(saves, start, end)
        for chunk_start in range(start - (start - first) % CHUNK, last + 1, CHUNK):
            live = (chunk_start + lane >= start) & (chunk_start + lane <= last)
            in_keys = live[:, None] & (dim[None, :] < KEY_DIM)
            in_values = live[:, None] & (column < VALUE_DIM)
            token = (chunk_start + lane).to(tl.int64)
            entry = token * HEADS + head
            own = channels + (token[:, None] * KEY_HEADS + key_head) * CHANNELS
            q = tl.load(own + dim[None, :], in_keys, other=0.0)
            k = tl.load(own + KEY_DIM + dim[None, :], in_keys, other=0.0)
            v = tl.load(own + 2 * KEY_DIM + member * VALUE_DIM + column, in_values, other=0.0)
            square = entry[:, None] * CHUNK + lane[None, :]
            inverse = tl.load(inverses + square, live[:, None], other=0.0)
            score = tl.load(scores + square, live[:, None], other=0.0)
            beta = tl.load(betas + entry, live, other=0.0)

            # The decays count from the token that `matrix` follows.
            g_before = tl.load(log_decays + (start - 1) * HEADS + head, start > chunk_start, other=0.0)
            g_last = tl.load(log_decays + tl.minimum(chunk_start + CHUNK - 1, last) * HEADS + head)
            g = tl.where(live, tl.load(log_decays + entry, live, other=0.0), g_last)
            since_start = tl.exp(g - g_before)[:, None]
            until_last = tl.exp(g_last - g)[:, None]

            rounded = matrix.to(dtype)
            error = beta[:, None] * (v.to(tl.float32) - since_start * tl.dot(k, rounded, input_precision="ieee"))
            written = tl.dot(inverse.to(tl.float32), error, input_precision=INVERSE_PRECISION)
            result = since_start * tl.dot(q, rounded, input_precision="ieee")
            result = tl.dot(score, written.to(dtype), result, input_precision="ieee")
            tl.store(out + entry[:, None] * VALUE_DIM + column, result, in_values)
            matrix *= tl.exp(g_last - g_before)
            matrix = tl.dot(tl.trans(k), (written * until_last).to(dtype), matrix, input_precision="ieee")
        slot = tl.load(saves + last)
        tl.store(state + slot.to(tl.int64) * SLOT_STRIDE + cells, matrix, in_matrix & (slot >= 0))
        start = last + 1


def chunked_delta_rule(
    channels: Tensor,
    inputs: DeltaNetInputs,
    state: Tensor,
    *,
    weights: DeltaNetWeights,
    step: Step,
    chunks: Chunks,
    tile: DeltaTile,
    out: Tensor,
) -> None:
    """Update the prefills' matrices, and fill their rows of `out`, which are yet to be normalized.

    `channels` is [tokens, key heads, channels], after the convolution and the L2 norms.
    """
    assert step.states is not None
    shape = DeltaNetShape.of(weights)
    tokens, key_heads, _ = channels.shape
    heads = key_heads * shape.group
    # Where keys repeat, an inverse's rounding adds up over the chunk. So it has fp16's bits, and is applied in TF32.
    is_fp32 = channels.dtype is torch.float32
    inverse_dtype = torch.float32 if is_fp32 else torch.float16
    shared = {
        "channels": channels,
        "betas": channels.new_empty(tokens, heads, dtype=torch.float32),
        "log_decays": channels.new_empty(tokens, heads, dtype=torch.float32),
        "scores": channels.new_empty(tokens, heads, chunks.size),
        "inverses": channels.new_empty(tokens, heads, chunks.size, dtype=inverse_dtype),
        "KEY_HEADS": key_heads,
        "GROUP": shape.group,
        "KEY_DIM": shape.key_dim,
        "CHANNELS": shape.channels,
        "CHUNK": chunks.size,
        "KEY_BLOCK": padded(shape.key_dim),
    }
    launch(
        _solve_chunks,
        (len(chunks.items), heads),
        **shared,
        b=inputs.b,
        a=inputs.a,
        decay_rates=weights.decay_rates,
        dt_bias=weights.dt_bias,
        items=chunks.items,
        GATE_TOKEN_STRIDE=inputs.b.stride(0),
        GATE_HEAD_STRIDE=inputs.b.stride(1),
        LEVELS=chunks.size.bit_length() - 1,
    )
    launch(
        _scan_chunks,
        (cdiv(shape.value_dim, tile.columns), heads, step.shape.prefills),
        **shared,
        state=state,
        out=out,
        query_starts=step.query_starts,
        first_prefill=chunks.first_prefill,
        sources=step.states.sources,
        saves=step.states.saves,
        SLOT_STRIDE=state.stride(0),
        ROW_STRIDE=state.stride(1),
        VALUE_DIM=shape.value_dim,
        COLUMNS=tile.columns,
        INVERSE_PRECISION="ieee" if is_fp32 else "tf32",
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
