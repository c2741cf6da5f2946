"""A rank's cache groups, as its copies see them."""

from collections.abc import Container
from typing import NamedTuple

from headrace.cache_groups import Group
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import ShardMap
from headrace.messages import Tail


class GroupShard(NamedTuple):
    """One rank's share of one cache group."""

    cache: CacheBytes
    shard_map: ShardMap


def any_cache(groups: dict[Group, GroupShard]) -> CacheBytes:
    """All lie on one device, so any can make the staging buffers of all."""
    return next(iter(groups.values())).cache


def spans_of(groups: Container[Group], pages: list[int], *, first: int, tails: list[Tail]) -> list[Tail]:
    """Those of a job's pages that are in `groups`: the full ones from `first` on, and then the tails."""
    spans = [Tail("full", first, pages[first:]), *tails]
    return [span for span in spans if span.group in groups]
