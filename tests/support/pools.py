"""Checks that every back end of the pool must pass."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support import layouts
from support.reference import assert_idle, assert_matches, greedy, random_prompts
from support.servers import wait_until

_seeds = itertools.count(1000)


def start(folder, pool, layout=None, **options):
    """The timeout is long, so that a busy machine is no reason for a miss."""
    return layouts.start(folder, layout or {}, **{"kv_pool": pool, "kv_pool_timeout": 30} | options)


def fresh_prompt(length=40):
    return random_prompts(length, seed=next(_seeds))[0]


def hit(llm, model, prompt):
    """The tokens that came from a cache, for an answer that is checked to be right."""
    outputs = llm.generate(prompt, greedy(3, logprobs=3))
    assert_matches(model, outputs)
    llm.engine.transfers.wait_for_jobs()
    return outputs[0].num_cached_tokens


def counter(llm, name):
    return llm.engine.stats.transfers[f"pool_{name}"]


def check_every_layout_hits_every_other(folder, model, pool, all_layouts, **options):
    """Each reads a prompt from all those before it, and the first then reads one from each."""
    prompts = []
    with start(folder, pool, all_layouts[0], **options) as first:
        assert hit(first, model, original := fresh_prompt()) == 0
        for layout in all_layouts[1:]:
            with start(folder, pool, layout, **options | {"kv_pool_size": 0} if "://" in str(pool) else options) as llm:
                assert [hit(llm, model, prompt) for prompt in (original, *prompts)] == [39] * (1 + len(prompts))
                assert counter(llm, "saved_bytes") == 0
                prompts.append(fresh_prompt())
                assert hit(llm, model, prompts[-1]) == 0
                assert_idle(llm)
        assert [hit(first, model, prompt) for prompt in prompts] == [39] * len(prompts)
        assert counter(first, "hit_tokens") == 39 * len(prompts) and counter(first, "failures") == 0


class MooncakeMaster:
    """Only for use inside a network namespace: Mooncake's clients listen on every interface."""

    PORT = 50051
    URL = f"mooncake://127.0.0.1:{PORT}"

    def start(self):
        program = shutil.which("mooncake_master", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        flags = ["--rpc_address=127.0.0.1", f"--rpc_port={self.PORT}", "--metrics_host=127.0.0.1"]
        self.process = subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(self._listens)
        return self

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.PORT)) == 0
