"""Checkpoints as they are published, and as they get damaged."""

import json
import shutil

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import tiny_models
from support.reference import assert_matches, greedy, load, random_prompts, tokens_of
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from headrace import SamplingParams
from headrace.backends.host_memory import HostMemory
from headrace.models import sources

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def copy_of(tiny, tmp_path):
    def copy(family, config=(), tensors=()):
        """A value of None removes a config key or a tensor."""
        shutil.copytree(tiny(family)[0], tmp_path, dirs_exist_ok=True)
        settings = json.loads((tmp_path / "config.json").read_text()) | dict(config)
        removed = [key for key, value in dict(config).items() if value is None]
        (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k not in removed}))
        weights = load_file(tiny(family)[0] / "model.safetensors") | dict(tensors)
        save_file(
            {k: v for k, v in weights.items() if v is not None},
            tmp_path / "model.safetensors",
            {"format": "pt"},
        )
        return tmp_path

    return copy


def assert_loads_as(model, folder, **options):
    assert_matches(model, load(folder, **options).generate(random_prompts(90), greedy(3, logprobs=3)))


@pytest.mark.parametrize(
    "family, config, tensors, cause",
    [
        ("llama", {}, {UP: None}, f"lacks the tensor {UP}"),
        ("qwen2", {}, {"model.layers.0.self_attn.k_proj.bias": None}, "lacks the tensor .*k_proj.bias"),
        ("llama", {}, {UP: torch.zeros(1, 72)}, rf"{UP} has shape \[1, 72\]"),
        ("llama", {}, {UP: torch.zeros(88, 72, dtype=torch.int8)}, f"{UP} is quantized"),
        ("llama", {"tie_word_embeddings": False}, {}, "lacks the tensor lm_head.weight"),
        ("llama", {"architectures": ["GPT2LMHeadModel"]}, {}, "GPT2LMHeadModel is not supported"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, {}, "awq"),
        ("llama", {"hidden_act": "gelu"}, {}, "gelu"),
        ("llama", {"hidden_size": "wide"}, {}, "hidden_size"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {},
            "'dynamic' is not supported",
        ),
        ("deepseek-v3", {}, {"model.layers.1.mlp.experts.7.up_proj.weight": None}, r"lacks .*experts\.7\.up_proj"),
        ("deepseek-v3", {}, {"model.layers.1.mlp.gate.e_score_correction_bias": None}, "lacks .*correction_bias"),
        ("deepseek-v3", {"num_experts_per_tok": 9}, {}, "num_experts_per_tok"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, {}, "noaux_tc"),
        ("deepseek-v3.2", {}, {"model.layers.0.self_attn.indexer.wk.weight": None}, r"lacks .*indexer\.wk"),
        ("llama", {"sliding_window": 100}, {}, "sliding_window"),
        ("gemma3", {"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(copy_of, family, config, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        load(copy_of(family, config, tensors))


def test_minimax_does_not_ignore_attention_bias(copy_of):
    with pytest.raises(ValueError, match=r"lacks .*q_proj\.bias"):
        load(copy_of("minimax-m2", {"attention_bias": True}), kernels="torch")


def test_a_window_that_never_slides_is_served(tiny, copy_of):
    assert_loads_as(tiny("mistral")[1], copy_of("mistral", {"sliding_window": 100}), max_model_len=100)


def test_qwens_window_covers_the_layers_from_max_window_layers_on(copy_of):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "layer_types": None}
    folder = copy_of("qwen2", window)
    assert_loads_as(transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


def test_gemma_is_refused_in_float16(tiny):
    with pytest.raises(ValueError, match="overflow float16"):
        load(tiny("gemma3")[0], dtype="float16", kernels="torch")


def test_a_file_cut_short_is_named(copy_of):
    file = copy_of("llama") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
        load(file.parent)


def test_pickled_weights_are_never_opened(copy_of):
    folder = copy_of("llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only safetensors"):
        load(folder)


def test_a_head_in_the_file_wins_over_a_config_that_says_tied(copy_of):
    folder = copy_of("llama", tensors={"lm_head.weight": torch.randn(tiny_models.VOCAB, 72) / 8})
    assert_loads_as(transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


def test_old_rope_keys(tiny, copy_of):
    scaling = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
    old = {"rope_parameters": None, "rope_theta": 1000, "rope_scaling": scaling}
    assert_loads_as(tiny("qwen2")[1], copy_of("qwen2", old))


def test_kimi_k2s_layout_with_a_draft_layer_and_code_that_must_not_run(tiny, copy_of):
    config = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "trap.Config"}, "num_nextn_predict_layers": 1}
    folder = copy_of("deepseek-v3", config, {"model.layers.2.eh_proj.weight": torch.zeros(3)})
    (folder / "trap.py").write_text("raise SystemExit")
    assert_loads_as(tiny("deepseek-v3")[1], folder)


def test_qwens_published_name_for_the_expert_count(tiny, copy_of):
    assert_loads_as(tiny("qwen3-moe")[1], copy_of("qwen3-moe", {"num_local_experts": None, "num_experts": 7}))


@pytest.mark.parametrize("family, interleaved", [("deepseek-v3.2", False), ("glm-5", True)])
def test_the_indexers_rope_style_is_pinned(tiny, copy_of, family, interleaved):
    assert_loads_as(tiny(family)[1], copy_of(family, {"indexer_rope_interleave": interleaved}))
    with pytest.raises(AssertionError):
        assert_loads_as(tiny(family)[1], copy_of(family, {"indexer_rope_interleave": not interleaved}))


def test_only_what_the_index_names_is_loaded(tiny, tmp_path):
    model = tiny("qwen3")[1]
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    save_file({UP: torch.zeros(88, 72)}, tmp_path / "consolidated.safetensors")
    assert_loads_as(model, tmp_path)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        load(tmp_path)


@pytest.mark.slow
def test_the_file_does_not_stay_resident_beside_the_weights(tmp_path, monkeypatch):
    model = tiny_models.save("llama", tmp_path, vocab_size=100_000, intermediate_size=20_000)
    file = tmp_path / "model.safetensors"
    read_into = sources.FileWeights.read_into
    resident = []

    def watched_read(*arguments):
        read_into(*arguments)
        resident.append(sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(file)))

    monkeypatch.setattr(sources, "MAPPED_VALUES", 2**18)
    monkeypatch.setattr(sources.FileWeights, "read_into", watched_read)
    assert_loads_as(model, tmp_path, max_num_seqs=1)
    assert 0 < max(resident) < file.stat().st_size / 5
    assert str(file) not in [each.path for each in psutil.Process().memory_maps()]


def test_memory_for_a_weight_is_reused_only_once_no_view_of_it_is_left():
    memory = HostMemory()
    shape = (1024, 1024)
    row = memory.empty(shape, torch.float32).fill_(1)[5]
    other = memory.empty(shape, torch.float32).fill_(2)
    assert (row == 1).all()
    del row
    assert (memory.empty(shape, torch.float32) == 1).all()
    del other
    memory.release()
    assert (memory.empty(shape, torch.float32) == 0).all()


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny("qwen2")[0] / "config.json", tmp_path)
    model = load(tmp_path, load_format="dummy").engine.ranks.runner.model
    assert model.vocabulary.embedding.std() == pytest.approx(0.02, rel=0.05) and (model.norms[-1].weight == 1).all()


def test_a_missing_tokenizer_is_named(tiny):
    with pytest.raises(ValueError, match=r"lacks tokenizer\.json"):
        load(tiny("llama")[0], skip_tokenizer_init=False)


@pytest.fixture
def with_tokenizer(copy_of):
    """Fifty words, so most of the output layer is padding. Encoding adds BOS, and so does the template."""
    folder = copy_of("llama")
    words = {word: token for token, word in enumerate(["?", "<s>", "</s>", *(f"w{n}" for n in range(47))])}
    tokenizer = Tokenizer(models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "\ufeff{{ bos_token }} {{ messages[0].content }}"
    wrapped = transformers.TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", chat_template=template)
    wrapped.save_pretrained(folder)
    return load(folder, skip_tokenizer_init=False)


def test_there_is_exactly_one_bos(with_tokenizer):
    assert with_tokenizer.generate("w0 w1")[0].prompt_token_ids == [1, 3, 4]
    assert with_tokenizer.chat([{"role": "user", "content": "w0 w1"}])[0].prompt_token_ids == [1, 3, 4]


def test_padding_ids_are_never_drawn(with_tokenizer):
    params = [SamplingParams(temperature=t, max_tokens=60, ignore_eos=True, logprobs=20) for t in (0, 5)]
    outputs = with_tokenizer.generate(["w0"] * 2, params)
    assert max(map(max, tokens_of(outputs))) < 50
    assert max(token for entries in outputs[1].outputs[0].logprobs for token in entries) < 50
