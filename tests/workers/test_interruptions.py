"""An `LLM` under Ctrl-C, Ctrl-Z, a fork and an early exit."""

import multiprocessing
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support.reference import assert_idle, greedy, load, random_prompts, tokens_of
from support.servers import ONE_THREAD

import headrace
from headrace import StructuredOutputsParams

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
PACKAGE = Path(headrace.__file__).parent
INTERRUPTED = tuple(str(PACKAGE / part) for part in ("llm.py", "engine/core.py", "workers", "transfer"))


@pytest.fixture(scope="module")
def llm(chat_model, tmp_path_factory):
    """Two ranks with two steps in flight, and a pool."""
    with load(
        chat_model[0],
        skip_tokenizer_init=False,
        tensor_parallel_size=2,
        kv_pool=tmp_path_factory.mktemp("pool"),
        block_size=4,
        max_model_len=128,
        num_gpu_blocks_override=64,
    ) as started:
        started.engine.max_in_flight = 2
        yield started


@contextmanager
def interrupting_at_a_new_place(places):
    """Python runs signal handlers as a function starts, and as a built-in returns."""

    def profile(frame, event, _):
        place = frame.f_code, frame.f_lasti, event
        is_ours = frame.f_code.co_filename.startswith(INTERRUPTED)
        # A generator expression is also entered by its finalizer, which would swallow the interrupt.
        is_ours &= frame.f_code.co_name != "<genexpr>"
        if event in ("call", "c_return") and is_ours and place not in places:
            places.add(place)
            raise KeyboardInterrupt  # This also removes the profiler.

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_ctrl_c_at_any_place_leaves_the_ranks_in_step(llm):
    prompts = random_prompts(9, 5)
    params = [greedy(2, structured_outputs=StructuredOutputsParams(regex="[a-e]{9}"), ignore_eos=False), greedy(3)]
    expected = tokens_of(llm.generate(prompts, params))
    places = set()
    outputs = None
    while outputs is None:
        try:
            with interrupting_at_a_new_place(places):
                outputs = llm.generate(prompts, params, use_tqdm=False)
        except KeyboardInterrupt:
            assert tokens_of(llm.generate(prompts[1], params[1], use_tqdm=False)) == expected[1:]
    assert len(places) > 50 and tokens_of(outputs) == expected
    assert_idle(llm)


def test_a_stream_that_is_closed_frees_its_pages_and_one_that_is_open_keeps_the_llm(llm):
    stream = llm.stream_chat(HELLO, greedy(80))
    next(stream)
    with pytest.raises(RuntimeError, match="already generating"):
        llm.generate("a")
    stream.close()
    assert_idle(llm)


def test_a_fork_is_refused_and_leaves_its_parents_llm_alone(llm, chat_model):
    def in_the_fork():
        for use in (lambda: llm.generate("a"), lambda: next(stream), lambda: load(chat_model[0])):
            with pytest.raises(RuntimeError, match=r'forked.*"spawn"'):
                use()
        llm.close()

    stream = llm.stream_chat(HELLO, greedy(20))
    text = next(stream)
    fork = multiprocessing.get_context("fork").Process(target=in_the_fork, daemon=True)
    fork.start()
    fork.join(120)
    assert fork.exitcode == 0
    assert text + "".join(stream) == llm.chat(HELLO, greedy(20))[0].outputs[0].text


def test_ranks_agree_on_unseeded_noise(llm):
    """A rank that sampled another token would go on to compute other logprobs."""
    (output,) = llm.generate("abc", greedy(12, temperature=1.0, logprobs=0))
    sampled = output.outputs[0]
    tokens = output.prompt_token_ids + sampled.token_ids
    (scored,) = llm.generate({"prompt_token_ids": tokens}, greedy(1, prompt_logprobs=0))
    for token, made, read in zip(sampled.token_ids, sampled.logprobs, scored.prompt_logprobs[-12:]):
        assert made[token].logprob == pytest.approx(read[token].logprob, abs=1e-3)


SCRIPT = """
import sys
from headrace import LLM, SamplingParams

def half_read(llm):
    stream = llm.stream_chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=99, ignore_eos=True))
    for _ in range(10):
        next(stream)
    return stream

options = {"kv_pool": sys.argv[2], "block_size": 4, "max_model_len": 256, "device": "cpu"}
with LLM(sys.argv[1], tensor_parallel_size=2, rank_timeout=5, **options) as llm:
    input("ready\\n")
    dropped_after_close = half_read(llm)
del dropped_after_close
open_at_exit = half_read(LLM(sys.argv[1], **options))
"""


def test_a_script_outlasts_ctrl_z_and_exits_with_its_streams_half_read(chat_model, tmp_path):
    command = [sys.executable, "-c", SCRIPT, chat_model[0], tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    script = subprocess.Popen(command, env=ONE_THREAD, text=True, **pipes)
    try:
        assert script.stdout.readline() == "ready\n"
        family = [psutil.Process(script.pid), *psutil.Process(script.pid).children()]
        for process in family:
            process.send_signal(signal.SIGSTOP)
        time.sleep(5.5)
        for process in family:  # The supervisor wakes first, and finds no heartbeat.
            process.send_signal(signal.SIGCONT)
            time.sleep(0.1)
        _, log = script.communicate("\n", timeout=180)
        assert script.returncode == 0 and "Traceback" not in log, log
    finally:
        script.kill()


def test_a_stream_says_that_its_llm_has_closed(chat_model):
    with load(chat_model[0], skip_tokenizer_init=False, max_model_len=128) as llm:
        stream = llm.stream_chat(HELLO, greedy(80))
        next(stream)
    with pytest.raises(RuntimeError, match="closed before the answer ended"):
        next(stream)
