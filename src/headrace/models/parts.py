"""A model's weights as parts that can each be loaded again: the vocabulary, each layer and the final norm."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from headrace import ops
from headrace.layers.weights import Weights
from headrace.ops.packed import PackedMatrix

VOCABULARY = "vocabulary"
FINAL_NORM = "model.norm"
_PART = re.compile(rf"(model\.layers\.\d+|mtp|{re.escape(FINAL_NORM)})\.")
# Other packages' objects, such as a cache field or a group of ranks, hold no weights.
_HOLDERS = ("headrace.layers.", "headrace.models.", "headrace.ops.")


class Part(NamedTuple):
    loaded: Any
    load: Callable[[Weights], Any]


def part_of(name: str) -> str:
    """The part that a checkpoint's tensor belongs to."""
    match = _PART.match(name)
    return match[1] if match else VOCABULARY


def members_of(holder: Any) -> list[Any]:
    """What an object holds that may be, or hold, a weight."""
    if isinstance(holder, list | tuple):
        return list(holder)
    if isinstance(holder, PackedMatrix) or type(holder).__module__.startswith(_HOLDERS):
        return list(vars(holder).values())
    return []


def tensors_in(holder: Any) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    for member in members_of(holder):
        yield from tensors_in(member)


def paired_weights(old: Any, new: Any) -> Iterator[tuple[ops.Matrix, ops.Matrix]]:
    """Each weight of a part, with its twin in a second load of that part. What the two share is left out."""
    if old is new:
        return
    if isinstance(old, Tensor | ops.Quantized | PackedMatrix):
        yield old, new
        return
    for old_member, new_member in zip(members_of(old), members_of(new), strict=True):
        yield from paired_weights(old_member, new_member)
