"""Judges the ops that return integers. Where scores are nearly tied, a kernel may choose unlike its reference.

Each judge takes the call as it was before, the kernel's run and the reference's, and says what is wrong, or None.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace import ops
from headrace.ops.step import unpack_batch
from headrace.runner.self_check.calls import Call
from headrace.runner.self_check.rounding import TOLERANCE, relative_errors

_STEP_TENSORS = ("tokens", "positions", "slots", "query_starts", "last_tokens", "lengths")
_LOGIT_NUDGE = 0.01
_TOKENS_PER_ODD_ROUTE = 1000  # A tie between groups of experts can be one that no nudge settles.
_INDEX_MARGIN = 0.03  # of a token's largest score


def _exactly(before: Call, actual: Call, expected: Call) -> str | None:
    ours = actual.outputs()
    for name, tensor in expected.outputs().items():
        if not torch.equal(ours[name], tensor):
            return f"its `{name}` differs"
    return None


def _step(before: Call, actual: Call, expected: Call) -> str | None:
    for name in _STEP_TENSORS:
        if not torch.equal(getattr(actual.result, name), getattr(expected.result, name)):
            return f"its `{name}` differs"
    table = expected.result.page_table
    first_positions = torch.arange(table.shape[1], device=table.device) * before["rows"].page_size
    is_used = first_positions < expected.result.lengths[:, None]
    if not torch.equal(actual.result.page_table[:, : table.shape[1]][is_used], table[is_used]):
        return "its `page_table` differs"
    return _exactly(before, actual, expected)


def _sampling(before: Call, actual: Call, expected: Call) -> str | None:
    """With the logits nudged toward the kernel's tokens, the reference must draw them too."""
    count = unpack_batch(before["batch"]).shape[1]
    ours = actual["out"][:count].long()
    theirs = expected["out"][:count].long()
    logits = before["logits"].float().clone()
    are_tokens = (ours >= 0) & (ours < logits.shape[1]) & (theirs >= 0)
    entries = torch.where((ours != theirs) & are_tokens)[0]
    if len(entries):
        logits[entries, ours[entries]] += _LOGIT_NUDGE
        logits[entries, theirs[entries]] -= _LOGIT_NUDGE
        expected = before.run_reference(logits=logits)
    return _exactly(before, actual, expected)


def _routes(before: Call, actual: Call, expected: Call) -> str | None:
    """With the scores nudged toward the kernel's experts, the reference must choose and weigh them alike."""
    gating = before["gating"]
    num_experts = gating.count_routed(before["router"])
    experts = actual.result.experts
    if experts.min() < 0 or experts.max() >= num_experts + gating.shared:
        return "it chose an expert that does not exist"

    def by_expert(routes: ops.Routes, values: Tensor) -> Tensor:
        table = values.new_zeros(len(values), num_experts + gating.shared)
        return table.scatter_add_(1, routes.experts.long(), values)

    def is_chosen(routes: ops.Routes) -> Tensor:
        return by_expert(routes, torch.ones_like(routes.weights))

    plain_scores = gating._replace(top_k=num_experts, renormalize=False, factor=1.0, groups=1, top_groups=1)
    every_expert = before.run_reference(gating=plain_scores).result
    scores = by_expert(every_expert, every_expert.weights)
    ours = is_chosen(actual.result)
    bias = (TOLERANCE * scores * (ours - is_chosen(expected.result)))[:, :num_experts]
    if gating.bias is not None:
        bias += gating.bias
    nudged = before.run_reference(gating=gating._replace(bias=bias)).result

    errors = relative_errors(by_expert(actual.result, actual.result.weights), by_expert(nudged, nudged.weights))
    is_wrong = (ours != is_chosen(nudged)).any(1) | (errors > 2 * TOLERANCE)
    if (wrong := int(is_wrong.sum())) > len(ours) // _TOKENS_PER_ODD_ROUTE:
        return f"it routed {wrong} of {len(ours)} tokens differently"
    return None


def _top_keys(before: Call, actual: Call, expected: Call) -> str | None:
    """No key that the kernel left out may score clearly higher than one that it chose."""
    chosen = actual.result.long()
    is_filled = expected.result >= 0
    if not torch.equal(chosen >= 0, is_filled):
        return "it chose too many keys, or too few"
    if not is_filled.any():
        return None
    cache = before["cache"]
    no_slot = len(cache) * cache.shape[2]
    if chosen.max() >= no_slot:
        return "it chose a slot that does not exist"
    chosen = chosen.masked_fill(~is_filled, no_slot)

    scores, keys = _score_every_slot(before, no_slot)
    is_visible = scores > -torch.inf
    is_chosen = torch.zeros_like(is_visible).scatter_(1, chosen, True) & is_visible
    if not torch.equal(is_chosen.sum(1), is_filled.sum(1)):
        return "it chose a key twice, or one that its query cannot see"
    margins = _INDEX_MARGIN * scores.masked_fill(~is_visible, 0).abs().amax(1)
    worst_chosen = scores.masked_fill(~is_chosen, torch.inf).amin(1)
    best_left = scores.masked_fill(is_chosen, -torch.inf).amax(1)
    if (best_left - worst_chosen > margins).any():
        return "it left out a key that scores clearly higher than one that it chose"

    if actual["found"]:
        found_scores, found_keys = actual["found"]
        is_close = (found_scores - scores.gather(1, chosen)).abs() <= margins[:, None]
        if not (is_close & (found_keys == keys.gather(1, chosen)))[is_filled].all():
            return "its `found` differs"
    return None


def _score_every_slot(before: Call, no_slot: int) -> tuple[Tensor, Tensor]:
    """The reference's scores and key numbers as [tokens, slots + 1]. A slot that a token cannot see scores -inf."""
    lengths = before["step"].lengths
    most_keys = int(lengths.max())
    keys = lengths.new_zeros(before["absorbed"].tokens, most_keys)
    found = (torch.zeros_like(keys, dtype=torch.float32), keys)
    everything = before.run_reference(spec=before["spec"]._replace(top_k=most_keys), found=found)
    slots = everything.result.long().masked_fill(everything.result < 0, no_slot)
    found_scores, found_keys = everything["found"]
    scores = found_scores.new_full((len(slots), no_slot + 1), -torch.inf).scatter_(1, slots, found_scores)
    scores[:, no_slot] = -torch.inf
    return scores, found_keys.new_zeros(scores.shape).scatter_(1, slots, found_keys)


JUDGES: dict[str, Callable[[Call, Call, Call], str | None]] = {
    ops.build_step.name: _step,
    ops.sample.name: _sampling,
    ops.route.name: _routes,
    ops.lightning_index.name: _top_keys,
    ops.rebase_entries.name: _exactly,
    ops.propose_ngrams.name: _exactly,
    ops.accept_drafts.name: _exactly,
}
