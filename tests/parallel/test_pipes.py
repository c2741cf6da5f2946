"""Collectives through pipes, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.parallel import Group
from headrace.parallel.pipes import Pipes

RANKS = 3


def on_every_rank(folder, work):
    barrier = threading.Barrier(RANKS)

    def run(rank):
        return work(rank, Pipes.connect(folder, rank=rank, size=RANKS, barrier=barrier.wait))

    with ThreadPoolExecutor(RANKS) as threads:
        return list(threads.map(run, range(RANKS)))


@pytest.mark.parametrize("width", [1, 50_001], ids=["tiny", "more than a pipe holds"])
def test_each_collective_gives_every_rank_its_result(tmp_path, width):
    inputs = torch.randn(RANKS, RANKS, width).bfloat16()
    total = inputs.float().sum(0).bfloat16()

    def work(rank, pipes):
        group = Group(rank, RANKS, pipes=pipes)
        x = inputs[rank]
        assert torch.equal(group.all_gather(x), inputs.flatten(0, 1))
        assert torch.equal(group.all_to_all(x), inputs[:, rank])
        assert torch.equal(group.reduce_scatter(x), total[rank, None])
        if rank:  # A smaller group shares the same pipes.
            pair = Group(rank - 1, 2, pipes=pipes.among([1, 2]))
            assert torch.equal(pair.all_gather(x), inputs[1:].flatten(0, 1))
        return group.all_reduce(x.clone())

    assert all(torch.equal(result, total) for result in on_every_rank(tmp_path, work))


def test_a_rank_that_is_gone_is_an_error_and_no_wait(tmp_path):
    first, *others = on_every_rank(tmp_path, lambda rank, pipes: pipes)
    others.clear()
    with pytest.raises(ConnectionError):
        first.all_reduce(torch.ones(4))
