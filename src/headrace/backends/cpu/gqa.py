"""Launches grouped-query attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Ints
from headrace.backends.cpu.attention import Keys, Queries, attend, item_tokens_of, plan_step
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import MAX_DEPTH
from headrace.backends.cpu.views import NO_HEADS, Cache, Heads, KeyTable, RmsNorm, Rope


class WriteKeysAndValues(NamedTuple):
    """An item is a token. Its keys are normed and rotated, and stored with its values."""

    cache: Cache
    slots: Ints
    keys: Heads
    values: Heads
    norm: RmsNorm
    rope: Rope


def gqa_attention(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
    if not (rows := _open(launcher, qkv, cache, spec)):
        return launcher.fall_back(ops.gqa_attention, qkv, cache, spec, step)
    return _write_and_attend(launcher, qkv, rows, spec, step, lses=None).flatten(1)


def gqa_write(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> None:
    if not (rows := _open(launcher, qkv, cache, spec)):
        return launcher.fall_back(ops.gqa_write, qkv, cache, spec, step)
    _write(launcher, qkv, rows, spec, step)


def gqa_decode_part(
    launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step
) -> tuple[Tensor, Tensor]:
    if not (rows := _open(launcher, qkv, cache, spec)):
        return launcher.fall_back(ops.gqa_decode_part, qkv, cache, spec, step)
    lses = launcher.empty(len(qkv), spec.heads, dtype=torch.float32)
    return _write_and_attend(launcher, qkv, rows, spec, step, lses=lses), lses


def _open(launcher: Launcher, qkv: Tensor, pages: Tensor, spec: ops.GqaSpec) -> Cache | None:
    """None if there is no kernel for these."""
    width = spec.rope.shape[1]
    if width > MAX_DEPTH or not launcher.reads(qkv):
        return None
    return Cache.of(launcher, pages, parts=2, part_width=width)


def _write(launcher: Launcher, qkv: Tensor, cache: Cache, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
    """Returns the queries, as [tokens, heads, width]."""
    heads = qkv.view(len(step.slots), -1, spec.rope.shape[1])
    queries, keys, values = heads.split([spec.heads, cache.heads, cache.heads], dim=1)
    arguments = WriteKeysAndValues(
        cache,
        slots=step.slots,
        keys=Heads.of(keys),
        values=Heads.of(values),
        norm=RmsNorm.of(spec.k_norm),
        rope=Rope.of(spec.rope, step),
    )
    launcher.launch(arguments, len(qkv))
    return queries


def _write_and_attend(
    launcher: Launcher, qkv: Tensor, cache: Cache, spec: ops.GqaSpec, step: ops.Step, *, lses: Tensor | None
) -> Tensor:
    heads = Heads.of(_write(launcher, qkv, cache, spec, step))
    queries = Queries(heads, rotated=NO_HEADS, norm=RmsNorm.of(spec.q_norm), rope=Rope.of(spec.rope, step))
    keys = Keys(cache, KeyTable.of_pages(step), width=heads.width, value_start=heads.width)
    lists = step.shared(
        plan_step, launcher, len(step.lengths), len(qkv), item_tokens_of(queries, keys), cache.page_size
    )
    return attend(launcher, queries, keys, lists, scale=spec.scale, lses=lses)
