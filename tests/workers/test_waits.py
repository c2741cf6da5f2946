"""What must wait for the device or for other ranks, and on which GPU."""

import socket
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.reference import load

from headrace.backends.platform import Download, Platform
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.messages import Plan
from headrace.runner import group
from headrace.transfer import connector_worker, transports
from headrace.transfer.jobs import Describe
from headrace.wire import ChannelClosed
from headrace.workers import rank
from headrace.workers.protocol import Start


def test_a_reset_waits_for_the_steps_on_the_device(tiny, monkeypatch):
    with load(tiny("llama")[0], kernels="torch") as llm:
        monkeypatch.setattr(Platform, "synchronize", Mock())
        llm.engine.reset()
        Platform.synchronize.assert_called_once()


def test_a_rank_finishes_its_step_before_a_copy_that_follows_a_reset(tiny, monkeypatch):
    calls = Mock()
    monkeypatch.setattr(group, "start_rank", lambda *_: calls.runner)
    monkeypatch.setattr(connector_worker, "ConnectorWorker", lambda *_: calls.connector)
    monkeypatch.setattr(transports, "check_transport", Mock())
    monkeypatch.setattr(rank, "gc", Mock())
    commands = [rank.Execute(0, Plan(masked={0: 0}), []), rank.Reset(), rank.RunJob(0, Describe()), ChannelClosed()]
    worker = Mock(connection=SimpleNamespace(family=socket.AF_UNIX), receive=Mock(side_effect=commands))
    with pytest.raises(ChannelClosed):
        rank._Rank(worker, Start(EngineConfig(model=str(tiny("llama")[0])))).serve()
    order = [name for name, *_ in calls.mock_calls]
    assert order[1:5] == ["runner.execute", "runner.execute().sample", "runner.synchronize", "connector.submit"]


def test_ranks_wait_out_the_slowest_load_on_a_group_without_nccls_timeout(tiny, monkeypatch):
    calls = Mock()
    monkeypatch.setattr(group, "os", SimpleNamespace(environ={}))
    for name in ("dist", "Mesh", "Runner"):
        monkeypatch.setattr(group, name, getattr(calls, name))
    group.start_rank(Checkpoint(EngineConfig(model=str(tiny("llama")[0]), device="cpu")), 0, "", "127.0.0.1")
    assert [name for name, *_ in calls.mock_calls][-2:] == ["Runner", "dist.barrier"]
    assert calls.dist.barrier.call_args.args == (calls.dist.new_group.return_value,)
    assert calls.dist.new_group.call_args.kwargs["timeout"] >= timedelta(hours=12)


def test_a_download_is_awaited_on_its_own_gpu(monkeypatch):
    selected = []

    @contextmanager
    def device(gpu):
        selected.append(gpu)
        yield
        selected.pop()

    waits = []
    monkeypatch.setattr(torch.cuda, "device", device)
    event = SimpleNamespace(device="cuda:3", synchronize=lambda: waits.extend(selected))
    assert Download([torch.ones(1)], event).wait() == [[1]]
    assert waits == ["cuda:3"]
