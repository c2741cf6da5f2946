"""Which heads of which pages a rank holds."""

from typing import NamedTuple

from headrace.kv_cache.cache_bytes import Unit
from headrace.parallel_config import ParallelConfig


class ShardMap(NamedTuple):
    layout: ParallelConfig
    kv_heads: int  # of the whole model
    rank: int  # within its replica

    @property
    def heads(self) -> range:
        first = self.rank % self.layout.tp * self.kv_heads // self.layout.tp
        return range(first, first + max(self.kv_heads // self.layout.tp, 1))

    @property
    def context_rank(self) -> int:
        return self.rank // self.layout.tp * self.layout.dcp + self.rank % self.layout.dcp

    @property
    def copies(self) -> int:
        """How many ranks hold each unit."""
        return max(self.layout.tp // self.kv_heads, 1) // self.layout.dcp

    def units(self, pages: list[int], first: int = 0) -> list[Unit]:
        """This rank's, from column `first` on, in order."""
        ranks, heads = self.layout.context_size, self.heads
        columns = range(first + (self.context_rank - first) % ranks, len(pages), ranks)
        return [Unit(c, head, pages[c] // ranks * len(heads) + head - heads.start) for c in columns for head in heads]

    def has_turn(self, unit: Unit) -> bool:
        """Of the ranks that hold a unit, exactly one has the turn to save it or to be read."""
        return unit.column // self.layout.context_size % self.copies == self.rank // self.layout.dcp % self.copies
