import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns, slot_offset, tile_offsets
from headrace.backends.triton.cache_rows import load_part, row_constants, store_part
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.selection import top_k_bound
from headrace.backends.triton.work_list import ITEM_WORDS, UNBOUNDED, Cut, item_keys, item_queries, plan_work
from headrace.ops.indexer import IndexerSpec
from headrace.ops.mla_absorbed import Absorbed
from headrace.ops.step import Step

SCORES_AT_ONCE = 2**27  # Queries are scored in slabs, so that the workspace is at most this many floats.


@triton.jit
def _rotate_and_cache_index(
    queries, inputs, gain, bias, rope, positions, slots, rotated, cache, eps,
    QUERY_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROPE: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = ROPE // 2
    wait_for_inputs(PDL)
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, angles = tl.load(slots + token), rope + tl.load(positions + token) * ROPE
    if slot != -1:
        # Past the rotated dimensions the angle is zero.
        partner, cos = (d + HALF) % ROPE, tl.load(angles + d % HALF, d < ROPE, other=1.0)
        sin = tl.load(angles + HALF + d % HALF, d < ROPE, other=0.0) * tl.where(d < HALF, -1.0, 1.0)
        raw = inputs + token * INPUT_STRIDE
        key = tl.load(raw + d, d < WIDTH, other=0.0).to(tl.float32)
        mean = tl.sum(key) / WIDTH
        key = tl.where(d < WIDTH, key - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
        key = key * inverse * tl.load(gain + d, d < WIDTH).to(tl.float32) + tl.load(bias + d, d < WIDTH).to(tl.float32)
        other = (tl.load(raw + partner).to(tl.float32) - mean) * inverse * tl.load(gain + partner).to(tl.float32)
        other += tl.load(bias + partner).to(tl.float32)
        one = slot + tl.zeros((1,), tl.int32)
        to = cache + slot_offset(one, PAGE, PAGE_STRIDE, ROW)
        store_part(to, one >= 0, (key * cos + other * sin)[None, :], 0, WIDTH)
        head = tl.arange(0, HEAD_BLOCK)[:, None]
        rows, live = queries + token * QUERY_STRIDE + head * WIDTH, (head < HEADS) & (d < WIDTH)[None, :]
        q = tl.load(rows + d[None, :], live).to(tl.float32) * cos[None, :]
        q += tl.load(rows + partner[None, :], live).to(tl.float32) * sin[None, :]
        tl.store(rotated + (token * HEADS + head) * WIDTH + d[None, :], q, live)


@triton.jit(do_not_specialize=["table_stride", "slab_start", "slab_end"])
def _index_scores(
    queries, inputs, cache, scores, items, page_table, table_stride, slab_start, slab_end,
    INPUT_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr, SCORES_STRIDE: tl.constexpr,
    UNSCORED: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Decodes and prompts share this one tile shape, so a score is the same however a prompt is chunked."""
    wait_for_inputs(PDL)
    item, head = items + tl.program_id(0) * ITEM_WORDS, tl.arange(0, HEAD_BLOCK)
    tokens, request, first_token, position = item_queries(item)
    # A query within the first UNSCORED positions takes every key, and needs no scores.
    begin = tl.maximum(first_token + tl.maximum(UNSCORED - position, 0), slab_start)
    stop = tl.minimum(first_token + tokens, slab_end)
    if begin < stop:
        start, end = item_keys(item)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            at = tile_offsets(page_table + request * table_stride, first, key < end, PAGE, PAGE_STRIDE, ROW)
            keys = load_part(cache + at, key < end, queries.dtype.element_ty, 0, WIDTH, BLOCK)
            for token in range(begin, stop):
                q = load_columns(queries + (token * HEADS + head) * WIDTH, head < HEADS, WIDTH, BLOCK)
                weights = tl.load(inputs + token * INPUT_STRIDE + WIDTH + head, head < HEADS, other=0.0)
                products = tl.dot(keys, tl.trans(q), input_precision="ieee")
                score = tl.sum(tl.where(products < 0, 0.0, products) * weights.to(tl.float32)[None, :], 1)
                score = tl.where(score != score, float("inf"), score)
                tl.store(scores + (token - slab_start) * SCORES_STRIDE + key, score, key < end)


@triton.jit(do_not_specialize=["table_stride", "slab_start", "num_requests"])
def _choose_slots(
    scores, chosen, found_scores, found_keys, lengths, query_starts, page_table, table_stride, slab_start, num_requests,
    PAGE: tl.constexpr, SCORES_STRIDE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token, lane = slab_start + tl.program_id(0), tl.arange(0, BLOCK)
    ends = tl.load(query_starts + 1 + lane, lane < num_requests, other=token + 1)
    request = tl.sum((ends <= token).to(tl.int64))
    real, pages = request < num_requests, page_table + request * table_stride
    n = (
        tl.load(lengths + request, real, other=0)
        - tl.load(query_starts + request + 1, real, other=token + 1)
        + token
        + 1
    )
    row, out = scores + tl.program_id(0).to(tl.int64) * SCORES_STRIDE, token.to(tl.int64) * TOP_K
    if n <= TOP_K:
        for first in range(0, TOP_K, BLOCK):
            key = first + lane
            slot = tl.load(pages + key // PAGE, key < n) * PAGE + key % PAGE
            tl.store(chosen + out + key, tl.where(key < n, slot, -1), key < TOP_K)
            if found_scores is not None:
                tl.store(found_scores + out + key, tl.load(row + key, key < n), key < n)
                tl.store(found_keys + out + key, key, key < n)
    else:
        bound, counts = top_k_bound(row, n, TOP_K, BLOCK), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, n, BLOCK):
            counts += (tl.load(row + first + lane, first + lane < n, other=-float("inf")) > bound).to(tl.int32)
        ties_left, taken = TOP_K - tl.sum(counts), 0
        for first in range(0, n, BLOCK):
            key = first + lane
            score = tl.load(row + key, key < n, other=-float("inf"))
            above, tied = score > bound, (score == bound) & (key < n)
            # One scan counts both: ties in the high half of the word, and the rest in the low half.
            flags = above.to(tl.int32) + (tied.to(tl.int32) << 16)
            running, totals = tl.cumsum(flags), tl.sum(flags)
            keep = above | (tied & (running >> 16 <= ties_left))
            place = taken + (running & 0xFFFF) + tl.minimum(running >> 16, ties_left) - 1
            tl.store(chosen + out + place, tl.load(pages + key // PAGE, keep) * PAGE + key % PAGE, keep)
            if found_scores is not None:
                tl.store(found_scores + out + place, score, keep)
                tl.store(found_keys + out + place, key, keep)
            ties = tl.minimum(totals >> 16, ties_left)
            taken, ties_left = taken + (totals & 0xFFFF) + ties, ties_left - ties


def _constants(queries: Tensor, inputs: Tensor, cache: Tensor) -> dict[str, int]:
    _, heads, width = queries.shape
    sizes = {"INPUT_STRIDE": inputs.stride(0), "HEADS": heads, "WIDTH": width, "HEAD_BLOCK": padded(heads)}
    return sizes | {"BLOCK": padded(width)} | row_constants(cache)


def index_preprocess(queries: Tensor, inputs: Tensor, cache: Tensor, spec: IndexerSpec, step: Step) -> Tensor:
    rotated = queries.new_empty(queries.shape).unflatten(1, (-1, len(spec.key_norm.weight)))
    launch(
        _rotate_and_cache_index, (len(queries),), queries, inputs, spec.key_norm.weight, spec.key_norm.bias, spec.rope,
        step.positions, step.slots, rotated, cache, spec.key_norm.eps,
        QUERY_STRIDE=queries.stride(0), ROPE=spec.rope.shape[1], **_constants(rotated, inputs, cache), num_warps=8,
    )  # fmt: skip
    return rotated


def lightning_index(
    queries: Tensor,
    inputs: Tensor,
    cache: Tensor,
    spec: IndexerSpec,
    step: Step,
    absorbed: Absorbed,
    found: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    page, table = cache.shape[2], step.page_table
    chosen = step.slots.new_empty(absorbed.tokens, spec.top_k)
    if not absorbed.tokens:
        return chosen
    longest = cdiv(table.shape[1] * page, 16) * 16
    slab = min(max(SCORES_AT_ONCE // longest, 1), absorbed.tokens)
    scores = queries.new_empty(slab, longest, dtype=torch.float32)
    target = 4 * hardware().processors * cdiv(absorbed.tokens, slab)
    work = step.shared(plan_work, Cut(1, UNBOUNDED, 16, 1, target, 128, requests=absorbed.requests))
    for start in range(0, absorbed.tokens, slab):
        end = min(start + slab, absorbed.tokens)
        launch(
            _index_scores, (len(work.items),), queries, inputs, cache, scores, work.items, table, table.stride(0),
            start, end, **_constants(queries, inputs, cache), SCORES_STRIDE=longest,
            UNSCORED=0 if found else spec.top_k, KEYS=128 if queries.itemsize == 2 else 32, num_warps=4, num_stages=2,
        )  # fmt: skip
        launch(
            _choose_slots, (end - start,), scores, chosen, *(found or (None, None)), step.lengths, step.query_starts,
            table, table.stride(0), start, step.shape.requests, PAGE=page, SCORES_STRIDE=longest, TOP_K=spec.top_k,
            BLOCK=4096 if found else 8192, num_warps=16,
        )  # fmt: skip
    return chosen
