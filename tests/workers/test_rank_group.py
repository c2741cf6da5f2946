"""What the rank processes listen on, and how they end."""

import signal
import subprocess
import sys

import psutil
import pytest
from support import tiny_models
from support.layouts import start
from support.namespaces import in_namespace
from support.reference import assert_matches, greedy, random_prompts
from support.servers import Server, has_ended, wait_until

pytestmark = pytest.mark.slow

MACHINES = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "10.99.0.1", "rank_timeout": 5}


def ranks_under(process):
    ranks = [
        child
        for child in process.children(recursive=True)
        if not has_ended(child) and "run_rank" in str(child.cmdline())
    ]
    return sorted(ranks, key=lambda rank: (rank.create_time(), rank.pid))


@pytest.mark.parametrize(
    "fault, cause", [(signal.SIGKILL, "rank 1 was killed by SIGKILL"), (signal.SIGSTOP, "rank 1 is frozen")]
)
def test_a_failed_rank_fails_the_request_and_ends_the_group(tiny, fault, cause):
    with start(tiny("llama")[0], {"tp": 2}, rank_timeout=5) as llm:
        ranks, step = ranks_under(psutil.Process()), llm.engine.step
        listening = {c.laddr.ip for p in ranks for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        assert len(ranks) == 2 and listening == {"127.0.0.1"}

        def step_then_fault():
            llm.engine.step, updates = step, step()
            ranks[1].send_signal(fault)
            return updates

        llm.engine.step = step_then_fault
        for _ in range(2):
            with pytest.raises(RuntimeError, match=cause):
                llm.generate(random_prompts(5), greedy(50))
        assert all(map(has_ended, ranks))


def test_a_ranks_error_at_start_up_is_the_users_error(tiny, tmp_path):
    tiny_models.save("llama", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"intermediate_size": 88', '"intermediate_size": 80'))
    with pytest.raises(ValueError, match=r"gate_proj.weight has shape \[88, 72\]"):
        start(tmp_path, {"tp": 2})
    assert not ranks_under(psutil.Process())


def test_an_idle_server_exits_with_the_cause_when_a_rank_dies(tiny):
    with Server(
        tiny("qwen3-moe")[0], "--skip-tokenizer-init", "--data-parallel-size=2", "--enable-expert-parallel"
    ) as server:
        assert server.ready().json("/v1/completions", {"prompt": [5, 6], "max_tokens": 3})["choices"]
        ranks = ranks_under(server.front)
        ranks[0].kill()
        assert server.process.wait(60) == 1 and "rank 0 was killed by SIGKILL" in server.log
        wait_until(lambda: all(map(has_ended, ranks)))


def test_two_machines(tmp_path):
    in_namespace("workers.test_rank_group:two_machines", tmp_path)


def two_machines(folder):
    model = tiny_models.save("deepseek-v3.2", folder)
    script = f"from headrace import LLM; LLM('any', node_rank=1, decode_context_parallel_size=2, **{MACHINES})"
    wait_for_link = "echo; until ip link show far >/dev/null 2>&1; do sleep 0.1; done"
    configure = "ip address add 10.99.0.2/24 dev far && ip link set far up && ip link set lo up"
    # The second machine joins twice: for a group that closes, and for one that is cut in two.
    shell = f'{wait_for_link}; {configure} && "$0" -c "$1" && exec "$0" -c "$1"'
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    far = subprocess.Popen(["unshare", "--net", "sh", "-c", shell, sys.executable, script], **pipes)
    far.stdout.readline()
    link = f"ip link add near type veth peer name far netns {far.pid}"
    subprocess.run(f"{link} && ip address add 10.99.0.1/24 dev near && ip link set near up", shell=True, check=True)

    with start(folder, {"dcp": 2}, **MACHINES) as llm:
        assert len(ranks_under(psutil.Process(far.pid))) == 1
        assert_matches(model, llm.generate(random_prompts(30, 2), greedy(5, logprobs=2)))
    with start(folder, {"dcp": 2}, **MACHINES) as llm:
        subprocess.run(["ip", "link", "set", "near", "down"], check=True)
        with pytest.raises(RuntimeError, match="rank 1"):
            llm.generate(random_prompts(30), greedy())
    assert far.wait(60) == 1 and "lost machine 0" in far.stderr.read()
    assert not ranks_under(psutil.Process())
