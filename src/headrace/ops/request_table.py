"""The device's record of each running sequence: one row of settings, pages and tokens."""

import struct

import torch
from torch import Tensor

# A row's settings, a 32-bit word each. Those from TEMPERATURE to PRESENCE are floats.
TOP_K, SEED_LOW, SEED_HIGH, JOIN_LENGTH, MIN_LENGTH, ADJUSTS, MASKED = range(7)
TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION, FREQUENCY, PRESENCE = range(7, 13)
REJECTED = 13  # the draft tokens rejected since the request took the row
SETTINGS = struct.Struct("iIIiiii6f12x")
_SETTINGS_WORDS = SETTINGS.size // 4

# A token's entry in `RequestTable.seen`: two flags, and above them its count in the output.
IN_PROMPT = 1
IS_STOP = 2
PER_OUTPUT = 4


class RequestTable:
    """Its tensors are left unwritten until they are used, so that on a CPU they take no memory."""

    def __init__(self, count: int, max_len: int, page_size: int, vocab_size: int, device: torch.device) -> None:
        self.page_size = page_size
        self.max_pages = -(-max_len // page_size)
        self.device = device
        # A token is sampled after a full context too.
        widths = [_SETTINGS_WORDS, self.max_pages, max_len + 1, self.max_pages]
        self.words = torch.empty(count, sum(widths), dtype=torch.int32, device=device)
        self.settings, self.pages, self.tokens, self.window_pages = self.words.split(widths, 1)
        self.float_settings = self.settings.view(torch.float32)
        # Read only for rows with ADJUSTS set.
        self.seen = torch.empty(count, vocab_size, dtype=torch.int32, device=device)
        self.bias = torch.empty(count, vocab_size, dtype=torch.float32, device=device)
        # A bit per token, read only for rows with MASKED set.
        self.allowed = torch.empty(count, -(-vocab_size // 32), dtype=torch.int32, device=device)

    def page_table(self, windowed: bool) -> Tensor:
        """Each row's pages in the window group or in the full one, by logical page."""
        return self.window_pages if windowed else self.pages
