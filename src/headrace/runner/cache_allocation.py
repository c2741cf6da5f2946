"""Gives a runner its cache at start-up. Graphs hold the cache's addresses, so they are made and dropped with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from headrace.cache_groups import Group
from headrace.kv_cache.layout import LEAST_STATES
from headrace.runner.profile import CacheProfile

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

_MAX_SLOTS = 2**31 - 1  # A slot is an int32.


def make_cache_and_graphs(runner: "Runner") -> None:
    """Size the cache, allocate it and capture the graphs. Every rank gets the same number of pages."""
    if num_pages := runner.options.num_gpu_blocks_override:
        _allocate_and_capture(runner, runner.kv_cache.layout.sizes(num_pages))
        return
    platform = runner.backend.platform
    profile = CacheProfile(runner)
    addressable = _MAX_SLOTS // (runner.rows.page_size * runner.mesh.context.size)
    with runner.backend.activate():
        room = _least_of_ranks(runner, min(platform.count_cache_pages(profile), addressable))
    _allocate_and_capture(runner, profile.group_sizes(room, on_cpu=platform.is_cpu))
    with runner.backend.activate():
        room_left = _least_of_ranks(runner, platform.recount_cache_pages(profile, room))
    if room_left < room:
        release_cache_and_graphs(runner)
        _allocate_and_capture(runner, profile.group_sizes(room_left, on_cpu=platform.is_cpu))


def release_cache_and_graphs(runner: "Runner") -> None:
    runner.graphs = {}
    runner.kv_cache.shrink()
    runner.backend.platform.release_memory()


@contextmanager
def temporary_cache(runner: "Runner", num_pages: int) -> Iterator[None]:
    """A cache for steps that run before the real one is made. States get no more bytes than the pages take."""
    layout = runner.kv_cache.layout
    sizes: dict[Group, int] = {"full": num_pages, "window": num_pages}
    if "state" in layout.fields:
        affordable = max(num_pages * layout.attention_page_bytes // layout.page_bytes["state"], LEAST_STATES)
        sizes["state"] = min(affordable, len(runner.rows.tokens) + 1)
    with runner.backend.activate():
        runner.kv_cache.allocate(sizes)
    yield
    release_cache_and_graphs(runner)


def _allocate_and_capture(runner: "Runner", sizes: dict[Group, int]) -> None:
    with runner.backend.activate():
        runner.kv_cache.allocate(sizes)
    if not runner.options.enforce_eager:
        runner.capture(runner.backend.capture)


def _least_of_ranks(runner: "Runner", count: int) -> int:
    return min(runner.mesh.world.gather_counts(count, runner.device))
