"""Model folders as fine-tuning tools and other downloaders leave them."""

import json
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import chat_models
from support.reference import assert_matches, greedy, load, random_prompts

from headrace import SamplingParams, StructuredOutputsParams
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.models import sources

INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tiny):
    return tiny("llama")[1]


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def assert_loads_as(model, folder):
    assert_matches(model, load(folder, kernels="torch").generate(random_prompts(9), greedy(1, logprobs=3)))


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_shards_without_an_index_load_and_other_files_are_passed_over(model, sharded):
    (sharded / INDEX).unlink()
    for name in ("adapter_model", "consolidated", "optimizer"):
        save_file({"model.norm.weight": torch.zeros(72)}, sharded / f"{name}.safetensors")
    assert_loads_as(model, sharded)
    max(sharded.glob("model-*")).unlink()
    with pytest.raises(UserError, match=r"has only \d of the files model-\*-of-"):
        load(sharded)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_an_index_from_an_earlier_save_is_passed_over(model, sharded, shard_size):
    old_index = (sharded / INDEX).read_text()
    model.save_pretrained(sharded, max_shard_size=shard_size)
    (sharded / INDEX).write_text(old_index)
    assert_loads_as(model, sharded)


def test_an_index_may_leave_tensors_out_or_put_them_in_the_wrong_shard(model, sharded):
    weight_map = json.loads((sharded / INDEX).read_text())["weight_map"]
    del weight_map["model.norm.weight"]
    change_json(sharded / INDEX, weight_map=dict(zip(weight_map, reversed(weight_map.values()))))
    assert_loads_as(model, sharded)


def test_only_an_index_decides_between_two_copies_of_a_tensor(model, sharded):
    name = "model.norm.weight"
    home = json.loads((sharded / INDEX).read_text())["weight_map"][name]
    for file in sharded.glob("model-*"):
        if file.name != home:
            save_file(load_file(file) | {name: torch.zeros(72)}, file)
    assert_loads_as(model, sharded)
    (sharded / INDEX).unlink()
    with pytest.raises(UserError, match=f"hold the tensor {name}"):
        load(sharded)


def test_tied_weights_may_be_saved_under_the_heads_name(model, tmp_path):
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_loads_as(model, tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3-moe", "granite-moe", "deepseek-v3.2", "glm-5"])
@pytest.mark.parametrize("wrapper", [None, "FSDP"])
def test_the_architecture_may_be_missing_or_wrapped(tiny, tmp_path, family, wrapper):
    folder, model = tiny(family)
    name = type(model).__name__
    shutil.copy(folder / "config.json", tmp_path)
    change_json(tmp_path / "config.json", architectures=wrapper and [wrapper + name])
    assert Checkpoint(EngineConfig(model=str(tmp_path))).architecture == name


def test_a_null_eos_in_the_generation_config_leaves_the_models(sharded):
    change_json(sharded / "generation_config.json", eos_token_id=None)
    assert Checkpoint(EngineConfig(model=str(sharded), skip_tokenizer_init=True)).eos_token_ids == {2}


def test_an_infinite_rope_factor_is_refused_by_name(sharded):
    change_json(sharded / "config.json", rope_parameters={"rope_type": "linear", "factor": float("inf")})
    with pytest.raises(UserError, match=r"rope\.factor"):
        load(sharded)


@pytest.mark.parametrize("file, cause", [("adapter_config.json", "merge"), ("params.json", "transformers' format")])
def test_a_folder_of_another_kind_is_told_what_to_do(tmp_path, file, cause):
    (tmp_path / file).write_text("{}")
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


def test_a_hub_cache_that_holds_only_the_needed_files_serves_offline(model, tmp_path, monkeypatch):
    commit = "a" * 40
    repository = tmp_path / "models--someone--tiny"
    snapshot = repository / "snapshots" / commit
    model.save_pretrained(snapshot)
    listed = [*(file.name for file in snapshot.iterdir()), "trainer_state.json", "original/params.json"]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in listed}}
    for name, content in (("refs/main", commit), (f"trees/{commit}.json", json.dumps(listing))):
        (repository / name).parent.mkdir()
        (repository / name).write_text(content)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_loads_as(model, "someone/tiny")
    with pytest.raises(UserError, match="the hub did not supply it"):
        load("someone/other")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"skip_tokenizer_init": False}, r"lacks tokenizer\.json"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}, "needs a prediction layer"),
    ],
)
def test_a_missing_part_is_noticed_before_any_weight_is_read(tiny, monkeypatch, options, cause):
    monkeypatch.setattr(sources.FileWeights, "read_into", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(UserError, match=cause):
        load(tiny("deepseek-v3")[0], kernels="torch", **options)


@pytest.mark.slow
def test_a_tokenizer_may_have_tokens_that_the_model_lacks(chat_model, tmp_path):
    shutil.copytree(chat_model[0], tmp_path, dirs_exist_ok=True)
    tokenizer = chat_models.make_tokenizer()
    tokenizer.add_tokens([f"new{index}" for index in range(100)])
    tokenizer.save_pretrained(tmp_path)
    constraint = StructuredOutputsParams(regex="new9[0-9]")
    with load(tmp_path, skip_tokenizer_init=False, kernels="torch") as llm:
        params = SamplingParams(logprobs=5, structured_outputs=constraint, bad_words=["new99"])
        assert llm.generate("go", params)[0].outputs[0].text[:-1] == "new9"
        with pytest.raises(UserError, match="outside the vocabulary"):
            llm.generate("new99")
