"""A layer's share of the paged cache."""

import torch
from torch import Tensor


class CacheField:
    """Declares `width` values for each token and head. The runner supplies `pages` once it knows how many fit."""

    pages: Tensor  # [pages, heads, page size, width], strided over pages and heads

    def __init__(self, heads: int, width: int, dtype: torch.dtype | None = None) -> None:
        self.heads = heads
        self.width = width
        self.dtype = dtype  # Without one, it has the model's.
