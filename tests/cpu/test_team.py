import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from support.backends import cpu_kernels, cpu_targets

from headrace.backends import Place, cgroups, create_backend
from headrace.backends.cpu.backend import kernel_table
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.library import PendingLibrary
from headrace.backends.cpu.processors import usable_processors
from headrace.backends.cpu.target import Target, pick_isa


@pytest.fixture
def launcher():
    """More threads than CI has cores, so some are always off theirs."""
    target = Target(pick_isa(), torch.float32)
    launcher = Launcher(target, PendingLibrary(target, processors=2), threads=5)
    yield launcher
    launcher.close()


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("headrace-cpu")}


def take_all_rows(launcher, count):
    table = torch.randn(count, 3)
    out = torch.zeros(count, 3)
    kernel_table(launcher)["take_rows"](table, torch.arange(count, dtype=torch.int32), out=out)
    return torch.equal(out, table)


def test_every_item_is_done_before_a_launch_returns(launcher):
    assert all(take_all_rows(launcher, 1 + launch % 23) for launch in range(3000))


def test_idle_workers_sleep_and_closing_ends_them(launcher):
    others = workers()
    assert take_all_rows(launcher, 100)
    own = workers() - others
    assert len(own) == 4
    deadline = time.monotonic() + 60
    while any(psutil.Process(thread.native_id).status() != psutil.STATUS_SLEEPING for thread in own):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert take_all_rows(launcher, 100)
    launcher.close()
    assert not own & workers()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_does_the_missing_workers_items(launcher):
    assert take_all_rows(launcher, 100)
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(0 if take_all_rows(launcher, 100) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_thread_count_changes_no_bit():
    name = cpu_targets()[0]
    x = torch.randn(130, 600).bfloat16()
    weight = torch.randn(200, 600).bfloat16()
    results = [each.linear(x, each.pack(weight)) for each in (cpu_kernels(name, 1), cpu_kernels(name, 5))]
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, 3),
        ("0::/outside", {"cpu.max": "50000 100000\n"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"}, 4),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"}, 6),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)))
    assert usable_processors() == expected
    try:
        torch.set_num_threads(32)
        backend = create_backend(Place(torch.device("cpu"), sharers=2, local_ranks=2), torch.float32)
        assert backend.launcher.threads == torch.get_num_threads() == max(expected // 2, 1)
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
def test_binding_openmp_threads_does_not_confine_the_team_to_one_core():
    program = """
import os, threading, torch
from headrace.backends import Place, create_backend
backend = create_backend(Place(torch.device("cpu")), torch.float32)
assert backend.launcher.team and len(os.sched_getaffinity(0)) == 1
(worker,) = (thread for thread in threading.enumerate() if thread.name.startswith("headrace-cpu"))
assert len(os.sched_getaffinity(worker.native_id)) >= 2
"""
    if usable_processors() < 2:
        pytest.skip("one processor")
    binding = {"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "false", "OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | binding, check=True)


@pytest.mark.slow
def test_pytorchs_threads_spin_only_briefly():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    program = "from headrace import LLM; import torch"
    shown = subprocess.run(
        [sys.executable, "-c", program],
        env=environment | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert "GOMP_SPINCOUNT = '1000'" in shown.stderr


def test_a_token_outside_the_table_gives_nan_and_reads_nothing():
    kernels = cpu_kernels(cpu_targets()[0])
    table = kernels.pack(torch.ones(5, 8, dtype=kernels.dtype))
    rows = kernels.take_rows(table, torch.tensor([4, 5, -1, 2**30], dtype=torch.int32))
    assert rows[0].eq(1).all() and rows[1:].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("stray, outcome", [("", 0), ("[:-1]", -signal.SIGSEGV)])
def test_the_suites_guard_pages_catch_a_stray_read(stray, outcome):
    program = f"""
import torch
from support.backends import cpu_kernels, cpu_targets
from headrace import ops
weight = torch.ones(24, dtype=torch.bfloat16){stray}.clone()
cpu_kernels(cpu_targets()[0]).rms_norm(torch.ones(1, 24, dtype=torch.bfloat16), ops.Norm(weight, 1e-6))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == outcome


@pytest.mark.slow
def test_ctrl_c_interrupts_generation_and_the_engine_goes_on(tiny):
    program = f"""
import signal
from support.reference import greedy, load, random_prompts
signal.signal(signal.SIGINT, signal.default_int_handler)  # A suite that runs in the background ignores it.
llm = load({str(tiny("llama")[0])!r})
try:
    print("ready", flush=True)
    while True:
        llm.generate(random_prompts(5), greedy(400))
except KeyboardInterrupt:
    print(len(llm.generate(random_prompts(5), greedy(3))[0].outputs[0].token_ids))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "2"}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b"3\n"
    assert process.returncode == 0
