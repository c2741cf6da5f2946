"""Options that replace a part of a checkpoint: its config, its tokenizer, its template and its sampling defaults."""

import json

import pytest
from support import chat_models

from headrace import LLM, SamplingParams
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.renderer import Prompt
from headrace.server.config import ServerConfig
from headrace.server.model import ServedModel
from headrace.transfer.fingerprint import Fingerprint

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "torch_dtype": "float32",
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    chat_models.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def checkpoint(tmp_path, tokenizer_folder):
    """The model's own folder has no tokenizer."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 5, "eos_token_id": 7}')
    defaults = {"model": tmp_path, "tokenizer": tokenizer_folder, "load_format": "dummy"}
    return lambda **options: Checkpoint(EngineConfig.from_options(**defaults | options))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_overrides_stretch_rope_under_either_name_and_keep_its_base(checkpoint, key):
    config = checkpoint(hf_overrides={key: {"rope_type": "yarn", "factor": 4.0}, "dtype": "float16"}).config
    assert (config.context_length, config.rope.rope_theta, config.dtype) == (512, 5e5, "float16")


def test_overrides_change_the_pools_keys(checkpoint):
    changed = checkpoint(hf_overrides={"rope_theta": 100.0})
    assert changed.config.rope.rope_theta == 100
    assert Fingerprint(changed).finish("") != Fingerprint(checkpoint()).finish("")


def test_the_generation_config_can_be_dropped_replaced_or_overridden(checkpoint, tmp_path):
    def defaults(**options):
        params = InputProcessor(checkpoint(**options), 128).default_params
        return params.temperature, params.top_k

    other = tmp_path / "other"
    other.mkdir()
    (other / "generation_config.json").write_text('{"top_k": 9}')
    assert defaults(generation_config="vllm") == (1.0, 0)
    assert 7 in checkpoint(generation_config="vllm").eos_token_ids
    assert defaults(generation_config=other) == (1.0, 9)
    assert defaults(override_generation_config={"temperature": 0.1}) == (0.1, 5)
    with pytest.raises(UserError, match="cannot set num_beams"):
        checkpoint(override_generation_config={"num_beams": 2})


def test_an_overridden_max_new_tokens_limits_every_request_to_a_server(checkpoint):
    model = ServedModel(checkpoint(override_generation_config={"max_new_tokens": 3}), ServerConfig())
    params = model.input_processor.check_params(SamplingParams(max_tokens=50))
    (choice,) = model.input_processor.open(Prompt([1]), params)
    assert choice.request.max_tokens == 3


def test_an_inline_template_gets_the_default_kwargs_unless_a_request_decides(checkpoint):
    template = "{{ messages[0].content }} {{ enable_thinking }}"
    processor = InputProcessor(
        checkpoint(chat_template=template, default_chat_template_kwargs={"enable_thinking": False}), 128
    )
    assert processor.chat_prompt(HELLO).text == "hi False"
    assert processor.chat_prompt(HELLO, chat_template_kwargs={"enable_thinking": True}).text == "hi True"
    assert processor.chat_prompt(HELLO, reasoning_effort="high").text == "hi True"
    with pytest.raises(UserError, match="No such file"):
        InputProcessor(checkpoint(chat_template="missing.jinja"), 128)


def test_hub_files_are_found_in_the_download_dir(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit = "a" * 40
    snapshot = tmp_path / "models--someone--model" / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(CONFIG))
    options = EngineConfig.from_options(model="someone/model", revision=commit, download_dir=tmp_path)
    assert Checkpoint(options).folder == snapshot


def test_max_logprobs_raises_the_limit(checkpoint):
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "kernels": "torch", "max_logprobs": 40}
    with LLM(checkpoint().folder, **options) as llm:
        (output,) = llm.generate({"prompt_token_ids": [1]}, SamplingParams(temperature=0, max_tokens=1, logprobs=40))
        assert len(output.outputs[0].logprobs[0]) == 40
        with pytest.raises(UserError, match="max_logprobs allows 40"):
            llm.generate({"prompt_token_ids": [1]}, SamplingParams(prompt_logprobs=41))
