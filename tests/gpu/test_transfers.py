"""Pages that leave the GPU and come back, and the server on top."""

import importlib.util

import pytest
import torch
from support import pools
from support.handoff import Expected, instance, request
from support.servers import Server


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3.2"])
def test_a_gpu_and_a_cpu_hit_each_others_pages(tiny, tmp_path, family):
    folder, model = tiny(family)
    with pools.start(folder, tmp_path, device="cuda", max_num_seqs=4) as gpu, pools.start(folder, tmp_path) as cpu:
        for writer, reader in (gpu, cpu), (cpu, gpu):
            prompt = pools.fresh_prompt()
            assert (pools.hit(writer, model, prompt), pools.hit(reader, model, prompt)) == (0, 39)


@pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs the nixl extra")
def test_a_handoff_from_gpu_memory(tiny):
    folder, flags = tiny("llama3")[0], ("--dtype=float32", "--max-num-seqs=4", "--max-num-batched-tokens=64")
    with instance(folder, "producer", {}, *flags) as prefill, instance(folder, "consumer", {}, *flags) as decode:
        Expected(folder).check_handoff(prefill.ready(), decode.ready(), request(47))


def test_the_server_scores_a_text_as_it_does_on_a_cpu(real_model):
    scores = []
    body = {"prompt": "The capital of France is Paris, and the capital of Italy is", "echo": True, "logprobs": 0}
    for device in ("cuda", "cpu"):
        with Server(real_model, f"--device={device}", "--num-gpu-blocks-override=128", "--max-num-seqs=4") as server:
            (choice,) = server.ready().json("/v1/completions", body | {"max_tokens": 1, "temperature": 0})["choices"]
        assert choice["text"].endswith(" Rome")
        scores.append(torch.tensor(choice["logprobs"]["token_logprobs"][1:]))
    torch.testing.assert_close(*scores, atol=0.25, rtol=0)
