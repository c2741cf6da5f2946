"""`headrace serve --dry-run`, on a folder that has no weights."""

import json
import re

import pytest

from headrace import cli

HIDDEN, MLP, LAYERS, VOCAB, KV_WIDTH = 4096, 14_336, 8, 128_256, 1024
MATRIX_BYTES = 2 * (2 * VOCAB * HIDDEN + LAYERS * HIDDEN * (3 * MLP + 2 * HIDDEN + 2 * KV_WIDTH))
TOKEN_BYTES = 2 * LAYERS * 2 * KV_WIDTH
GIB = 2**30

pytestmark = pytest.mark.slow


@pytest.fixture
def dry_run(tmp_path, capsys):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    def run(flags):
        cli.main(["serve", str(tmp_path), "--dry-run", "--skip-tokenizer-init", "--max-num-seqs=1", *flags.split()])
        return capsys.readouterr().out

    return run


def test_it_reports_the_options_and_each_ranks_memory(dry_run, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    report = dry_run("-tp 2 --max-model-len 8k --swap-space 4 --api-key secret --dry-run-memory 20G")
    assert "max_model_len = 8000" in report and "swap_space: " in report and "secret" not in report
    assert re.search(r"not read:[\s\w]*VLLM_USE_DEEP_GEMM", report)
    weights = float(re.search(r"weights and buffers: ([\d.]+) GiB", report)[1])
    assert weights == pytest.approx(MATRIX_BYTES / 2 / GIB, abs=0.06)
    tokens = int(re.search(r"cache: ([\d,]+) tokens", report)[1].replace(",", ""))
    spare_bytes = (0.9 * 20 - 0.5) * GIB - MATRIX_BYTES / 2
    step_bytes = spare_bytes - tokens * TOKEN_BYTES / 2
    activation_bytes = 2 * 8192 * MLP / 2  # The MLP's, in the largest step.
    assert activation_bytes < step_bytes < 10 * activation_bytes


def test_a_cpu_gets_one_full_context_or_a_gibibyte(dry_run):
    report = dry_run("--device cpu --dtype bfloat16 --hf-overrides.vocab_size 256 --hf-overrides.num_hidden_layers 1")
    assert "on a CPU" in report and f"cache: {GIB * LAYERS // TOKEN_BYTES:,} tokens" in report


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--dry-run-memory 5G", r"does not fit: a rank may use 4\.50 GiB, its weights take 5\.2"),
        ("--dry-run-memory 8G --max-model-len 128K", "max_model_len is too large"),
        ("--dry-run-memory 80G -tp 3", "heads do not divide by 3"),
    ],
)
def test_it_says_why_a_model_would_not_start(dry_run, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        dry_run(flags)
