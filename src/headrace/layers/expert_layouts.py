"""The ways in which checkpoints store their experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends import Backend
from headrace.layers.weights import Weights
from headrace.parallel import Shard
from headrace.quantization import Unpacked
from headrace.quantization.transposed import TransposedSource

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_FUSED_GATE_UP = "experts.gate_up_proj"
_FUSED_DOWN = "experts.down_proj"


class ExpertSlot(NamedTuple):
    """Room for one expert's tensors, or for a stack of experts."""

    gate_up: Unpacked
    down: Unpacked
    width: Shard  # this rank's part of the inner width
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def at(self, index: int) -> "ExpertSlot":
        """One expert of a stack."""
        return ExpertSlot(
            gate_up=self.gate_up[index],
            down=self.down[index],
            width=self.width,
            gate_up_bias=None if self.gate_up_bias is None else self.gate_up_bias[index],
            down_bias=None if self.down_bias is None else self.down_bias[index],
        )

    def pack(self, backend: Backend, activation: ops.Activation) -> ops.ExpertWeights:
        """A stack that has been filled, as the op takes it."""
        return ops.ExpertWeights(
            gate_up=backend.pack_weight(self.gate_up, gated=True),
            down=backend.pack_weight(self.down),
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=activation,
        )

    @property
    def gate(self) -> Unpacked:
        return self.gate_up[: self.width.size]

    @property
    def up(self) -> Unpacked:
        return self.gate_up[self.width.size :]


class ExpertLayout(NamedTuple):
    read: Callable[[Weights, Shard, ExpertSlot], None]  # The shard is one expert among them all.
    first_tensor: str  # shows whether a layer's experts are quantized: all of them must be, or none
    has_biases: bool = False
    width_unit: int = 1  # Tensor ranks cut the width at its multiples, where they can.


def read_shared_expert(weights: Weights, expert: Shard, slot: ExpertSlot) -> None:
    """Files hold the shared experts as one wide MLP, whose sum splits by inner unit."""
    width = _part_of_joined(slot.width, index=expert.start, count=expert.whole)
    _read_mlp(weights, slot._replace(width=width), PROJECTIONS)


def _read_separate(weights: Weights, expert: Shard, slot: ExpertSlot, *, names: tuple[str, str, str]) -> None:
    _read_mlp(weights / "experts" / expert.start, slot, names)


def _read_stacked(weights: Weights, expert: Shard, slot: ExpertSlot, *, gate_up: str, down: str) -> None:
    hidden = len(slot.down)
    for half, out in enumerate((slot.gate, slot.up)):
        rows = _part_of_joined(slot.width, index=half, count=2)
        weights.read_into(out[None], gate_up, expert, rows, hidden)
    weights.read_into(slot.down[None], down, expert, hidden, slot.width)


def _read_interleaved(weights: Weights, expert: Shard, slot: ExpertSlot) -> None:
    """Gate and up outputs alternate. Unless they are quantized, the matrices have a column for each output."""
    assert slot.gate_up_bias is not None
    hidden = len(slot.down)
    both = slot.width.times(2)
    transposed = partial(TransposedSource, names={weights.prefix + _FUSED_GATE_UP, weights.prefix + _FUSED_DOWN})
    matrices = replace(weights, format=weights.format.viewing(transposed))
    matrices.read_into(slot.gate_up[None], _FUSED_GATE_UP, expert, both, hidden)
    matrices.read_into(slot.down[None], _FUSED_DOWN, expert, hidden, slot.width)
    ops.map_rows(slot.gate_up, _put_even_rows_first)

    tensors = weights.for_tensors()
    tensors.read_into(slot.gate_up_bias[None], f"{_FUSED_GATE_UP}_bias", expert, both)
    _put_even_rows_first(slot.gate_up_bias)
    if slot.down_bias is not None:
        tensors.read_into(slot.down_bias[None], f"{_FUSED_DOWN}_bias", expert, hidden)


def _separate(gate: str, up: str, down: str) -> ExpertLayout:
    return ExpertLayout(partial(_read_separate, names=(gate, up, down)), f"experts.0.{down}.weight")


def _stacked(gate_up: str, down: str) -> ExpertLayout:
    return ExpertLayout(partial(_read_stacked, gate_up=gate_up, down=down), down)


SEPARATE = _separate(*PROJECTIONS)  # DeepSeek, GLM and Qwen
NUMBERED = _separate("w1", "w3", "w2")  # Mixtral and MiniMax
FUSED = _stacked(_FUSED_GATE_UP, _FUSED_DOWN)  # Qwen3.5, unless it is quantized
STACKED = _stacked("input_linear.weight", "output_linear.weight")  # Granite
# gpt-oss. A cut within one of MXFP4's blocks would need an activation order, which is slower.
INTERLEAVED = ExpertLayout(_read_interleaved, _FUSED_DOWN, has_biases=True, width_unit=32)


def find_layout(weights: Weights) -> ExpertLayout:
    """Which of the two usual layouts the checkpoint has."""
    return FUSED if _FUSED_DOWN in weights else SEPARATE


def _read_mlp(weights: Weights, slot: ExpertSlot, names: tuple[str, str, str]) -> None:
    gate, up, down = names
    hidden = len(slot.down)
    weights.read_into(slot.gate, f"{gate}.weight", slot.width, hidden)
    weights.read_into(slot.up, f"{up}.weight", slot.width, hidden)
    weights.read_into(slot.down, f"{down}.weight", hidden, slot.width)


def _put_even_rows_first(rows: Tensor) -> Tensor:
    """In place."""
    return rows.copy_(torch.cat([rows[0::2], rows[1::2]]))


def _part_of_joined(width: Shard, *, index: int, count: int) -> Shard:
    """The same shard of number `index` among `count` such widths, laid end to end."""
    offset = index * width.whole
    return Shard(offset + width.start, offset + width.stop, count * width.whole)
