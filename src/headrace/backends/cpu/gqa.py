"""Launches grouped-query attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Ints
from headrace.backends.cpu.attention import NO_WINDOW, Keys, Queries, attend, item_tokens_of, plan_step
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import MAX_DEPTH
from headrace.backends.cpu.views import NO_HEADS, Cache, Heads, KeyTable, RmsNorm, Rope
from headrace.ops.attention import GqaHeads


class WriteKeysAndValues(NamedTuple):
    """An item is a token. Its keys are normed and rotated, and stored with its values."""

    cache: Cache
    slots: Ints
    keys: Heads
    values: Heads
    norm: RmsNorm
    rope: Rope


class _Layer(NamedTuple):
    heads: GqaHeads
    cache: Cache
    spec: ops.GqaSpec


def gqa_attention(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
    if not (layer := _open(launcher, qkv, cache, spec)):
        return launcher.fall_back(ops.gqa_attention, qkv, cache, spec, step)
    return _write_and_attend(launcher, layer, step, lses=None).flatten(1)


def gqa_write(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> None:
    if not (layer := _open(launcher, qkv, cache, spec)):
        return launcher.fall_back(ops.gqa_write, qkv, cache, spec, step)
    _write(launcher, layer, step)


def gqa_decode_part(
    launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step
) -> tuple[Tensor, Tensor]:
    if not (layer := _open(launcher, qkv, cache, spec)):
        return launcher.fall_back(ops.gqa_decode_part, qkv, cache, spec, step)
    lses = launcher.empty(len(qkv), spec.heads, dtype=torch.float32)
    return _write_and_attend(launcher, layer, step, lses=lses), lses


def _open(launcher: Launcher, qkv: Tensor, pages: Tensor, spec: ops.GqaSpec) -> _Layer | None:
    """None if there is no kernel for these."""
    heads = spec.split(qkv, pages)
    if heads.width > MAX_DEPTH or not launcher.reads(qkv):
        return None
    cache = Cache.of(launcher, pages, parts=2, part_width=heads.width)
    return _Layer(heads, cache, spec) if cache else None


def _write(launcher: Launcher, layer: _Layer, step: ops.Step) -> None:
    assert len(layer.heads.keys) == len(step.slots)
    arguments = WriteKeysAndValues(
        layer.cache,
        slots=step.slots,
        keys=Heads.of(layer.heads.keys),
        values=Heads.of(layer.heads.values),
        norm=RmsNorm.of(layer.spec.k_norm),
        rope=Rope.of(layer.spec.rope, step),
    )
    launcher.launch(arguments, len(step.slots))


def _write_and_attend(launcher: Launcher, layer: _Layer, step: ops.Step, *, lses: Tensor | None) -> Tensor:
    _write(launcher, layer, step)
    heads, cache, spec = layer
    window = spec.window or NO_WINDOW
    queries = Queries(
        Heads.of(heads.queries), rotated=NO_HEADS, norm=RmsNorm.of(spec.q_norm), rope=Rope.of(spec.rope, step)
    )
    keys = Keys(cache, KeyTable.of_pages(step), width=heads.width, value_start=heads.width, window=window)
    gates = NO_HEADS if heads.gates is None else Heads.of(heads.gates)
    item_tokens = item_tokens_of(queries, keys)
    lists = step.shared(plan_step, launcher, len(step.lengths), len(step.slots), item_tokens, cache.page_size, window)
    return attend(launcher, queries, keys, lists, scale=spec.scale, lses=lses, sinks=spec.sinks, gates=gates)
