"""Attention and the indexer for any step: whole, or under context parallelism."""

import torch
from torch import Tensor

from headrace import ops
from headrace.parallel.context_steps import LocalDecodes, PromptPieces
from headrace.parallel.mesh import Mesh, pack_rows, unpack_rows

_LOWEST_RANK = -(2**63)


def open_cache(pages: Tensor, step: ops.Step) -> Tensor:
    """The cache that a layer's ops should use: its own, or scratch that holds the prompts' context."""
    if not isinstance(step, PromptPieces):
        return pages
    scratch, context = pages.new_empty(step.scratch_pages, *pages.shape[1:]), step.mesh.context
    if lent := len(step.lent_pages):
        context.all_gather(pages[step.lent_pages], out=scratch[: context.size * lent])
    return scratch


def share_new_rows(cache: Tensor, pages: Tensor, step: ops.Step) -> None:
    """Once this rank's tokens are in `cache`, add the other ranks', and keep those whose pages are here."""
    if not isinstance(step, PromptPieces):
        return
    size = pages.shape[2]
    rows = step.gather_tokens(cache[step.slots // size, :, step.slots % size])
    if step.mesh.pcp.size > 1:
        cache[step.all_slots // size, :, step.all_slots % size] = rows
    pages[step.kept_slots // size, :, step.kept_slots % size] = rows[step.kept_tokens]


def gqa_attention(qkv: Tensor, pages: Tensor, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
    if isinstance(step, PromptPieces):
        cache = open_cache(pages, step)
        ops.gqa_write(qkv, cache, spec, step)
        share_new_rows(cache, pages, step)
        return ops.gqa_attention(qkv, cache, spec, step)
    if not isinstance(step, LocalDecodes):
        return ops.gqa_attention(qkv, pages, spec, step)
    heads = qkv.unflatten(1, (-1, spec.rope.shape[1]))
    q = _gather_heads(heads[:, : spec.heads], step.mesh)
    qkv = torch.cat([q, heads[:, spec.heads :]], 1).flatten(1)
    return _merge(*ops.gqa_decode_part(qkv, pages, spec._replace(heads=q.shape[1]), step), step.mesh).flatten(1)


def absorbed_attention(q: ops.MlaQueries, cache: Tensor, scale: float, step: ops.Step, requests: int) -> Tensor:
    if not isinstance(step, LocalDecodes):
        return ops.absorbed_attention(q, cache, scale, step, requests, step.chosen)
    latent = q.absorbed.shape[2]
    both = _gather_heads(torch.cat([q.absorbed, q.rope], 2), step.mesh)
    q = q._replace(absorbed=both[..., :latent].contiguous(), rope=both[..., latent:].contiguous())
    lses = both.new_full(both.shape[:2], -torch.inf, dtype=torch.float32)
    return _merge(ops.absorbed_attention(q, cache, scale, step, requests, step.chosen, lses), lses, step.mesh)


def lightning_index(
    q: ops.MlaQueries, pages: Tensor, spec: ops.IndexerSpec, step: ops.Step, absorbed: ops.Absorbed
) -> Tensor:
    """The slots in each token's top-k. For local decodes, those of the global top-k that are on this rank."""
    cache = open_cache(pages, step)
    queries = ops.index_preprocess(q.index_queries, q.index_inputs, cache, spec, step)
    share_new_rows(cache, pages, step)
    if not isinstance(step, LocalDecodes):
        return ops.lightning_index(queries, q.index_inputs, cache, spec, step, absorbed)
    context, size = step.mesh.context, pages.shape[2]
    keys = step.slots.new_empty(len(queries), spec.top_k)
    scores = torch.empty_like(keys, dtype=torch.float32)
    chosen = ops.lightning_index(queries, q.index_inputs, cache, spec, step, absorbed, (scores, keys))
    # One integer ranks a candidate: by score, and then by the earlier position.
    bits = (scores + 0.0).view(torch.int32)
    positions = (keys // size * context.size + context.rank) * size + keys % size
    ranks = torch.where(
        chosen < 0, _LOWEST_RANK, ((bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32) + (2**31 - 1 - positions)
    )
    everyones = context.all_gather(ranks[None]).transpose(0, 1).flatten(1)
    return torch.where(ranks >= everyones.topk(spec.top_k, sorted=False).values.amin(1, keepdim=True), chosen, -1)


def _gather_heads(q: Tensor, mesh: Mesh) -> Tensor:
    """[tokens, heads, width] -> the same for the heads of all the DCP ranks."""
    return q if mesh.dcp.size == 1 else mesh.dcp.all_gather(q[None]).transpose(0, 1).flatten(1, 2)


def _merge(out: Tensor, lses: Tensor, mesh: Mesh) -> Tensor:
    """Every context rank's attention for this rank's own heads, joined by log-sum-exp."""
    parts = out, lses[..., None]
    packed = pack_rows(*parts).unflatten(1, (mesh.dcp.size, -1)).transpose(0, 1)
    if mesh.dcp.size > 1:
        packed = mesh.dcp.all_to_all(packed)
    if mesh.pcp.size > 1:
        packed = mesh.pcp.all_gather(packed)
    outs, all_lses = unpack_rows(packed, *parts)
    return ops.merge_parts(outs, all_lses[..., 0])
