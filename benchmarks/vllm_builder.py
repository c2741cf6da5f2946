"""Host time of the plugin's metadata builder at 256 requests, beside vLLM's own builders, all on CPU tensors.

After `make test`:

    PYTHONPATH=tests:build/vllm/0.36.0:build/vllm/imports python benchmarks/vllm_builder.py
"""

import os
import timeit
from functools import partial
from pathlib import Path

os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from plugin import host
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec

from headrace.vllm_plugin.attention import BatchBuilder

DECODE, EXTEND, PREFILL, ONE_TOKEN_PROMPT = (1000, 1), (1000, 32), (0, 32), (0, 1)
BATCHES = {
    "decode": [DECODE] * 256,
    "prefill": [PREFILL] * 256,
    "mixed": [DECODE] * 224 + [EXTEND] * 16 + [PREFILL] * 16,
    "mixed, out of order": [DECODE] * 224 + [EXTEND] * 16 + [PREFILL] * 15 + [ONE_TOKEN_PROMPT],
}


def microseconds(run):
    return min(timeit.repeat(run, number=200, repeat=25)) / 200 * 1e6


def main():
    torch.set_num_threads(1)
    shape = Path(__file__).parent / "shapes" / "qwen3-8b"
    config = host.configure(shape, dtype="bfloat16", max_num_seqs=256, max_model_len=2048)
    spec = AttentionSpec(block_size=host.PAGE, num_kv_heads=8, head_size=128, dtype=torch.bfloat16)
    with set_current_vllm_config(config):
        classes = BatchBuilder, FlashAttentionMetadataBuilder, TritonAttentionMetadataBuilder
        builders = [builder(spec, [], config, host.CPU) for builder in classes]
        print(f"{'µs':20}" + "".join(f"{name:>16}" for name in ("Headrace", "FlashAttention", "Triton", "Batch.step")))
        for name, requests in BATCHES.items():
            starts, counts = map(list, zip(*requests))
            common = host.common_metadata(starts, counts, [list(range(128))] * len(requests))
            runs = [partial(builder.build, 0, common) for builder in builders]
            runs.append(partial(runs[0]().step, common.positions.int(), common.positions))
            print(f"{name:20}" + "".join(f"{microseconds(run):16.1f}" for run in runs))


if __name__ == "__main__":
    main()
