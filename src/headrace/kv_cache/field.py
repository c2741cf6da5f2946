"""A layer's share of the paged cache."""

import torch
from torch import Tensor

from headrace.cache_groups import Group


class CacheField:
    """Declares `width` values for each token and head. The runner supplies `pages` once it knows how many fit.

    In the state group a page is one state, so its page size is 1.
    """

    pages: Tensor  # [pages, heads, page size, width], strided over pages and heads

    def __init__(
        self, heads: int, width: int, dtype: torch.dtype | None = None, *, group: Group = "full", window: int = 0
    ) -> None:
        assert (group == "window") == (window > 0)
        self.heads = heads
        self.width = width
        self.dtype = dtype  # Without one, it has the model's.
        self.group = group
        self.window = window
