"""The kernels' sharded paths: on two ranks that share the GPU over gloo, or else in Triton's interpreter."""

import pytest
import torch
from support import tiny_models
from support.layouts import name_of, start
from support.reference import assert_matches, greedy, random_prompts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "family, overrides, layout",
    [
        (
            "qwen3-moe",
            {"num_key_value_heads": 1, "num_hidden_layers": 1, "mlp_only_layers": []},
            {"pcp": 2, "ep": True},
        ),
        ("deepseek-v3.2", {"num_hidden_layers": 1, "index_topk": 4}, {"tp": 2, "dcp": 2}),
    ],
    ids=name_of,
)
def test_kernels(tmp_path, monkeypatch, family, overrides, layout):
    model, device = tiny_models.save(family, tmp_path, **overrides), "cuda:0" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    with start(tmp_path, layout, device=device, max_num_batched_tokens=8) as llm:
        assert "Triton kernels" in llm.engine.describe()
        assert_matches(model, llm.generate(random_prompts(11, 1), greedy(2, logprobs=3)))
