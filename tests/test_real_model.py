import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import REAL_EXPERT_MODEL, REAL_MODEL
from support.reference import assert_idle, assert_matches, greedy, reference_logprobs

from headrace import LLM, SamplingParams

pytestmark = pytest.mark.slow

PASSAGE = (Path(__file__).parents[1] / "benchmarks" / "mill.txt").read_text()[:1200]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm():
    with LLM(REAL_MODEL, dtype="float32", device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


def headrace(*args, stdin=""):
    command, env = [sys.executable, "-m", "headrace", *args], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=env, timeout=300)


@pytest.mark.parametrize(
    "options", [{}, {"block_size": 5, "max_num_batched_tokens": 19, "num_gpu_blocks_override": 11}]
)
def test_logprobs_match_transformers(reference, options):
    prompts = ["A headrace carries water to the wheel of a mill. " * 2, "def fibonacci(n):", "Bonjour"]
    with LLM(REAL_MODEL, dtype="float32", device="cpu", **options) as llm:
        assert_matches(reference, llm.generate(prompts, greedy(14, logprobs=5, prompt_logprobs=1)))
        assert (llm.engine.stats.preemptions > 0) == bool(options)


def errors_against(model, output):
    """Of the logprob of each token in a prompt and its answer."""
    (choice,) = output.outputs
    tokens = output.prompt_token_ids + choice.token_ids
    reported = [
        entries[token].logprob for token, entries in zip(tokens[1:], output.prompt_logprobs[1:] + choice.logprobs)
    ]
    exact = reference_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    return (torch.tensor(reported) - exact).abs()


def test_the_default_dtype_agrees_with_transformers(reference):
    with LLM(REAL_MODEL, device="cpu") as llm:
        assert "bfloat16" in llm.engine.ranks.capacity.description
        (output,) = llm.generate(PASSAGE, greedy(24, logprobs=0, prompt_logprobs=0))
    errors = errors_against(reference, output)
    assert errors.mean() < 0.06 and errors.max() < 0.4


def test_chat_equals_transformers_and_its_own_stream(llm, reference):
    params, tokenizer = SamplingParams(temperature=0, max_tokens=40), llm.get_tokenizer()
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
    (output,) = llm.chat(QUESTION, params)
    answer = output.outputs[0]
    assert output.prompt_token_ids + answer.token_ids == expected
    assert "Paris" in answer.text and answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert "".join(llm.stream_chat(QUESTION, params)) == answer.text


def test_a_stop_string_ends_the_sequence(llm):
    (answer,) = llm.chat(QUESTION, greedy(50, stop="nce is Par", logprobs=0))[0].outputs
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (
        "The capital of Fra",
        "stop",
        "nce is Par",
    )
    assert len(answer.token_ids) == len(answer.logprobs) == 6
    assert_idle(llm)


def test_closing_a_stream_frees_its_pages(llm):
    stream = llm.stream_chat(QUESTION, greedy(1000))
    next(stream)
    with pytest.raises(RuntimeError, match="already generating"):
        llm.generate("Hello")
    stream.close()
    assert_idle(llm)


def test_template_syntax_in_a_message_stays_text(llm):
    parts = [{"type": "text", "text": "{{ 6 * 7 }}"}, {"type": "text", "text": "{% raw %}"}]
    assert "{{ 6 * 7 }}\n{% raw %}" in llm.chat([{"role": "user", "content": parts}], greedy(1))[0].prompt


@pytest.mark.parametrize(
    "messages, options, cause",
    [
        ([], {}, "at least one message"),
        ([{"content": "hi"}], {}, "role"),
        ([{"role": "user"}], {}, "needs content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([{"role": "user", "content": "\ud800"}], {}, "lone surrogate"),
        ([{"role": "user", "content": "x" * 5_000_000}], {}, "cannot fit"),
        (QUESTION, {"chat_template_kwargs": {"tokenize": True}}, "may not set tokenize"),
        (QUESTION, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused_by_its_cause(llm, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        llm.chat(messages, **options)


@pytest.mark.parametrize("model", [[], [REAL_EXPERT_MODEL]])
def test_chat_command_answers_a_prompt(model):
    result = headrace("chat", *model, "--prompt", QUESTION[0]["content"], "--temperature", "0", "--max-tokens", "12")
    assert result.returncode == 0 and "Paris" in result.stdout


def test_the_real_expert_model_matches_transformers():
    with LLM(REAL_EXPERT_MODEL, dtype="float32", device="cpu", max_num_batched_tokens=50) as llm:
        outputs = llm.chat(QUESTION, greedy(8, logprobs=5, prompt_logprobs=0))
    with LLM(REAL_EXPERT_MODEL, device="cpu") as llm:
        (in_bf16,) = llm.generate(PASSAGE[:400], greedy(8, logprobs=0, prompt_logprobs=0))
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_EXPERT_MODEL, dtype=torch.float32)
    assert_matches(model, outputs)
    assert errors_against(model, in_bf16).mean() < 0.1  # transformers' own bf16 is off by 0.04.


def test_interactive_chat_remembers_earlier_turns():
    result = headrace("chat", "--temperature", "0", "--max-tokens", "14", stdin="My name is Ada.\n\nWhat is my name?\n")
    assert result.returncode == 0 and "Ada" in result.stdout.splitlines()[-1]


def test_bench_command_prints_figures_and_skips_what_does_not_fit(tiny):
    result = headrace("bench", str(tiny("llama")[0]), "--only", "decode_b1,prefill_8k")
    assert '"decode_b1": ' in result.stdout and '"prefill_8k": null' in result.stdout
    assert "skipped prefill_8k" in result.stderr


def test_a_command_error_is_one_line(tmp_path):
    result = headrace("chat", str(tmp_path))
    assert result.returncode == 1 and result.stderr.startswith("headrace: cannot read config.json")
