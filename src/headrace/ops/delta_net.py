"""Gated DeltaNet: linear attention, whose past is one matrix for each value head instead of keys and values.

Each key head serves a group of value heads. Its channels are its query, its key and its group's values, in that order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.step import Step

L2_NORM_EPS = 1e-6


class DeltaNetInputs(NamedTuple):
    """Views of two projections' outputs: one holds q, k, v and z, and the other b and a.

    Only the last dimension is contiguous. q has the strides of k, v those of z, and b those of a.
    """

    q: Tensor  # [tokens, key heads, key dim]
    k: Tensor  # [tokens, key heads, key dim]
    v: Tensor  # [tokens, key heads, group * value dim]
    z: Tensor  # [tokens, key heads, group * value dim]: the output's gate
    b: Tensor  # [tokens, key heads, group]: how strongly a token writes, before the sigmoid
    a: Tensor  # [tokens, key heads, group]: how much the state decays, before the softplus

    @classmethod
    def split(cls, qkvz: Tensor, ba: Tensor, shape: "DeltaNetShape", *, interleaved: bool) -> "DeltaNetInputs":
        """The outputs lie key head by key head if they are `interleaved`, and otherwise part by part."""
        widths = [*shape.channel_widths, shape.group * shape.value_dim]
        return cls(*_by_head(qkvz, widths, interleaved), *_by_head(ba, [shape.group] * 2, interleaved))


class DeltaNetWeights(NamedTuple):
    """All are contiguous fp32, the norm's weight too."""

    conv: Tensor  # [key heads, taps, channels]; the last tap multiplies the token itself
    decay_rates: Tensor  # [key heads, group]: exp(A_log)
    dt_bias: Tensor  # [key heads, group]
    norm: Norm  # [value dim]


class DeltaNetShape(NamedTuple):
    """The sizes of one key head, and so the layout of its row of state.

    A row is fp32. It holds the matrices as [group, key dim, value dim], and then the convolution's last inputs as
    [taps - 1, channels], oldest first.
    """

    group: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def of(cls, weights: DeltaNetWeights) -> "DeltaNetShape":
        _, taps, channels = weights.conv.shape
        group = weights.dt_bias.shape[1]
        value_dim = len(weights.norm.weight)
        return cls(group=group, key_dim=(channels - group * value_dim) // 2, value_dim=value_dim, taps=taps)

    @property
    def channel_widths(self) -> list[int]:
        """The widths of q, k and v."""
        return [self.key_dim, self.key_dim, self.group * self.value_dim]

    @property
    def channels(self) -> int:
        return sum(self.channel_widths)

    @property
    def history_start(self) -> int:
        """Where in a row the matrices end, and the convolution's inputs begin."""
        return self.group * self.key_dim * self.value_dim

    @property
    def row_width(self) -> int:
        return self.history_start + (self.taps - 1) * self.channels


@Op
def gated_delta_net(inputs: DeltaNetInputs, state: Tensor, weights: DeltaNetWeights, step: Step) -> Tensor:
    """The causal convolution, the delta rule and the gated norm, in fp32. Returns [tokens, value heads * value dim].

    `state` is [slots, key heads, 1, row width], and `step.states` names the slots that are read and written.
    """
    assert step.states is not None
    shape = DeltaNetShape.of(weights)
    rows = state[:, :, 0]
    channels = torch.cat([inputs.q, inputs.k, inputs.v], 2).float()
    betas = inputs.b.float().sigmoid()
    decays = torch.exp(-weights.decay_rates * F.softplus(inputs.a.float() + weights.dt_bias))
    saves = step.states.saves.tolist()
    out = channels.new_zeros(*betas.shape, shape.value_dim)
    for source, tokens in _sequences(step):
        row = rows[source] if source >= 0 else rows.new_zeros(rows.shape[1:])
        matrices = row[:, : shape.history_start].unflatten(1, (shape.group, shape.key_dim, shape.value_dim))
        history = row[:, shape.history_start :].unflatten(1, (shape.taps - 1, shape.channels))
        for token in tokens:
            window = torch.cat([history, channels[token, :, None]], 1)
            history = window[:, 1:]
            q, k, v = F.silu((window * weights.conv).sum(1)).split(shape.channel_widths, 1)
            q = _l2_norm(q) * shape.key_dim**-0.5
            k = _l2_norm(k)
            v = v.unflatten(1, (shape.group, shape.value_dim))

            matrices = matrices * decays[token, :, :, None, None]
            recalled = torch.einsum("hk,hgkv->hgv", k, matrices)
            delta = (v - recalled) * betas[token, :, :, None]
            matrices = matrices + torch.einsum("hk,hgv->hgkv", k, delta)
            out[token] = torch.einsum("hk,hgkv->hgv", q, matrices)
            if saves[token] >= 0:
                rows[saves[token]] = torch.cat([matrices.flatten(1), history.flatten(1)], 1)
    normed = rms_norm.reference(out.flatten(0, 2), weights.norm).view(inputs.z.shape)
    return (normed * F.silu(inputs.z.float())).flatten(1).to(inputs.z.dtype)


def _by_head(x: Tensor, widths: list[int], interleaved: bool) -> Iterator[Tensor]:
    """Views as [tokens, heads, width]. `view` would not do, since it makes up a stride for a lone token or head."""
    heads = x.shape[1] // sum(widths)
    start = 0
    for width in widths:
        head_stride = sum(widths) if interleaved else width
        yield x[:, start:].as_strided((len(x), heads, width), (x.stride(0), head_stride, 1))
        start += width if interleaved else heads * width


def _sequences(step: Step) -> Iterator[tuple[int, range]]:
    """Each sequence's source slot and tokens. A run of drafts is one sequence."""
    assert step.states is not None
    run = step.states.run
    sources = step.states.sources.tolist()
    starts = step.query_starts.tolist()
    decodes = step.shape.decodes
    for request in range(0, decodes, run):
        yield sources[request], range(starts[request], starts[min(request + run, decodes)])
    for request in range(decodes, len(sources)):
        yield sources[request], range(starts[request], starts[request + 1])


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)
