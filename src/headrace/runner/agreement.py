"""Lets the ranks tell each other what they have found at start-up, so that all act alike."""

from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

T = TypeVar("T")


def of_every_rank(runner: "Runner", value: T, kind: Any = Any) -> list[T]:
    """Every rank's value, in order of rank. Give its `kind` unless it is made of plain types."""
    world = runner.mesh.world
    if world.size == 1:
        return [value]
    encoded = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8)
    with runner.backend.activate():
        sizes = world.gather_counts(len(encoded), runner.device)
        padded = F.pad(encoded, (0, max(sizes) - len(encoded)))
        gathered = world.all_gather(padded[None].to(runner.device)).cpu()
    return [msgspec.msgpack.decode(row[:size].numpy().tobytes(), type=kind) for row, size in zip(gathered, sizes)]


def union_of_ranks(runner: "Runner", items: dict[str, T]) -> dict[str, T]:
    """Every rank's items together, in the same order on all."""
    union: dict[str, T] = {}
    for each in of_every_rank(runner, items):
        union |= each
    return union
