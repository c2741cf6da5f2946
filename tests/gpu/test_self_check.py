"""The self-check and tuning, with real graphs."""

import pytest
from support import planted, real_widths
from support.planted import planting
from support.reference import assert_matches, greedy, load, random_prompts

from headrace.cli import main

SMALL = {"device": "cuda", "self_check": None, "max_num_seqs": 8, "num_gpu_blocks_override": 128}


@pytest.fixture(autouse=True)
def empty_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_wrong_kernel_is_replaced_by_default(tiny, caplog):
    folder, model = tiny("qwen3")
    with planting(gqa_attention=planted.wrong_scale), load(folder, **SMALL) as llm:
        assert "The kernel of gqa_attention disagrees" in caplog.text
        assert_matches(model, llm.generate(random_prompts(70, 3), greedy(logprobs=2)))


@pytest.mark.parametrize("family", real_widths.FAMILIES)
@pytest.mark.parametrize("options", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=["bf16", "fp8"])
def test_every_kernel_and_graph_passes_at_real_widths(tmp_path, caplog, family, options):
    real_widths.save(family, tmp_path)
    with load(tmp_path, dtype="bfloat16", **SMALL, **options):
        (verdict,) = tmp_path.glob("headrace/self-check/*")
    assert '"graphs_checked":true' in verdict.read_text()
    assert not [record for record in caplog.records if "self_check" in record.name]


def test_a_tuned_engine_answers_right(tiny, tmp_path):
    folder, model = tiny("qwen3")
    main(["tune", str(folder), "--dtype=float32", "--max-num-seqs=8", "--num-gpu-blocks-override=128"])
    assert list(tmp_path.glob("headrace/tiles/*/*.json"))
    with load(folder, **SMALL) as llm:
        assert_matches(model, llm.generate(random_prompts(70, 3), greedy(logprobs=2)))
