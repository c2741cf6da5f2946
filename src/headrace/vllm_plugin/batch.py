"""From vLLM's common attention metadata to `Step`. Every decision is made from vLLM's host copies."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.backends.copies import upload
from headrace.ops import WHOLE_CONTEXT, Step, StepShape

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata


class Batch(NamedTuple):
    """A `Step` but for its tokens and positions, which vLLM hands to the model.

    The tensors are vLLM's own buffers, whose addresses never change, and they may run on past `shape`.
    """

    shape: StepShape
    starts: list[int]
    counts: list[int]
    slots: Tensor
    query_starts: Tensor
    lengths: Tensor
    page_table: Tensor
    token_order: Tensor | None = None  # where each token stands in vLLM's batch, if it had to be reordered

    def step(self, tokens: Tensor, positions: Tensor) -> Step:
        """Complete the step. This is part of the forward pass, so that a graph replays the conversions."""
        step = Step(
            shape=self.shape,
            tokens=self._in_our_order(tokens),
            positions=self._in_our_order(positions),
            slots=self._in_our_order(self.slots),
            query_starts=self.query_starts,
            last_tokens=self.query_starts[1:] - 1,
            lengths=self.lengths,
            page_table=self.page_table,
            starts=self.starts,
            counts=self.counts,
        )
        step.context = WHOLE_CONTEXT
        return step

    def in_callers_order(self, hidden: Tensor, rows: int) -> Tensor:
        """`rows` counts the padding that vLLM adds to the tokens even when the metadata has none."""
        if self.token_order is not None:
            hidden = torch.empty_like(hidden).index_copy_(0, self.token_order, hidden)
        if len(hidden) < rows:
            hidden = F.pad(hidden, (0, 0, 0, rows - len(hidden)))
        return hidden

    def _in_our_order(self, by_token: Tensor) -> Tensor:
        if self.token_order is None:
            return by_token[: self.shape.tokens].int()
        return by_token[self.token_order].int()


def describe(common: "CommonAttentionMetadata") -> Batch:
    return decodes_only(common) or prefills_only(common) or any_mix(common)


def for_graph(common: "CommonAttentionMetadata") -> Batch:
    """Decodes with their padding. A replay reads whatever vLLM has since put in the buffers."""
    shape = StepShape(tokens=common.num_actual_tokens, decodes=common.num_reqs, prefills=0)
    return _in_vllms_order(common, shape, starts=[], counts=[])


def decodes_only(common: "CommonAttentionMetadata") -> Batch | None:
    if common.max_query_len != 1:
        return None
    requests = common.query_start_loc_cpu.numpy().item(-1)  # `num_reqs` counts padding too.
    starts = _lengths(common)[:requests] - 1
    return _in_vllms_order(common, StepShape.of_decodes(requests), starts=starts.tolist(), counts=[1] * requests)


def prefills_only(common: "CommonAttentionMetadata") -> Batch | None:
    if common.max_seq_len != common.max_query_len:
        return None
    counts = _lengths(common).tolist()
    tokens = common.query_start_loc_cpu.numpy().item(-1)
    if sum(counts) != tokens or min(counts) < 2:
        return None
    shape = StepShape(tokens=tokens, decodes=0, prefills=len(counts))
    return _in_vllms_order(common, shape, starts=[0] * len(counts), counts=counts)


def any_mix(common: "CommonAttentionMetadata") -> Batch:
    """Keeps vLLM's order if the decodes lead: the ops tell extends from prefills by `starts`, one by one."""
    offsets = common.query_start_loc_cpu.numpy()
    counts = offsets[1:] - offsets[:-1]
    counts = counts[: np.count_nonzero(counts)]  # Padding comes last.
    starts = _lengths(common)[: len(counts)] - counts
    is_decode = counts == 1
    decodes = int(np.count_nonzero(is_decode))
    shape = StepShape(tokens=offsets.item(-1), decodes=decodes, prefills=len(counts) - decodes)
    if is_decode[:decodes].all():
        return _in_vllms_order(common, shape, starts=starts.tolist(), counts=counts.tolist())
    # vLLM's first runner puts a one-token prompt among the prefills, and to the kernels that is a decode.
    return _reordered(common, shape, starts=starts, counts=counts)


def _in_vllms_order(
    common: "CommonAttentionMetadata", shape: StepShape, *, starts: list[int], counts: list[int]
) -> Batch:
    return Batch(
        shape=shape,
        starts=starts,
        counts=counts,
        slots=common.slot_mapping,
        query_starts=common.query_start_loc,
        lengths=common.seq_lens,
        page_table=common.block_table_tensor,
    )


def _reordered(common: "CommonAttentionMetadata", shape: StepShape, *, starts: np.ndarray, counts: np.ndarray) -> Batch:
    """The batch in the order decode, extend, prefill."""
    order = np.lexsort((starts == 0, counts > 1))
    counts = counts[order]
    query_starts = np.concatenate([[0], counts.cumsum()])
    shifts = common.query_start_loc_cpu.numpy()[order] - query_starts[:-1]
    token_order = np.arange(shape.tokens) + shifts.repeat(counts)
    parts = (order, query_starts, token_order)
    uploaded = upload(torch.from_numpy(np.concatenate(parts)), common.seq_lens.device)
    device_order, device_query_starts, device_token_order = uploaded.split([len(part) for part in parts])
    return Batch(
        shape=shape,
        starts=starts[order].tolist(),
        counts=counts.tolist(),
        slots=common.slot_mapping,
        query_starts=device_query_starts.int(),
        lengths=common.seq_lens[device_order],
        page_table=common.block_table_tensor[device_order],
        token_order=device_token_order,
    )


def _lengths(common: "CommonAttentionMetadata") -> np.ndarray:
    return common.seq_lens_cpu_upper_bound.numpy()  # It is exact without speculation, which is refused.
