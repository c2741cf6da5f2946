"""From vLLM's common attention metadata to `Step`. Every decision is made from vLLM's host copies."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
        """Part of the forward pass, so that a graph replays the conversions and all that `Step.shared` derives."""
        shape, order = self.shape, self.token_order
        by_token = (
            (values[: shape.tokens] if order is None else values[order]).int()
            for values in (tokens, positions, self.slots)
        )
        tokens, positions, slots = by_token
        last_tokens = self.query_starts[1:] - 1
        by_request = self.query_starts, last_tokens, self.lengths, self.page_table
        step = Step(shape, tokens, positions, slots, *by_request, self.starts, self.counts)
        step.context = WHOLE_CONTEXT
        return step

    def in_callers_order(self, hidden: Tensor, rows: int) -> Tensor:
        """`rows` counts the padding that vLLM adds to the tokens even when the metadata has none."""
        if self.token_order is not None:
            hidden = torch.empty_like(hidden).index_copy_(0, self.token_order, hidden)
        return hidden if len(hidden) == rows else torch.nn.functional.pad(hidden, (0, 0, 0, rows - len(hidden)))


def describe(common: "CommonAttentionMetadata") -> Batch:
    return decodes_only(common) or prefills_only(common) or any_mix(common)


def for_graph(common: "CommonAttentionMetadata") -> Batch:
    """Decodes with their padding. A replay reads whatever vLLM has since put in the buffers."""
    return _batch(common, StepShape(common.num_actual_tokens, common.num_reqs, 0), [], [])


def decodes_only(common: "CommonAttentionMetadata") -> Batch | None:
    if common.max_query_len != 1:
        return None
    requests = common.query_start_loc_cpu.numpy().item(-1)  # `num_reqs` counts padding too.
    starts = _lengths(common)[:requests] - 1
    return _batch(common, StepShape(requests, requests, 0), starts.tolist(), [1] * requests)


def prefills_only(common: "CommonAttentionMetadata") -> Batch | None:
    if common.max_seq_len != common.max_query_len:
        return None
    counts, tokens = _lengths(common).tolist(), common.query_start_loc_cpu.numpy().item(-1)
    if sum(counts) != tokens or min(counts) < 2:
        return None
    return _batch(common, StepShape(tokens, 0, len(counts)), [0] * len(counts), counts)


def any_mix(common: "CommonAttentionMetadata") -> Batch:
    """Keeps vLLM's order if the decodes lead: the ops tell extends from prefills by `starts`, one by one."""
    offsets = common.query_start_loc_cpu.numpy()
    counts = offsets[1:] - offsets[:-1]
    counts = counts[: np.count_nonzero(counts)]  # Padding comes last.
    starts, is_decode = _lengths(common)[: len(counts)] - counts, counts == 1
    decodes = int(np.count_nonzero(is_decode))
    shape = StepShape(offsets.item(-1), decodes, len(counts) - decodes)
    if is_decode[:decodes].all():
        return _batch(common, shape, starts.tolist(), counts.tolist())
    # vLLM's first runner puts a one-token prompt among the prefills, and to the kernels that is a decode.
    order = np.lexsort((starts == 0, ~is_decode))
    starts, counts = starts[order], counts[order]
    query_starts = np.concatenate([[0], counts.cumsum()])
    token_order = np.arange(shape.tokens) + (offsets[order] - query_starts[:-1]).repeat(counts)
    packed = torch.from_numpy(np.concatenate([order, query_starts, token_order]))
    packed = packed.pin_memory() if common.seq_lens.is_cuda else packed
    parts = packed.to(common.seq_lens.device, non_blocking=True).split([len(order), len(order) + 1, shape.tokens])
    by_request = parts[1].int(), common.seq_lens[parts[0]], common.block_table_tensor[parts[0]]
    return Batch(shape, starts.tolist(), counts.tolist(), common.slot_mapping, *by_request, parts[2])


def _lengths(common: "CommonAttentionMetadata") -> np.ndarray:
    return common.seq_lens_cpu_upper_bound.numpy()  # It is exact without speculation, which is refused.


def _batch(common: "CommonAttentionMetadata", shape: StepShape, starts: list[int], counts: list[int]) -> Batch:
    buffers = common.slot_mapping, common.query_start_loc, common.seq_lens, common.block_table_tensor
    return Batch(shape, starts, counts, *buffers)
