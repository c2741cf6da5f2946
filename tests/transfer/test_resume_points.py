"""Where a load with tails ends. The coordinator, the workers and the directory are real, with no model."""

import random
from contextlib import ExitStack, closing
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from headrace.cache_groups import most_window_pages, pages_to_resume
from headrace.config import EngineConfig
from headrace.kv_cache.shard_map import ShardMap
from headrace.messages import Fetch, Save, Tail
from headrace.parallel_config import ParallelConfig
from headrace.transfer import copy_queue
from headrace.transfer.connector_worker import ConnectorWorker
from headrace.transfer.coordinator import Coordinator
from headrace.transfer.directory_store import DirectoryStore
from headrace.transfer.jobs import FindResumePoint
from headrace.transfer.resume_points import latest_resume_point
from headrace.transfer.stored_format import key_of

PAGE_SIZE = 2
WINDOW = 6  # Three pages resume it.
PAGES = 60
HASHES = [sha256(bytes([page])).digest() for page in range(PAGES)]
FINGERPRINT = b"model"
HEADS = {"full": 2, "window": 2, "state": 4}
UNIT_BYTES = {"full": 24, "window": 40, "state": 1000}
ALL_GROUPS = tuple(HEADS)


def needed(group, end):
    return pages_to_resume(group, end * PAGE_SIZE, page_size=PAGE_SIZE, window=WINDOW)


def content(group, logical_page, head):
    return torch.tensor(list(random.Random(f"{group} {logical_page} {head}").randbytes(UNIT_BYTES[group])))


def value(pool, group, logical_page, head):
    return Path(pool, "v1/values", key_of(FINGERPRINT, HASHES[logical_page], head, group))


class Instance:
    """It holds one sequence, each of whose pages has bytes that tell its group, its place and its head."""

    def __init__(self, pool, *, tp, groups):
        options = EngineConfig(
            model="none", kv_pool=str(pool), kv_pool_timeout=30, tensor_parallel_size=tp, block_size=PAGE_SIZE
        )
        self._bounded_groups = [group for group in groups if group != "full"]
        self._runners = [self._runner(ParallelConfig(tp=tp), rank, groups) for rank in range(tp)]
        self._workers = [ConnectorWorker(SimpleNamespace(options=options), each, "") for each in self._runners]
        self.jobs = []
        self.coordinator = Coordinator(
            options=options, fingerprint=FINGERPRINT, window=WINDOW, run_job=self._run_job, wake=Mock()
        )

    def save(self, end, points):
        for runner in self._runners:
            for group, memory in runner.caches.items():
                for page in range(end):
                    memory[page] = self._expected(runner, group, page)
        tails = [
            Tail(group, needed(group, point).start, list(needed(group, point)))
            for point in points
            for group in self._bounded_groups
        ]
        self._obey(Save(HASHES[:end], list(range(end)), tails))

    def fetch(self, end, first=0):
        """The pages after which it resumes, all checked, and how far the pool had the full ones."""
        sizes = {"window": most_window_pages(page_size=PAGE_SIZE, window=WINDOW), "state": 1}
        tails = {group: random.sample(range(PAGES), sizes[group]) for group in self._bounded_groups}
        pages = random.sample(range(PAGES), end)
        fetched = self._obey(Fetch(0, HASHES[:end], pages, first, end * PAGE_SIZE, tails)).fetched.call_args
        point = fetched.args[1] // PAGE_SIZE
        for runner in self._runners:
            for group, memory in runner.caches.items():
                filled = zip(needed(group, point), tails[group]) if group in tails else enumerate(pages[:point])
                for logical_page, page in filled:
                    if group in tails or logical_page >= first:
                        assert torch.equal(memory[page], self._expected(runner, group, logical_page))
        return point, fetched.kwargs["shared_tokens"] // PAGE_SIZE

    def close(self):
        self.coordinator.close()
        for worker in self._workers:
            worker.close()

    def _runner(self, config, rank, groups):
        mesh = SimpleNamespace(shard_map=partial(ShardMap, config, rank=rank))
        shapes = {group: (PAGES, len(mesh.shard_map(HEADS[group]).heads), UNIT_BYTES[group]) for group in groups}
        caches = {group: torch.zeros(shape, dtype=torch.uint8) for group, shape in shapes.items()}
        return SimpleNamespace(mesh=mesh, caches=caches, group_heads=HEADS)

    def _expected(self, runner, group, logical_page):
        heads = runner.mesh.shard_map(HEADS[group]).heads
        return torch.stack([content(group, logical_page, head) for head in heads]).to(torch.uint8)

    def _run_job(self, replica, job):
        self.jobs.append(type(job).__name__)
        return [worker.submit(job) for worker in self._workers]

    def _obey(self, order):
        scheduler = Mock(take_orders=Mock(side_effect=[[order], []]))
        self.coordinator.poll([scheduler])
        self.coordinator.wait_for_jobs()
        self.coordinator.poll([scheduler])
        return scheduler


@pytest.fixture
def instance(tmp_path):
    with ExitStack() as stack:
        yield lambda tp=1, groups=ALL_GROUPS: stack.enter_context(closing(Instance(tmp_path, tp=tp, groups=groups)))


@pytest.mark.parametrize("groups", [["window"], ["state"], ["window", "state"]])
def test_the_search_finds_the_latest_point_and_looks_no_page_up_twice(groups):
    rng = random.Random(0)
    for _ in range(300):
        end = rng.randint(1, 200)
        job = FindResumePoint(
            fingerprint=b"", hashes=[], first=rng.randrange(end), page_size=2, window=rng.randint(1, 60), seconds_used=0
        )
        held = {group: set() for group in groups}
        for group in groups:
            for point in rng.sample(range(end + 1), rng.randint(0, end // 2)):
                held[group].update(job.tail_pages(group, point))
            held[group] -= set(rng.choices(range(end), k=rng.randint(0, 9)))
        asked = []

        def look_up(group, pages, held=held, asked=asked):
            asked.extend((group, page) for page in pages)
            return [page for page in pages if page in held[group]]

        points = range(job.first + 1, end + 1)
        good = [point for point in points if all(held[group] >= set(job.tail_pages(group, point)) for group in groups)]
        assert latest_resume_point(job, groups, look_up, end=end) == max(good, default=job.first)
        assert len(asked) == len(set(asked))


@pytest.mark.parametrize("writer_tp, reader_tp", [(1, 4), (4, 2), (2, 1)])
def test_a_load_ends_at_the_latest_saved_point_in_any_layout(instance, monkeypatch, writer_tp, reader_tp):
    monkeypatch.setattr(copy_queue, "_BATCH_BYTES", 300)  # A state is then larger than a batch, as real ones are.
    writer = instance(writer_tp)
    writer.save(12, points=[2, 7, 8])
    units = {"full": 12, "window": 2 + 4, "state": 3}
    saved_bytes = sum(count * HEADS[group] * UNIT_BYTES[group] for group, count in units.items())
    assert writer.coordinator.counters["pool_saved_bytes"] == saved_bytes
    reader = instance(reader_tp)
    assert [reader.fetch(end) for end in (20, 7, 6, 1)] == [(8, 12), (7, 7), (2, 6), (0, 1)]
    assert reader.fetch(20, first=7) == (8, 12)
    assert reader.fetch(20, first=8) == (0, 12)
    assert reader.fetch(20, first=12) == (0, 0)
    assert reader.coordinator.counters["pool_hit_tokens"] == (8 + 7 + 2 + 1) * PAGE_SIZE


def test_a_model_with_only_windows_needs_no_earlier_page(instance):
    instance(groups=["window"]).save(50, points=[9])
    assert instance(tp=2, groups=["window"]).fetch(PAGES) == (9, 0)


def test_ranks_agree_on_a_point_that_each_of_them_has(instance, tmp_path):
    instance().save(20, points=[4, 8, 12, 16, 20])
    value(tmp_path, "full", 19, head=0).unlink()  # Heads 0 and 1 of the state are the first rank's.
    value(tmp_path, "state", 15, head=3).unlink()
    value(tmp_path, "state", 11, head=1).unlink()
    value(tmp_path, "window", 5, head=1).unlink()
    assert instance(tp=2).fetch(20) == (4, 19)


@pytest.mark.parametrize("group", ALL_GROUPS)
def test_a_damaged_value_is_a_miss_and_then_an_earlier_point_until_it_is_saved_again(instance, tmp_path, group):
    instance().save(10, points=[4, 10])
    damaged = value(tmp_path, group, 9, head=1)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    reader = instance(tp=2)
    assert reader.fetch(10) == (0, 10)
    assert reader.coordinator.counters["pool_failures"] == 1
    assert reader.fetch(10)[0] == 4
    reader.save(10, points=[10])
    assert reader.fetch(10) == (10, 10)


@pytest.mark.parametrize("group", ALL_GROUPS)
def test_a_value_evicted_between_lookup_and_read_is_a_miss(instance, tmp_path, monkeypatch, group):
    instance().save(10, points=[10])
    victim = value(tmp_path, group, 8 + (group == "state"), head=1)
    get = DirectoryStore.get
    monkeypatch.setattr(DirectoryStore, "get", lambda *args: victim.unlink(missing_ok=True) or get(*args))
    assert instance(tp=2).fetch(10)[0] == 0


def test_a_tail_is_evicted_after_later_pages_and_before_those_that_lead_to_it(instance, tmp_path):
    instance().save(12, points=[4, 8])

    def used_at(group, page):
        return [value(tmp_path, group, page, head).stat().st_mtime_ns for head in range(HEADS[group])]

    for point in (4, 8):
        assert max(used_at("full", point)) < min(used_at("window", point - 1) + used_at("state", point - 1))
        assert max(used_at("window", point - 1) + used_at("state", point - 1)) < min(used_at("full", point - 1))


def test_a_hit_does_not_renew_the_tails_of_much_earlier_points(instance, tmp_path):
    instance().save(PAGES, points=[10, PAGES])
    old_tail = value(tmp_path, "state", 9, head=0)
    used_at = old_tail.stat().st_mtime_ns
    assert instance().fetch(PAGES)[0] == PAGES
    assert old_tail.stat().st_mtime_ns == used_at


def test_without_tails_a_load_is_one_job_with_one_lookup(instance, monkeypatch):
    instance(groups=["full"]).save(10, points=[])
    holds = Mock(wraps=DirectoryStore.holds)
    monkeypatch.setattr(DirectoryStore, "holds", lambda *args: holds(*args))
    reader = instance(groups=["full"])
    assert reader.fetch(12) == (10, 0)
    assert (reader.jobs, holds.call_count) == (["LoadPages"], 1)
