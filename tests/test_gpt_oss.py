"""gpt-oss as it is published, with experts in MXFP4. `test_models.py` has its unquantized form."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import exhaustive, tiny_models
from support.gpt_oss import MXFP4, as_mxfp4
from support.layouts import name_of, start
from support.reference import assert_matches, greedy, load, random_prompts, reference_logprobs

from headrace import ops
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.runner.sizing import size_rank

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, transformers' model of its dequantized weights, and the stored tensors."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    model = tiny_models.save("gpt-oss", folder, hidden_size=96, intermediate_size=160)
    tensors = as_mxfp4(model)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": MXFP4}))
    return folder, model, tensors


def answers(llm):
    return llm.generate(random_prompts(40, 3), greedy(14, logprobs=3))


def test_every_tensor_is_read_and_the_logprobs_are_transformers(published):
    folder, model, tensors = published
    llm = load(folder, kernels="torch")
    assert llm.engine.ranks.runner.weights.shapes.keys() == tensors.keys()
    assert_matches(model, answers(llm))


@pytest.mark.parametrize("layout", [exhaustive({"tp": 2}), exhaustive({"dp": 2, "ep": True})], ids=name_of)
def test_ranks_give_the_same_logprobs(published, layout):
    folder, model, _ = published
    with start(folder, layout, kernels="torch") as llm:
        assert_matches(model, answers(llm))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_in_bf16_every_step_replays_on_the_cpu_kernels(published, quantization):
    folder, model, _ = published
    with load(folder, dtype="bfloat16", quantization=quantization) as llm:
        (output,) = llm.generate(random_prompts(40), greedy(4, logprobs=0, prompt_logprobs=0))
        assert {len(replay.calls) for replay in llm.engine.ranks.runner.graphs.replays.values()} == {1}
    prompt = output.prompt_token_ids
    errors = reference_logprobs(model, prompt)[range(39), prompt[1:]]
    errors -= torch.tensor([entries[token].logprob for token, entries in zip(prompt[1:], output.prompt_logprobs[1:])])
    assert errors.abs().median() < 0.05  # A near tie between experts can change a token's logprobs by much more.


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_experts_stay_in_mxfp4_and_int8_takes_the_rest(published, quantization, load_format):
    llm = load(published[0], kernels="torch", quantization=quantization, load_format=load_format)
    attention, experts = llm.engine.ranks.runner.model.sublayers[:2]
    assert experts.weights.gate_up.is_fp4 and experts.weights.down.is_fp4
    assert isinstance(attention.qkv.weight, ops.Quantized) == (quantization == "int8")


def test_an_update_of_some_tensors_keeps_the_others(published):
    folder, model, tensors = published
    down = "model.layers.0.mlp.experts.down_proj"
    llm = load(folder, kernels="torch")
    llm.update_weights({f"{down}_blocks": tensors[f"{down}_blocks"]})
    with pytest.raises(UserError, match=f"without {down}_scales"):
        answers(llm)
    llm.update_weights({f"{down}_scales": tensors[f"{down}_scales"]})
    assert_matches(model, answers(llm))


@pytest.mark.parametrize("layers, experts, ranks, gigabytes", [(24, 32, 1, 13.8), exhaustive(36, 128, 8, 65.2)])
def test_the_published_models_start_on_tensors_without_data(tmp_path, layers, experts, ranks, gigabytes):
    config = {
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_hidden_layers": layers,
        "num_local_experts": experts,
        "quantization_config": MXFP4,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = EngineConfig.from_options(model=tmp_path, tensor_parallel_size=ranks, max_model_len=4096, max_num_seqs=1)
    rank = size_rank(Checkpoint(options), gpu_bytes=80 * 2**30)
    # Scales take 16 bits where the files have 8, and of 8 ranks the last has 12 of the 90 blocks.
    assert 1 < rank.loaded_bytes * ranks / (gigabytes * 1e9) < (1.06 if ranks == 1 else 1.15)
    assert rank.num_pages > 0
