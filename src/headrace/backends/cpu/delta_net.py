"""Launches Gated DeltaNet.

Prefill and decode take the same recurrence, one token after another, so no result depends on where a step ends.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.library import DELTA_NET_UNITS
from headrace.backends.cpu.target import LANES
from headrace.backends.cpu.views import Heads

BLOCK_TOKENS = 32  # that one strip of a matrix takes while it is in the nearest cache


class Inputs(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    z: Heads
    b: Heads
    a: Heads


class Weights(NamedTuple):
    conv: Floats
    decay_rates: Floats
    dt_bias: Floats
    norm: Floats
    eps: float


class Sizes(NamedTuple):
    """Those of one key head, as in `DeltaNetShape`."""

    group: int
    key_dim: int
    value_dim: int
    taps: int
    channels: int
    history_start: int
    history: int  # the floats in it


class States(NamedTuple):
    rows: Floats
    slot_stride: int
    head_stride: int
    sources: Ints
    saves: Ints


class Sequences(NamedTuple):
    """Each run of decodes is a sequence, and so is each later request."""

    query_starts: Ints
    requests: int
    decodes: int
    run: int
    runs: int
    tokens: int  # with the padding


class Scratch(NamedTuple):
    inputs: Floats  # [threads, taps - 1 + block, channels]: the convolution's history, and then the block's own
    tokens: Floats  # [threads, block, token width]: the convolved channels, a vector of decays and one of betas
    token_width: int
    matrices: Floats  # [threads, group, strips, key dim, 16]


class RunDeltaNet(NamedTuple):
    """An item is one key head of one sequence. The last item writes zeros for the padding tokens."""

    inputs: Inputs
    weights: Weights
    sizes: Sizes
    states: States
    sequences: Sequences
    scratch: Scratch
    out: Heads
    padding_item: int


def gated_delta_net(
    launcher: Launcher, inputs: ops.DeltaNetInputs, state: Tensor, weights: ops.DeltaNetWeights, step: ops.Step
) -> Tensor:
    shape = ops.DeltaNetShape.of(weights)
    if not _has_kernel(launcher, inputs, shape):
        return launcher.fall_back(ops.gated_delta_net, inputs, state, weights, step)
    assert step.states is not None
    launcher.require(DELTA_NET_UNITS)
    tokens, heads, _ = inputs.z.shape
    requests = len(step.states.sources)
    decodes = step.shape.decodes
    runs = -(-decodes // step.states.run)
    padding_item = (runs + requests - decodes) * heads
    out = launcher.empty(*inputs.z.shape)
    arguments = RunDeltaNet(
        inputs=Inputs(*map(Heads.of, inputs)),
        weights=Weights(
            conv=weights.conv,
            decay_rates=weights.decay_rates,
            dt_bias=weights.dt_bias,
            norm=weights.norm.weight,
            eps=weights.norm.eps,
        ),
        sizes=Sizes(
            *shape,
            channels=shape.channels,
            history_start=shape.history_start,
            history=shape.row_width - shape.history_start,
        ),
        states=States(
            rows=state,
            slot_stride=state.stride(0),
            head_stride=state.stride(1),
            sources=step.states.sources,
            saves=step.states.saves,
        ),
        sequences=Sequences(
            query_starts=step.query_starts,
            requests=requests,
            decodes=decodes,
            run=step.states.run,
            runs=runs,
            tokens=tokens,
        ),
        scratch=_scratch(launcher, shape),
        out=Heads.of(out),
        padding_item=padding_item,
    )
    launcher.launch(arguments, padding_item + 1)
    return out.flatten(1)


def _has_kernel(launcher: Launcher, inputs: ops.DeltaNetInputs, shape: ops.DeltaNetShape) -> bool:
    fills_vectors = shape.key_dim % LANES == 0 and shape.value_dim % LANES == 0
    return fills_vectors and shape.group <= LANES and inputs.z.dtype is launcher.target.dtype


def _scratch(launcher: Launcher, shape: ops.DeltaNetShape) -> Scratch:
    floats = partial(launcher.empty, launcher.threads, dtype=torch.float32)
    token_width = shape.channels + 2 * LANES
    return Scratch(
        inputs=floats(shape.taps - 1 + BLOCK_TOKENS, shape.channels),
        tokens=floats(BLOCK_TOKENS, token_width),
        token_width=token_width,
        matrices=floats(shape.history_start),
    )
