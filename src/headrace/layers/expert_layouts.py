"""The ways in which checkpoints store their experts."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.layers.weights import Weights
from headrace.parallel import Shard
from headrace.quantization import Unpacked

SHARED_TENSOR = "shared_experts.down_proj.weight"  # shows whether the shared experts are quantized


class ExpertSlot(NamedTuple):
    """Room for one expert's matrices."""

    gate: Unpacked
    up: Unpacked
    down: Unpacked
    width: Shard  # this rank's part of the inner width


class ExpertLayout(NamedTuple):
    read: Callable[[Weights, Shard, ExpertSlot], None]  # The shard is one expert among them all.
    first_tensor: str  # shows whether a layer's experts are quantized: all of them must be, or none


def read_shared_expert(weights: Weights, expert: Shard, slot: ExpertSlot) -> None:
    """Files hold the shared experts as one wide MLP, whose sum splits by inner unit."""
    width = _part_of_joined(slot.width, index=expert.start, count=expert.whole)
    _read_mlp(weights / "shared_experts", slot._replace(width=width))


def _read_separate(weights: Weights, expert: Shard, slot: ExpertSlot) -> None:
    _read_mlp(weights / "experts" / expert.start, slot)


def _read_stacked(weights: Weights, expert: Shard, slot: ExpertSlot) -> None:
    hidden = len(slot.down)
    for half, out in enumerate((slot.gate, slot.up)):
        rows = _part_of_joined(slot.width, index=half, count=2)
        weights.read_into(out[None], "input_linear.weight", expert, rows, hidden)
    weights.read_into(slot.down[None], "output_linear.weight", expert, hidden, slot.width)


SEPARATE = ExpertLayout(_read_separate, "experts.0.down_proj.weight")  # DeepSeek, GLM and Qwen
STACKED = ExpertLayout(_read_stacked, "output_linear.weight")  # Granite


def _read_mlp(weights: Weights, slot: ExpertSlot) -> None:
    hidden = len(slot.down)
    weights.read_into(slot.gate, "gate_proj.weight", slot.width, hidden)
    weights.read_into(slot.up, "up_proj.weight", slot.width, hidden)
    weights.read_into(slot.down, "down_proj.weight", hidden, slot.width)


def _part_of_joined(width: Shard, *, index: int, count: int) -> Shard:
    """The same shard of number `index` among `count` such widths, laid end to end."""
    offset = index * width.whole
    return Shard(offset + width.start, offset + width.stop, count * width.whole)
