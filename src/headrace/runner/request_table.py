"""The host's updates to the request table and the batch buffer. None of them waits for the device."""

import math
import struct
from array import array

import numpy as np
import torch
from torch import Tensor

from headrace.backends.copies import host_buffer, upload, upload_values
from headrace.messages import Masks, NewRequest, Plan
from headrace.ops.request_table import IN_PROMPT, IS_STOP, PER_OUTPUT, SETTINGS, RequestTable

_WORD_BYTES = 4


def add_request(rows: RequestTable, request: NewRequest) -> None:
    """Write a request into its row, over all that the row's last owner could have left behind."""
    pages = array("i", request.pages).tobytes().ljust(_WORD_BYTES * rows.max_pages, b"\0")
    words = torch.frombuffer(bytearray(_pack_settings(request) + pages + request.tokens), dtype=torch.int32)
    rows.words[request.row, : len(words)].copy_(upload(words, rows.device))
    if request.sampling.adjusts_logits:
        _reset_token_counts(rows, request)
        _reset_logit_bias(rows, request)


def set_pages(table: Tensor, places: list[tuple[int, int, int]]) -> None:
    """Enter pages in one of the page tables. Each place is a row, a logical page and the page's id."""
    if places:
        rows, logical_pages, pages = upload_values(places, torch.int32, table.device).T
        table[rows, logical_pages] = pages


def set_masks(rows: RequestTable, masks: Masks) -> None:
    """Store the grammar masks for the next sampling."""
    bits = upload(torch.frombuffer(masks.bits, dtype=torch.int32), rows.device)
    masked_rows = upload_values(masks.rows, torch.int64, rows.device)
    rows.allowed.index_copy_(0, masked_rows, bits.view(len(masks.rows), -1))


def new_batch(max_entries: int, device: torch.device) -> Tensor:
    """A buffer for `pack_batch`, which holds no entries yet."""
    return torch.zeros(1 + 4 * max_entries, dtype=torch.int32, device=device)


def pack_batch(plan: Plan, batch: Tensor) -> None:
    """Upload the one buffer that a step needs: n, then n each of rows, starts, counts and last pages."""
    words = (len(plan.rows), *plan.rows, *plan.starts, *plan.counts, *plan.last_pages)
    staged = host_buffer(len(batch), dtype=torch.int32, device=batch.device)
    struct.pack_into(f"{len(words)}i", staged.numpy().data, 0, *words)
    batch.copy_(staged, non_blocking=True)


def _pack_settings(request: NewRequest) -> bytes:
    sampling = request.sampling
    return SETTINGS.pack(
        sampling.top_k,
        sampling.seed & 0xFFFFFFFF,
        sampling.seed >> 32,
        len(request.tokens) // _WORD_BYTES,
        request.prompt_length + sampling.min_tokens,
        sampling.adjusts_logits,
        sampling.masked,
        sampling.temperature,
        sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else -math.inf,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
    )


def _reset_token_counts(rows: RequestTable, request: NewRequest) -> None:
    tokens = rows.tokens[request.row, : len(request.tokens) // _WORD_BYTES].long()
    prompt = tokens[: request.prompt_length]
    output = tokens[request.prompt_length :]
    stops = upload_values(list(request.stop_token_ids), torch.int64, rows.device)
    seen = rows.seen[request.row].zero_()
    seen.index_fill_(0, prompt, IN_PROMPT)
    seen.index_add_(0, stops, torch.full_like(stops, IS_STOP, dtype=torch.int32))
    seen.index_add_(0, output, torch.full_like(output, PER_OUTPUT, dtype=torch.int32))


def _reset_logit_bias(rows: RequestTable, request: NewRequest) -> None:
    logit_bias = request.sampling.logit_bias
    tokens = upload_values(list(logit_bias), torch.int64, rows.device)
    amounts = upload_values(list(logit_bias.values()), torch.float32, rows.device)
    bias = rows.bias[request.row].zero_().index_copy_(0, tokens, amounts)
    if request.sampling.allowed_tokens:
        packed = np.frombuffer(request.sampling.allowed_tokens, np.uint8)
        is_banned = np.unpackbits(packed, count=len(bias), bitorder="little") == 0
        bias.masked_fill_(upload(torch.from_numpy(is_banned), rows.device), -math.inf)
