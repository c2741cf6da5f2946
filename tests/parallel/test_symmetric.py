"""Small all-reduces in symmetric memory. PyTorch's own schemas check the calls, and stand-ins do the sums.

This rank's one peer is imagined, and holds the same values.
"""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory
from torch.testing._internal.distributed.fake_pg import FakeStore

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.parallel import Mesh, symmetric
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner
from headrace.runner.profile import heaviest_plans

CPU = torch.device("cpu")


@pytest.fixture
def plain(monkeypatch):
    """A mesh of two tensor ranks, and a count of its sums by kind."""
    calls = Counter()

    def all_reduce(x, group):
        calls["plain"] += 1
        x.mul_(2)

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(symmetric, "ONE_SHOT_BYTES", 2**10)
    monkeypatch.setattr(symmetric, "MAX_BYTES", 2**14)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield Mesh.connect(ParallelConfig(tp=2)), calls
    dist.destroy_process_group()


@pytest.fixture
def switch(plain, monkeypatch):
    """Joins the ranks. Its `error` is added to the larger sums."""
    _, calls = plain
    switch = SimpleNamespace(multicast_ptr=1, error=0)

    def one_shot(shared, x, reduction, group_name, out):
        calls["one shot"] += 1
        return out.copy_(2 * shared.copy_(x))

    def two_shot(shared, reduction, group_name, out):
        calls["two shot"] += 1
        return out.copy_(2 * shared + switch.error)

    monkeypatch.setattr(_symmetric_memory, "empty", torch.empty)
    monkeypatch.setattr(_symmetric_memory, "rendezvous", lambda *_: switch)
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("one_shot_all_reduce_copy_out", one_shot, "CPU")
        library.impl("two_shot_all_reduce_out", two_shot, "CPU")
        yield switch


@pytest.mark.parametrize(
    "values, dtype, kind",
    [
        (512, torch.bfloat16, "one shot"),
        (512, torch.float32, "two shot"),
        (8200, torch.bfloat16, "plain"),
        (512, torch.float16, "plain"),
        (3, torch.bfloat16, "plain"),
    ],
)
def test_each_sum_takes_a_path_that_can_do_it(plain, switch, values, dtype, kind):
    mesh, calls = plain
    mesh = mesh.with_symmetric_memory(CPU, local_ranks=2)
    calls.clear()
    x = torch.randn(1, values).to(dtype)
    assert torch.equal(mesh.tp.all_reduce(x.clone()), 2 * x)
    assert calls == {kind: 1}


def test_no_all_reduce_of_a_decode_is_left_to_nccl(plain, switch, tiny):
    mesh, calls = plain
    options = EngineConfig(model=str(tiny("llama")[0]), device="cpu", kernels="torch", skip_tokenizer_init=True)
    runner = Runner(Checkpoint(options), mesh.with_symmetric_memory(CPU, local_ranks=2))
    calls.clear()
    runner.execute(heaviest_plans(1, max_seqs=1, max_len=8, page_size=64)[0])
    assert calls == {"one shot": 5}  # the embedding, and two for each layer


@pytest.mark.parametrize("fault, cause", [({"error": 1}, "sums differ"), ({"multicast_ptr": 0}, "no NVSwitch")])
def test_it_is_dropped_with_a_log_line_if_it_fails(plain, switch, caplog, fault, cause):
    mesh, _ = plain
    vars(switch).update(fault)
    assert mesh.with_symmetric_memory(CPU, local_ranks=2) is mesh
    assert cause in caplog.text


def test_it_is_dropped_where_pytorch_has_none(plain, caplog):
    mesh, _ = plain
    assert mesh.with_symmetric_memory(CPU, local_ranks=2) is mesh
    assert "Small all-reduces use NCCL" in caplog.text


def test_it_is_dropped_if_a_peer_fails_or_is_on_another_machine(plain, switch, monkeypatch):
    mesh, calls = plain
    assert mesh.with_symmetric_memory(CPU, local_ranks=1) is mesh
    monkeypatch.setattr(dist, "all_reduce", lambda failures, group: failures.add_(1))
    assert mesh.with_symmetric_memory(CPU, local_ranks=2) is mesh
    assert not calls
