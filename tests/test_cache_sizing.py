"""A GPU's sizing of its cache, with the real rehearsal on a CPU and only the two memory readings made up."""

import pytest
from support import mtp
from support.reference import assert_matches, greedy, load, random_prompts

from headrace import device

MIB = 2**20


@pytest.fixture
def sized(tmp_path, monkeypatch):
    model, _ = mtp.save("deepseek-v3.2", tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    llm = load(tmp_path, max_num_seqs=5, max_num_batched_tokens=40, max_model_len=30, speculative_config=drafts)
    monkeypatch.setattr(device, "peak_bytes", lambda rehearse: rehearse() and 100 * MIB)

    def pages(spare_bytes):
        monkeypatch.setattr(device, "spare_gpu_bytes", lambda utilization: spare_bytes)
        runner = llm.engine.ranks.runner
        with runner._on_device():
            return runner._gpu_pages() * runner.cache[0].nbytes

    return model, llm, pages


def test_the_cache_gets_what_two_rehearsals_and_the_margin_leave(sized):
    model, llm, cache_bytes = sized
    assert 287 * MIB < cache_bytes(1000 * MIB) <= 288 * MIB
    assert_matches(model, llm.generate(random_prompts(20), greedy(logprobs=2)))


def test_no_room_for_a_cache_is_refused_with_the_remedies(sized):
    with pytest.raises(ValueError, match="raise gpu_memory_utilization"):
        sized[2](700 * MIB)
