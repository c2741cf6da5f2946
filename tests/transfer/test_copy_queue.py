"""How a job ends when its batches end out of order."""

import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import Unit
from headrace.transfer import copy_queue
from headrace.transfer.copy_queue import CopyQueue, Moved

UNITS = 7


@pytest.fixture
def queue(monkeypatch):
    """Its batches have two units of one byte."""
    monkeypatch.setattr(copy_queue, "_BATCH_UNITS", 2)
    with closing(CopyQueue(gpu=None, new_buffer=lambda: np.ones(2, np.uint8))) as queue:
        yield queue


@pytest.mark.parametrize("first_moves, expected", [(2, Moved(4, "OSError: no route")), (1, Moved(1)), (0, Moved(0))])
def test_a_job_ends_at_its_first_unit_that_did_not_move_whichever_batch_ends_first(queue, first_moves, expected):
    third_has_begun = threading.Event()

    def move_batch(batch, rows, gate):
        if batch.start == 0:
            third_has_begun.wait()
            return first_moves
        if batch.start == 4:
            third_has_begun.set()
            raise OSError("no route")
        return len(rows)

    cache = CacheBytes(torch.zeros(UNITS, 1, 1, dtype=torch.uint8))
    assert queue.move(cache, UNITS, move_batch, timeout=60) == expected


def test_a_batch_that_stalls_ends_the_job_and_writes_nothing_later(queue):
    memory = torch.zeros(UNITS, 1, 1, dtype=torch.uint8)
    thaw = threading.Event()

    def move_batch(batch, rows, gate):
        if batch.start == 0:
            thaw.wait()
        gate.write([Unit(row, 0, row) for row in range(UNITS)[batch]], rows)
        return len(rows)

    moved = queue.move(CacheBytes(memory), UNITS, move_batch, timeout=0.05)
    at_the_end = memory.clone()
    thaw.set()
    queue._threads.shutdown()
    assert moved == Moved(0, "the copy stalled, or was slower than computing")
    assert torch.equal(memory, at_the_end)
