"""Gated DeltaNet for decodes and runs of drafts, in one launch that reads each matrix once."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.delta_parts import (
    channel_arguments,
    gated_norm,
    history_blocks,
    l2_norm,
    load_inputs,
    log_decay,
    save_histories,
    silu,
)
from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.tiles.delta_net import DELTA_DECODE_WARPS
from headrace.ops.delta_net import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from headrace.ops.step import Step


@triton.jit
def _convolve_token(
    x, history, conv, index, tap, column, has_history,
    TOKEN_STRIDE: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The convolution and its SiLU, for one token.

    The taps are a tile's rows. Loads of single rows would be repeated by every thread that uses the result.
    """
    column = column[None, :]
    live = (tap < TAPS) & (column < WIDTH)
    earlier = index + tap - (TAPS - 1)
    inputs = load_inputs(x, history, earlier, column, live, has_history, TOKEN_STRIDE, CHANNELS, TAPS)
    return silu(tl.sum(inputs * tl.load(conv + tap * CHANNELS + column, live, other=0.0), 0))


@triton.jit
def _delta_decode(
    q, k, v, z, b, a, state, conv, decay_rates, dt_bias, norm_weight, eps,
    out, query_starts, sources, saves, arrivals,
    TOKEN_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    GATE_TOKEN_STRIDE: tl.constexpr, GATE_HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, HISTORY_START: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, QUERY_SCALE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, HISTORY_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each value head of each sequence, which holds that head's matrix through the RUN tokens."""
    wait_for_inputs(PDL)
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    key_head = head // GROUP
    member = head % GROUP
    request = sequence * RUN
    first = tl.load(query_starts + request)
    source = tl.load(sources + request)
    if tl.load(query_starts + request + 1) - first != 1:  # padding, or a prefill
        return

    row = tl.arange(0, KEY_BLOCK)
    column = tl.arange(0, VALUE_BLOCK)
    in_value = column < VALUE_DIM
    in_matrix = (row < KEY_DIM)[:, None] & in_value[None, :]
    state += key_head * ROW_STRIDE
    cells = (member * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    has_source = source >= 0
    source_row = state + source.to(tl.int64) * SLOT_STRIDE
    matrix = tl.load(source_row + cells, in_matrix & has_source, other=0.0)
    tl.debug_barrier()  # A token may save in place.

    first_row = first.to(tl.int64) * TOKEN_STRIDE
    q += first_row + key_head * KEY_HEAD_STRIDE
    k += first_row + key_head * KEY_HEAD_STRIDE
    v += first_row + key_head * VALUE_HEAD_STRIDE
    z += first_row + key_head * VALUE_HEAD_STRIDE + member * VALUE_DIM
    history = source_row + HISTORY_START
    conv += key_head * TAPS * CHANNELS
    own_values = member * VALUE_DIM
    own_channels = 2 * KEY_DIM + own_values
    tap = tl.arange(0, TAP_BLOCK)[:, None]
    for index in range(RUN):
        token = first + index
        query = _convolve_token(q, history, conv, index, tap, row, has_source, TOKEN_STRIDE, KEY_DIM, CHANNELS, TAPS)
        key = _convolve_token(
            k, history + KEY_DIM, conv + KEY_DIM, index, tap, row, has_source,
            TOKEN_STRIDE, KEY_DIM, CHANNELS, TAPS,
        )  # fmt: skip
        value = _convolve_token(
            v + own_values, history + own_channels, conv + own_channels, index, tap, column, has_source,
            TOKEN_STRIDE, VALUE_DIM, CHANNELS, TAPS,
        )  # fmt: skip
        query = l2_norm(query) * QUERY_SCALE
        key = l2_norm(key)
        gate = token * GATE_TOKEN_STRIDE + key_head * GATE_HEAD_STRIDE + member
        beta = tl.sigmoid(tl.load(b + gate).to(tl.float32))

        matrix *= tl.exp(log_decay(tl.load(a + gate), tl.load(decay_rates + head), tl.load(dt_bias + head)))
        delta = beta * (value - tl.sum(matrix * key[:, None], 0))
        matrix += key[:, None] * delta[None, :]
        slot = tl.load(saves + token)
        tl.store(state + slot.to(tl.int64) * SLOT_STRIDE + cells, matrix, in_matrix & (slot >= 0))

        result = gated_norm(
            tl.sum(matrix * query[:, None], 0),
            tl.load(z + index * TOKEN_STRIDE + column, in_value, other=0.0),
            tl.load(norm_weight + column, in_value, other=0.0),
            eps,
            VALUE_DIM,
        )
        tl.store(out + (token * KEY_HEADS * GROUP + head) * VALUE_DIM + column, result, in_value)

    # A group's programs all read their key head's history, so the last to finish writes it.
    tl.debug_barrier()
    if tl.atomic_add(arrivals + sequence * KEY_HEADS + key_head, 1, sem="acq_rel") % GROUP == GROUP - 1:
        save_histories(
            q, k, v, state + HISTORY_START, saves, source, first, first + RUN,
            TOKEN_STRIDE, SLOT_STRIDE, KEY_DIM, CHANNELS, TAPS, HISTORY_BLOCK, CHANNEL_BLOCK,
        )  # fmt: skip


def _arrivals(step: Step, sequences: int, key_heads: int) -> Tensor:
    """Counts of finished programs. Each layer adds a whole group's to each, so one clearing serves the step."""
    return step.query_starts.new_zeros(sequences, key_heads)


def decode(inputs: DeltaNetInputs, state: Tensor, weights: DeltaNetWeights, step: Step, *, out: Tensor) -> None:
    """Fill the rows of `out` that belong to requests of one token."""
    assert step.states is not None
    shape = DeltaNetShape.of(weights)
    key_heads = len(weights.conv)
    sequences = cdiv(step.shape.decodes, step.states.run)
    launch(
        _delta_decode,
        (key_heads * shape.group, sequences),
        **channel_arguments(inputs, state, shape),
        z=inputs.z,
        b=inputs.b,
        a=inputs.a,
        conv=weights.conv,
        decay_rates=weights.decay_rates,
        dt_bias=weights.dt_bias,
        norm_weight=weights.norm.weight,
        eps=weights.norm.eps,
        out=out,
        query_starts=step.query_starts,
        sources=step.states.sources,
        saves=step.states.saves,
        arrivals=step.shared(_arrivals, sequences, key_heads),
        GATE_TOKEN_STRIDE=inputs.b.stride(0),
        GATE_HEAD_STRIDE=inputs.b.stride(1),
        KEY_HEADS=key_heads,
        GROUP=shape.group,
        VALUE_DIM=shape.value_dim,
        QUERY_SCALE=shape.key_dim**-0.5,
        KEY_BLOCK=padded(shape.key_dim),
        VALUE_BLOCK=padded(shape.value_dim),
        **history_blocks(shape),
        # With a row for each warp, the taps are laid out like the matrix, which then stays where it is.
        TAP_BLOCK=padded(shape.taps, least=DELTA_DECODE_WARPS),
        RUN=step.states.run,
        num_warps=DELTA_DECODE_WARPS,
        num_stages=1,
    )
