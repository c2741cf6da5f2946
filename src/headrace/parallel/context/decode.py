"""Decodes under context parallelism: each rank attends to the pages that it holds, and the results are merged."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace import ops
from headrace.parallel.mesh import Mesh, pack_rows, unpack_rows

FOREIGN = -2  # the slot of a real token whose page is on another rank
_INT32_MAX = 2**31 - 1
_LOWEST_PRIORITY = -(2**63)


def localize_decodes(step: ops.Step, mesh: Mesh, page_size: int) -> ops.Step:
    """A step whose lengths, slots and page table are this rank's. Its positions and starts are still the sequence's."""
    stripes = mesh.stripes
    table = step.page_table
    first_positions = torch.arange(table.shape[1], dtype=torch.int32, device=table.device) * page_size
    tokens_in_page = (step.lengths[:, None] - first_positions).clamp(0, page_size)
    held_tokens = torch.where(stripes.holds(table), tokens_in_page, 0)
    # This rank's pages move to the front, in order, so that only its last one can be partly filled.
    logical_pages = (held_tokens == 0).byte().argsort(dim=1, stable=True)

    new_pages = step.slots // page_size
    own_slots = stripes.local_page(new_pages) * page_size + step.slots % page_size
    slots = torch.where(stripes.holds(new_pages), own_slots, FOREIGN)
    local = replace(
        step,
        slots=torch.where(step.slots < 0, -1, slots),
        lengths=held_tokens.sum(1, dtype=torch.int32),
        page_table=stripes.local_page(table.gather(1, logical_pages)),
    )
    local.context = DecodeContext(mesh, logical_pages)
    return local


class DecodeContext(ops.Context):
    def __init__(self, mesh: Mesh, logical_pages: Tensor) -> None:
        self._mesh = mesh
        self._logical_pages = logical_pages  # of each page in the local page table

    def gqa_attention(self, qkv: Tensor, pages: Tensor, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
        kv_width = 2 * pages.shape[1] * spec.split(qkv, pages).width
        q, kv = qkv.tensor_split([-kv_width], dim=1)
        q = self._gather_heads(q.unflatten(1, (spec.heads, -1)))
        qkv = torch.cat([q.flatten(1), kv], 1)
        out, lses = ops.gqa_decode_part(qkv, pages, spec._replace(heads=q.shape[1]), step)
        return self._merge(out, lses).flatten(1)

    def absorbed_attention(
        self, q: ops.MlaQueries, cache: Tensor, step: ops.Step, *, scale: float, requests: int
    ) -> Tensor:
        latent = q.absorbed.shape[2]
        both = self._gather_heads(torch.cat([q.absorbed, q.rope], 2))
        q = q._replace(absorbed=both[..., :latent].contiguous(), rope=both[..., latent:].contiguous())
        lses = both.new_full(both.shape[:2], -torch.inf, dtype=torch.float32)
        out = ops.absorbed_attention(q, cache, scale, step, requests, step.chosen, lses)
        return self._merge(out, lses)

    def lightning_index(
        self, q: ops.MlaQueries, pages: Tensor, step: ops.Step, *, spec: ops.IndexerSpec, absorbed: ops.Absorbed
    ) -> Tensor:
        """Each rank finds its own top-k, and keeps those of them that are in the top-k of all the ranks."""
        queries = ops.index_preprocess(q.index_queries, q.index_inputs, pages, spec, step)
        keys = step.slots.new_empty(len(queries), spec.top_k)  # counted among this rank's own
        scores = torch.empty_like(keys, dtype=torch.float32)
        chosen = ops.lightning_index(queries, q.index_inputs, pages, spec, step, absorbed, (scores, keys))

        page_size = pages.shape[2]
        local_pages = torch.where(chosen < 0, 0, keys // page_size)
        logical_pages = self._logical_pages.gather(1, local_pages.long())
        positions = logical_pages * page_size + keys % page_size
        priorities = torch.where(chosen < 0, _LOWEST_PRIORITY, _priorities(scores, positions))
        of_all_ranks = self._mesh.context.all_gather(priorities[None]).transpose(0, 1).flatten(1)
        threshold = of_all_ranks.topk(spec.top_k, sorted=False).values.amin(1, keepdim=True)
        return torch.where(priorities >= threshold, chosen, -1)

    def _gather_heads(self, q: Tensor) -> Tensor:
        """From [tokens, heads, width], to the same for the heads of all the decode context ranks."""
        dcp = self._mesh.dcp
        if dcp.size == 1:
            return q
        return dcp.all_gather(q[None]).transpose(0, 1).flatten(1, 2)

    def _merge(self, out: Tensor, lses: Tensor) -> Tensor:
        """Join every context rank's attention for this rank's own heads, by log-sum-exp."""
        mesh = self._mesh
        parts = (out, lses[..., None])
        packed = pack_rows(*parts).unflatten(1, (mesh.dcp.size, -1)).transpose(0, 1)
        if mesh.dcp.size > 1:
            packed = mesh.dcp.all_to_all(packed)
        if mesh.pcp.size > 1:
            packed = mesh.pcp.all_gather(packed)
        all_outs, all_lses = unpack_rows(packed, *parts)
        return ops.merge_parts(all_outs, all_lses[..., 0])


def _priorities(scores: Tensor, positions: Tensor) -> Tensor:
    """One int64 that orders the candidates by score, and then by the earlier position."""
    bits = (scores + 0.0).view(torch.int32)  # The sum turns -0 into 0.
    ordered = bits ^ ((bits >> 31) & _INT32_MAX)
    return (ordered.long() << 32) + (_INT32_MAX - positions)
