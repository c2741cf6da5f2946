"""What Gated DeltaNet's decode and prefill kernels share: the gates, the norms and the history.

A history is the part of a state's row that holds the convolution's last inputs.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import padded
from headrace.ops import delta_net
from headrace.ops.delta_net import DeltaNetInputs, DeltaNetShape

L2_NORM_EPS = tl.constexpr(delta_net.L2_NORM_EPS)
# A state is as good as gone at this decay. The floor keeps a chunk's running sum, and so its differences, precise.
LEAST_LOG_DECAY = tl.constexpr(-20.0)
SAVES_AT_ONCE = tl.constexpr(256)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def load_inputs(
    x, history, index, column, live, has_history,
    TOKEN_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The convolution's inputs, `index` tokens after the one that `x` points at. Those before that are in `history`."""
    new = tl.load(x + index.to(tl.int64) * TOKEN_STRIDE + column, live & (index >= 0), other=0.0)
    old = tl.load(history + (index + TAPS - 1) * CHANNELS + column, live & has_history & (index < 0), other=0.0)
    return new.to(tl.float32) + old


@triton.jit
def l2_norm(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + L2_NORM_EPS)


@triton.jit
def log_decay(a, decay_rate, dt_bias):
    x = a.to(tl.float32) + dt_bias
    softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return tl.maximum(-decay_rate * softplus, LEAST_LOG_DECAY)


@triton.jit
def gated_norm(x, z, norm_weight, eps, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps) * norm_weight * silu(z.to(tl.float32))


@triton.jit
def next_save(saves, start, end):
    """The first token from `start` on that saves its state, or else the last before `end`."""
    found = end - 1
    while start < found:
        token = start + tl.arange(0, SAVES_AT_ONCE)
        slots = tl.load(saves + token, token < end, other=-1)
        found = tl.min(tl.where(slots >= 0, token, found))
        start += SAVES_AT_ONCE
    return found


@triton.jit
def save_histories(
    q, k, v, histories, saves, source, first, end,
    TOKEN_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, HISTORY_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
):  # fmt: skip
    """Write one key head's history for each token of a sequence that saves. Nothing else may still read the source's.

    `q`, `k` and `v` point at the sequence's first token, and `histories` into slot 0.
    """
    row = tl.arange(0, HISTORY_BLOCK)[:, None]
    channel = tl.arange(0, CHANNEL_BLOCK)[None, :]
    live = (row < TAPS - 1) & (channel < CHANNELS)
    cells = histories + row * CHANNELS + channel
    old = tl.load(cells + source.to(tl.int64) * SLOT_STRIDE, live & (source >= 0), other=0.0)
    tl.debug_barrier()  # A token may save in place.
    start = first
    while start < end:
        token = next_save(saves, start, end)
        slot = tl.load(saves + token)
        passed = token + 1 - first
        index = passed + row - (TAPS - 1)
        is_new = live & (index >= 0)
        at = index.to(tl.int64) * TOKEN_STRIDE + channel
        new = tl.load(q + at, is_new & (channel < KEY_DIM), other=0.0)
        new += tl.load(k + at - KEY_DIM, is_new & (channel >= KEY_DIM) & (channel < 2 * KEY_DIM), other=0.0)
        new += tl.load(v + at - 2 * KEY_DIM, is_new & (channel >= 2 * KEY_DIM), other=0.0)
        target = cells + slot.to(tl.int64) * SLOT_STRIDE
        tl.store(target, new.to(tl.float32), is_new & (slot >= 0))
        # The source's inputs that are still in reach move up.
        tl.store(target - passed * CHANNELS, old, live & (row >= passed) & (slot >= 0))
        start = token + 1


def channel_arguments(inputs: DeltaNetInputs, state: Tensor, shape: DeltaNetShape) -> dict[str, Any]:
    """The arguments of a kernel that reads the convolution's inputs, of this step and of earlier ones."""
    return {
        "q": inputs.q,
        "k": inputs.k,
        "v": inputs.v,
        "state": state,
        "TOKEN_STRIDE": inputs.q.stride(0),
        "KEY_HEAD_STRIDE": inputs.q.stride(1),
        "VALUE_HEAD_STRIDE": inputs.v.stride(1),
        "SLOT_STRIDE": state.stride(0),
        "ROW_STRIDE": state.stride(1),
        "HISTORY_START": shape.history_start,
        "KEY_DIM": shape.key_dim,
        "CHANNELS": shape.channels,
        "TAPS": shape.taps,
    }


def history_blocks(shape: DeltaNetShape) -> dict[str, int]:
    return {"HISTORY_BLOCK": padded(shape.taps - 1, least=1), "CHANNEL_BLOCK": padded(shape.channels)}
