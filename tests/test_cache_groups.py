"""Sliding windows and recurrent state in a whole engine, against transformers."""

import re

import pytest
import torch
from support.reference import (
    CRAMPED,
    assert_idle,
    assert_matches,
    greedy,
    load,
    poison_cache,
    random_prompts,
    tokens_of,
)

from headrace.errors import UserError
from headrace.kv_cache.field import CacheField
from headrace.kv_cache.layout import CacheLayout, Workload
from headrace.runner.profile import CacheProfile

MIB = 2**20
each_kind = pytest.mark.parametrize("family", ["mistral-window", "gemma3", "qwen3-next"])


def prompt_of(tokens):
    return {"prompt_token_ids": tokens}


@each_kind
def test_hits_that_end_inside_a_window_or_between_saved_states(tiny, family, monkeypatch):
    monkeypatch.setattr("headrace.scheduler.state_group.CHECKPOINT_TOKENS", 30)
    folder, model = tiny(family)
    llm = load(folder, block_size=5, max_num_batched_tokens=47, num_gpu_blocks_override=4000)
    poison_cache(llm)
    (prompt,) = random_prompts(103)
    (first,) = llm.generate([prompt], greedy(40))
    turn = prompt["prompt_token_ids"] + first.outputs[0].token_ids
    cached = []
    for shared in (7, 44, 103, 131, 143):
        outputs = llm.generate([prompt_of([*turn[:shared], 1, 1, 2])], greedy(4, logprobs=3))
        assert_matches(model, outputs)
        cached.append(outputs[0].num_cached_tokens)
    assert cached == ([0, 30, 90, 120, 120] if family == "qwen3-next" else [5, 40, 100, 130, 140])
    assert_idle(llm)


@each_kind
@pytest.mark.parametrize("in_flight", [1, 2])
def test_drafts_are_rolled_back(tiny, family, in_flight):
    folder, _ = tiny(family)
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = load(folder, block_size=4, num_gpu_blocks_override=4000, speculative_config=speculation)
    llm.engine.max_in_flight = in_flight
    poison_cache(llm)
    params = greedy(40, logprobs=2, allowed_token_ids=[4, 5])  # Drafts are then often right, and often wrong.
    prompts = [prompt_of([4, 5, 5, 4] * 3), prompt_of([5, 4, 4])]
    outputs = llm.generate(prompts, params)
    stats = llm.engine.stats
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    plain = load(folder).generate(prompts, params)
    assert tokens_of(outputs) == tokens_of(plain)
    for output, expected in zip(outputs, plain):
        assert output.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)
    assert_idle(llm)


@pytest.mark.slow
@each_kind
def test_the_self_check_finds_no_fault(tiny, family, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr("headrace.runner.self_check.check.user_cache", lambda name: tmp_path)
    folder, model = tiny(family)
    speculation = {"method": "ngram", "num_speculative_tokens": 2}
    llm = load(folder, self_check=True, speculative_config=speculation, **CRAMPED)
    (verdict,) = tmp_path.glob("*.json")
    assert '"graphs_checked":true' in verdict.read_text().replace(" ", "")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert_matches(model, llm.generate(random_prompts(40), greedy(logprobs=1)))


@pytest.mark.parametrize("family, cause", [("gemma3", "sliding window of 13"), ("qwen3-next", "recurrent state")])
def test_context_parallelism_is_refused_by_name(tiny, family, cause):
    folder, _ = tiny(family)
    with pytest.raises(UserError, match=f"context parallelism does not support (its )?{cause}"):
        load(folder, prefill_context_parallel_size=2)


def test_a_window_that_never_slides_is_full_attention(tiny):
    folder, _ = tiny("mistral-window")
    assert list(load(folder, max_model_len=13).engine.ranks.runner.caches) == ["full"]
    assert list(load(folder, max_model_len=14).engine.ranks.runner.caches) == ["window"]


def hybrid_layout(**limits):
    """A page takes 128 KiB, and a state 1 MiB."""
    fields = [CacheField(2, 512), CacheField(4, 2**16, torch.float32, group="state")]
    workload = Workload(**{"max_len": 4096, "max_seqs": 256, "max_tokens": 8192} | limits)
    return CacheLayout(fields, workload, dtype=torch.bfloat16, page_size=64)


@pytest.mark.parametrize("mib", [64, 1000, 100_000])
def test_groups_share_the_memory_and_the_full_one_gets_at_least_half(mib):
    layout = hybrid_layout()
    room = mib * MIB
    sizes = layout.sizes_within(room)
    assert layout.total_bytes(sizes) == room
    assert sizes["full"] * layout.page_bytes["full"] >= room // 2
    assert sizes["state"] == min(mib // 2, 4 * 256)


@pytest.mark.parametrize(
    "limits, sizes",
    [
        ({"max_len": 40_960}, {"full": 400, "state": 50}),
        ({"max_len": 40_960, "is_max_len_given": True}, {"full": 640, "state": 20}),
        ({"max_len": 99_999, "is_max_len_given": True}, {"full": 736, "state": 8}),
        ({"max_len": 256}, {"full": 160, "state": 80}),
        ({"max_seqs": 10, "prefix_caching": False}, {"full": 640, "state": 20}),
        ({"max_seqs": 2, "max_drafts": 12}, {"full": 608, "state": 24}),
    ],
)
def test_the_shares_follow_what_the_engine_can_use(limits, sizes):
    assert hybrid_layout(**limits).sizes_within(100 * MIB) == sizes


def test_a_short_window_leaves_most_of_a_small_cache_to_the_context():
    fields = [CacheField(2, 512), CacheField(2, 512, group="window", window=128)]
    workload = Workload(max_len=131_072, max_seqs=256, max_tokens=8192)
    layout = CacheLayout(fields, workload, dtype=torch.bfloat16, page_size=64)
    assert layout.sizes_within(2816 * layout.page_bytes["full"]) == {"full": 2048, "window": 768}


def test_too_little_room_for_the_least_states_never_leaves_a_context_of_one_page(tiny):
    runner = load(tiny("qwen3-next")[0], kernels="torch", block_size=1).engine.ranks.runner
    profile = CacheProfile(runner)
    assert profile.group_sizes(20, on_cpu=True) == {"full": 11, "state": 8}
    with pytest.raises(UserError, match="too little GPU memory is left for the cache"):
        profile.group_sizes(20, on_cpu=False)


@pytest.mark.parametrize(
    "family, cache",
    [
        ("mistral-window", "400 sliding-window tokens"),
        ("gemma3", "400 tokens and [0-9]+ sliding-window tokens"),
        ("qwen3-next", "400 tokens and [0-9]+ recurrent states"),
    ],
)
def test_the_start_up_line_names_each_group(tiny, family, cache):
    engine = load(tiny(family)[0], kernels="torch", block_size=4, num_gpu_blocks_override=100).engine
    assert re.search(f"a cache of {cache}, a context", engine.describe())
    assert engine.num_pages == 100
