"""Which rank holds which KV head of which page. Layers, context parallelism and transfers all ask here."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from headrace.parallel_config import ParallelConfig

# An integer, or an array or a tensor of them.
Ints = Any


class PageStripes(NamedTuple):
    """Which context rank holds which page, as one of those ranks sees it.

    A page's id is its index on its rank times `ranks`, plus that rank. Nothing follows from its place in a sequence,
    which is its logical page.
    """

    rank: int
    ranks: int

    @classmethod
    def of(cls, config: ParallelConfig, replica_rank: int) -> Self:
        prefill_rank = replica_rank // config.tp
        decode_rank = replica_rank % config.dcp
        return cls(rank=prefill_rank * config.dcp + decode_rank, ranks=config.context_size)

    def local_page(self, page: Ints) -> Ints:
        """A page's index in the cache of the rank that holds it."""
        return page // self.ranks

    def holds(self, page: Ints) -> Ints:
        return page % self.ranks == self.rank


class Unit(NamedTuple):
    """One head of one page."""

    logical_page: int
    head: int  # among all the model's KV heads
    row: int  # in this rank's cache


class ShardMap(NamedTuple):
    """One rank's share of the KV cache. Tensor ranks split the heads, and context ranks split the pages."""

    config: ParallelConfig
    kv_heads: int  # of the whole model
    rank: int  # within its replica

    @property
    def stripes(self) -> PageStripes:
        return PageStripes.of(self.config, self.rank)

    @property
    def heads(self) -> range:
        """With fewer heads than tensor ranks, neighbours hold the same one."""
        tensor_rank = self.rank % self.config.tp
        first = tensor_rank * self.kv_heads // self.config.tp
        return range(first, first + max(self.kv_heads // self.config.tp, 1))

    @property
    def copies(self) -> int:
        """How many ranks hold each unit."""
        return self.config.ranks_per_kv_head(self.kv_heads) // self.config.dcp

    def units(self, pages: Sequence[int], first: int = 0) -> list[Unit]:
        """This rank's units of some pages, in order. They are a sequence's logical pages from `first` on."""
        stripes = self.stripes
        heads = self.heads
        units = []
        for logical_page, page in enumerate(pages, first):
            if stripes.holds(page):
                first_row = stripes.local_page(page) * len(heads)
                units += [Unit(logical_page, head, first_row + index) for index, head in enumerate(heads)]
        return units

    def has_turn(self, unit: Unit) -> bool:
        """Of the ranks that hold a unit, exactly one has the turn to save it or to be read."""
        stripe = unit.logical_page // self.config.context_size
        own_copy = self.rank // self.config.dcp % self.copies
        return stripe % self.copies == own_copy
