"""The device's record of each running sequence: one row of settings, pages and tokens."""

import math
import struct
from array import array
from typing import Any

import torch

from headrace.device import upload
from headrace.messages import Masks, NewRequest

# A row's settings, a 32-bit word each. Those from TEMPERATURE to PRESENCE are floats.
TOP_K, SEED_LOW, SEED_HIGH, JOIN_LENGTH, MIN_LENGTH, ADJUSTS, MASKED = range(7)
TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION, FREQUENCY, PRESENCE = range(7, 13)
REJECTED = 13  # the draft tokens rejected since the row was joined
_SETTINGS = struct.Struct("iIIiiii6f12x")
_SETTINGS_WORDS = _SETTINGS.size // 4

# A token's entry in `RequestTable.seen`: two flags, and above them its count in the output.
IN_PROMPT, IS_STOP, PER_OUTPUT = 1, 2, 4


class RequestTable:
    def __init__(self, count: int, max_len: int, page_size: int, vocab_size: int, device: torch.device) -> None:
        self.page_size, self.max_pages = page_size, -(-max_len // page_size)
        # Left unwritten until used, so that on a CPU they take no memory.
        widths = [_SETTINGS_WORDS, self.max_pages, max_len + 1]  # A token is sampled after a full context too.
        self._table = torch.empty(count, sum(widths), dtype=torch.int32, device=device)
        self.settings, self.pages, self.tokens = self._table.split(widths, 1)
        self.float_settings = self.settings.view(torch.float32)
        # Read only for rows with ADJUSTS set.
        self.seen = torch.empty(count, vocab_size, dtype=torch.int32, device=device)
        self.bias = torch.empty(count, vocab_size, dtype=torch.float32, device=device)
        # A bit per token, read only for rows with MASKED set.
        self.allowed = torch.empty(count, -(-vocab_size // 32), dtype=torch.int32, device=device)

    def join(self, join: NewRequest) -> None:
        """Overwrite all that the row's last owner could have left behind, without waiting for the device."""
        sampling, length = join.sampling, len(join.tokens) // 4
        settings = _SETTINGS.pack(
            sampling.top_k,
            sampling.seed & 0xFFFFFFFF,
            sampling.seed >> 32,
            length,
            join.prompt_length + sampling.min_tokens,
            sampling.adjusts_logits,
            sampling.masked,
            sampling.temperature,
            sampling.top_p,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        pages = array("i", join.pages).tobytes().ljust(4 * self.max_pages, b"\0")
        words = torch.frombuffer(bytearray(settings + pages + join.tokens), dtype=torch.int32)
        self._table[join.row, : len(words)].copy_(upload(words, self._table.device))
        if sampling.adjusts_logits:
            self._reset_adjustments(join, length)

    def set_masks(self, masks: Masks) -> None:
        bits = upload(torch.frombuffer(masks.bits, dtype=torch.int32), self._table.device)
        self.allowed.index_copy_(0, self.upload(masks.rows, torch.int64), bits.view(len(masks.rows), -1))

    def _reset_adjustments(self, join: NewRequest, length: int) -> None:
        tokens, biases = self.tokens[join.row, :length].long(), join.sampling.logit_bias
        seen, bias = self.seen[join.row].zero_(), self.bias[join.row].zero_()
        seen.index_fill_(0, tokens[: join.prompt_length], IN_PROMPT)
        stops = self.upload(list(join.stop_token_ids), torch.int64)
        for ids, amount in ((stops, IS_STOP), (tokens[join.prompt_length :], PER_OUTPUT)):
            seen.index_add_(0, ids, torch.full_like(ids, amount, dtype=torch.int32))
        bias.index_copy_(0, self.upload(list(biases), torch.int64), self.upload(list(biases.values()), bias.dtype))

    def upload(self, values: Any, dtype: torch.dtype) -> torch.Tensor:
        return upload(torch.tensor(values, dtype=dtype), self._table.device)
