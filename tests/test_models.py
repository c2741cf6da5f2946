"""fp32 logprobs against transformers, on a small random model of each family."""

import pytest
import torch
from support import tiny_models
from support.reference import CRAMPED, assert_idle, assert_matches, greedy, load, poison_cache, random_prompts
from support.tiny_models import FAMILIES

from headrace.backends.platform import Platform
from headrace.kv_cache.field import CacheField


def has_one_cache_group(llm):
    return all(field.group == "full" for field in llm.engine.ranks.runner.model.cache_fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_default_settings(tiny, family):
    folder, model = tiny(family)
    llm, prompts = load(folder), random_prompts(1, 2, 63, 64, 65, 400)
    poison_cache(llm)
    assert_matches(model, llm.generate(prompts, greedy(logprobs=5, prompt_logprobs=2)))
    prompts.append({"prompt_token_ids": prompts[-1]["prompt_token_ids"][:100] + [5] * 300})
    again = llm.generate(prompts, greedy(logprobs=5))
    assert_matches(model, again)
    cached = [output.num_cached_tokens for output in again]
    if has_one_cache_group(llm):
        assert cached == [0, 0, 0, 0, 64, 384, 64]
    else:  # A state is kept only at some points of a prompt.
        assert cached[:4] == [0, 0, 0, 0] and cached[5] >= 320


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_pages_odd_chunks_and_preemption(tiny, family):
    folder, model = tiny(family)
    options = CRAMPED
    if family == "mistral-window":  # It keeps so few pages that it needs a smaller cache to run out.
        options = CRAMPED | {"num_gpu_blocks_override": 14}
    llm = load(folder, **options)
    llm.engine.max_in_flight = 2
    poison_cache(llm)
    assert_matches(model, llm.generate(random_prompts(18, 1, 35, 4, 60), greedy(25, logprobs=3, prompt_logprobs=1)))
    assert llm.engine.stats.preemptions > 0
    assert_idle(llm)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 0.25), ("float16", 0.03)])
def test_narrow_dtypes(tiny, dtype, tolerance):
    folder, model = tiny("llama3")
    llm = load(folder, dtype=dtype, **CRAMPED)
    assert llm.engine.ranks.runner.cache.dtype == getattr(torch, dtype)
    assert_matches(model, llm.generate(random_prompts(30, 3), greedy(logprobs=0)), tolerance)


@pytest.mark.parametrize("chunk", [1, 7, 32])
def test_expanded_context_in_chunks_of_any_length(tiny, monkeypatch, chunk):
    monkeypatch.setattr(Platform, "expanded_keys", chunk)
    folder, model = tiny("deepseek-v3")
    llm = load(folder, max_num_batched_tokens=101, kernels="torch")  # The CPU kernels never expand.
    assert_matches(model, llm.generate(random_prompts(230, 33, 1), greedy(2, logprobs=3, prompt_logprobs=0)))


def test_sparse_equals_dense_up_to_top_k_and_no_further(tiny, tmp_path):
    folder, _ = tiny("deepseek-v3.2")
    tiny_models.save("deepseek-v3.2", tmp_path, index_topk=100)
    prompt, params = random_prompts(12), greedy(1, prompt_logprobs=0)
    sparse, dense = (load(each).generate(prompt, params)[0].prompt_logprobs[1:] for each in (folder, tmp_path))
    gaps = [abs(one[token].logprob - other[token].logprob) for one, other in zip(sparse, dense) for token in one]
    assert max(gaps[:10]) < 1e-5 < gaps[10]


@pytest.mark.parametrize("family", ["deepseek-v2-lite", "glm-5"])
def test_the_new_layout_is_the_only_copy_of_the_weights(tiny, family):
    def storages(value, found):
        if isinstance(value, torch.Tensor):
            found[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif not isinstance(value, CacheField):
            for part in value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values():
                storages(part, found)
        return found

    folder, model = tiny(family)
    rope_table = 4 * 8 * model.config.qk_rope_head_dim
    held = sum(storages(load(folder, kernels="torch", max_model_len=8).engine.ranks.runner.model, {}).values())
    assert held == sum(tensor.nbytes for tensor in model.state_dict().values()) + rope_table


@pytest.mark.parametrize("family, latent_eps", [("glm-5", 0.3), ("glm-4.7-flash", 0.3), ("deepseek-v3.2", 1e-6)])
def test_only_glms_latent_norms_take_the_configs_eps(tmp_path, family, latent_eps):
    model = tiny_models.save(family, tmp_path, rms_norm_eps=0.3)
    attention = model.model.layers[0].self_attn
    assert attention.q_a_layernorm.variance_epsilon == attention.kv_a_layernorm.variance_epsilon == latent_eps
    assert_matches(model, load(tmp_path).generate(random_prompts(20), greedy(2, logprobs=3)))


def test_gemmas_norms_keep_weights_that_would_be_lost_beside_1_in_16_bits(tmp_path):
    model = tiny_models.save("gemma3", tmp_path)
    model.model.norm.weight.data.fill_(2**-10)
    model.save_pretrained(tmp_path)
    llm = load(tmp_path, dtype="bfloat16")
    assert llm.engine.ranks.runner.model.norms[-1].weight.tolist() == [1 + 2**-10] * 72
    assert_matches(model, llm.generate(random_prompts(30, 3), greedy(3, logprobs=0)), 0.25)


def test_the_indexers_key_norm_is_not_rounded_to_the_models_dtype(tiny):
    folder, model = tiny("deepseek-v3.2")
    ours = load(folder, dtype="bfloat16").engine.ranks.runner.model.sublayers[0].indexer.spec.key_norm
    stored = model.model.layers[0].self_attn.indexer.k_norm
    assert torch.equal(ours.weight, stored.weight) and torch.equal(ours.bias, stored.bias)
