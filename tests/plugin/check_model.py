import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from plugin import host
from support.reference import greedy, load, reference_logprobs
from support.tiny_models import VOCAB
from vllm import ModelRegistry

from headrace import vllm_plugin

_rng = random.Random(0)
LONG, OTHER, SINGLE = (_rng.choices(range(VOCAB), k=length) for length in (70, 23, 3))
SHARING = LONG[:32] + OTHER
_PAGES = [9, 3, 30, 4, 12, 0], [7, 8, 0, 0, 0, 0], [5, 0, 0, 0, 0, 0], [9, 3, 21, 22, 0, 0]
_REQUESTS = list(zip((LONG, OTHER, SINGLE, SHARING), _PAGES))
# (request, start, end): prefills, chunks, a one-token prompt behind them, a prefix hit, and decodes.
SCHEDULE = [
    [(0, 0, 37), (1, 0, 20)],
    [(1, 20, 21), (0, 37, 68), (2, 0, 1)],
    [(0, 68, 69), (1, 21, 22), (2, 1, 2), (3, 32, 54)],
    [(3, 54, 55), (2, 2, 3), (1, 22, 23), (0, 69, 70)],
]


@pytest.fixture(scope="module", autouse=True)
def one_rank(tiny, tmp_path_factory):
    host.join_ranks(host.configure(tiny("llama")[0]), 0, tmp_path_factory.mktemp("ranks"))


def run_schedule(worker, schedule=SCHEDULE):
    steps = ([(_REQUESTS[at][0], start, end, _REQUESTS[at][1]) for at, start, end in step] for step in schedule)
    return torch.cat([part for padding, step in enumerate(steps) for part in worker.step(step, padding)])


def expected(model, schedule=SCHEDULE):
    wholes = [reference_logprobs(model, tokens) for tokens, _ in _REQUESTS]
    return torch.cat([wholes[at][start:end] for step in schedule for at, start, end in step])


@pytest.mark.parametrize(
    "family",
    ["llama3", "qwen3-moe", "granite-moe", "minimax-m2", "glm-4.5", "deepseek-v2-lite", "deepseek-v3.2", "glm-5"],
)
def test_logprobs_match_transformers_on_vllms_cache(tiny, family):
    folder, model = tiny(family)
    torch.testing.assert_close(run_schedule(host.Worker(host.configure(folder))), expected(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
@pytest.mark.parametrize("option", ["quantization", "kv_cache_dtype"])
def test_fp8_gives_the_logprobs_that_it_gives_in_our_engine(tiny, family, option):
    folder, options = tiny(family)[0], {option: "fp8", "dtype": "float16"}
    workers = (host.Worker(host.configure(folder, **arguments)) for arguments in (options, {"dtype": "float16"}))
    inside, unrounded = (run_schedule(worker, [[(0, 0, 70)]])[range(69), LONG[1:]] for worker in workers)
    with load(folder, **options) as llm:
        (output,) = llm.generate([{"prompt_token_ids": LONG}], greedy(1, prompt_logprobs=0))
    ours = torch.tensor([entries[token].logprob for token, entries in zip(LONG[1:], output.prompt_logprobs[1:])])
    assert (inside - ours).abs().max() < 0.01 < (inside - unrounded).abs().max()


def test_vllms_16_bit_default_does_not_reach_the_rope_table(tiny):
    configs = (host.configure(tiny("qwen3")[0], dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert torch.equal(*(host.Worker(config).model._decoder.sublayers[0].spec.rope for config in configs))


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3"])
def test_metadata_kept_from_a_capture_follows_vllms_buffers(tiny, family, monkeypatch):
    """With the kernels, in the interpreter. A replay has the captured addresses and shapes, and fewer requests."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    folder, model = tiny(family)
    worker = host.Worker(host.configure(folder), profile=False)
    prompts, decodes = [(1, 0, 17), (2, 0, 1)], [(2, 1, 2), (1, 17, 18)]
    torch.testing.assert_close(run_schedule(worker, [prompts]), expected(model, [prompts]), atol=1e-3, rtol=0)
    buffers = host.common_metadata([0] * 3, [1] * 3, [[0] * 6] * 3)
    captured = worker.metadata(buffers, for_capture=True)
    later = host.common_metadata([1, 17], [1, 1], [_PAGES[2], _PAGES[1]], padding=1)
    for name in ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"):
        getattr(buffers, name).copy_(getattr(later, name))
    replayed = worker.forward(captured, torch.tensor([SINGLE[1], OTHER[17], 0], dtype=torch.int32), later.positions)
    torch.testing.assert_close(replayed[:2], expected(model, [decodes]), atol=1e-3, rtol=0)
    assert all(layer.kv_cache[0].isnan().all() for layer in worker.model.caches), "padding wrote to the null page"


def run_rank(rank, cases, rendezvous):
    configs = [host.configure(folder, tensor_parallel_size=2, **arguments) for folder, arguments in cases]
    host.join_ranks(configs[0], rank, rendezvous)
    return [run_schedule(host.Worker(config)).numpy() for config in configs]


def test_two_tensor_ranks_both_get_the_whole_logits(tiny, tmp_path):
    cases = {"llama3": {}, "deepseek-v3": {}, "qwen3-moe": {"enable_expert_parallel": True}}
    folders = [(tiny(family)[0], arguments) for family, arguments in cases.items()]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as ranks:
        for results in ranks.map(run_rank, range(2), [folders] * 2, [tmp_path] * 2):
            for family, logprobs in zip(cases, results, strict=True):
                torch.testing.assert_close(torch.from_numpy(logprobs), expected(tiny(family)[1]), atol=1e-3, rtol=0)


def test_the_entry_point_adds_one_architecture_and_changes_no_other(tiny):
    assert vllm_plugin.ARCHITECTURE in ModelRegistry.get_supported_archs(), "vLLM did not find the entry point"
    before = dict(ModelRegistry.models)
    vllm_plugin.register()
    assert ModelRegistry.models == before
    assert [name for name, model in before.items() if "headrace" in repr(model)] == [vllm_plugin.ARCHITECTURE]


def test_dummy_weights_need_only_the_configuration(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("qwen3")[0] / "config.json").read_bytes())
    assert run_schedule(host.Worker(host.configure(tmp_path, load_format="dummy"))).isfinite().all()


@pytest.mark.parametrize("family, cause", [("mistral-window", "a sliding_window of 13"), ("gemma3", "Gemma3")])
def test_a_model_with_a_window_is_left_to_vllm(tiny, family, cause):
    with pytest.raises(ValueError, match=f"Headrace does not support {cause}"):
        host.Worker(host.configure(tiny(family)[0]))


def test_a_checkpoint_with_a_vision_model_is_left_to_vllm(tiny, tmp_path):
    text_config = json.loads((tiny("deepseek-v3")[0] / "config.json").read_text())
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text_config}))
    with pytest.raises(ValueError, match="Headrace does not support a checkpoint with a vision model"):
        host.Worker(host.configure(tmp_path))


def test_deepseeks_own_tokenizer_must_be_named(tiny):
    config = host.configure(tiny("deepseek-v3.2")[0])
    config.model_config.skip_tokenizer_init = False
    with pytest.raises(ValueError, match="--tokenizer-mode deepseek_v32"):
        host.Worker(config)
    config.model_config.tokenizer_mode = "deepseek_v32"
    assert host.Worker(config).model.caches


def test_a_second_loading_is_refused_and_not_ignored(tiny):
    with pytest.raises(ValueError, match="reloading weights"):
        host.Worker(host.configure(tiny("llama")[0])).model.load_weights([])


@pytest.mark.parametrize(
    "arguments",
    [
        {"kv_cache_dtype_skip_layers": ["0"]},
        {"enable_prompt_embeds": True},
        {"cpu_offload_gb": 1},
        {"download_dir": "elsewhere"},
        {"attention_backend": "TRITON_ATTN"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        {"hf_overrides": host.CHOSEN | {"rms_norm_eps": 0.1}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_would_be_ignored_is_refused_by_name(tiny, arguments):
    config = host.configure(tiny("llama")[0], **arguments)
    with pytest.raises(ValueError, match=f"Headrace does not support .*{next(iter(arguments))}"):
        host.Worker(config)


@pytest.mark.parametrize(("option", "value"), [("load_format", "pt"), ("kv_cache_dtype", "fp8_e5m2")])
def test_a_value_that_our_engine_lacks_is_refused_by_name(tiny, option, value):
    with pytest.raises(ValueError, match=f"{value}.*{option}"):
        host.Worker(host.configure(tiny("llama")[0], **{option: value}))


def test_breakable_graphs_are_refused_since_they_would_capture_one_batchs_lengths(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    with pytest.raises(ValueError, match="does not support VLLM_USE_BREAKABLE_CUDAGRAPH"):
        host.Worker(host.configure(tiny("llama")[0]))
