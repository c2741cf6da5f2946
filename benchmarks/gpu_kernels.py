"""Times the attention kernels, the fused MLA preprocess and the block transposition on a GPU, each in a graph.

`--shrink N` divides the sizes. Without a GPU it only checks that each case runs, in Triton's interpreter.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.steps import DEVICE, DTYPES, Batch, randn, rope_table

from headrace import ops

DTYPE = DTYPES[0]
normal = partial(randn, dtype=DTYPE, scale=0.1)


def report(name, run, moved=0, flops=0):
    with ops.using_kernels():
        run()
        if DEVICE.type == "cpu":
            return print(f"{name}: ran")
        from triton.testing import do_bench_cudagraph

        micros = 1000 * do_bench_cudagraph(run)
    rate = f", {moved / micros / 1e3:.0f} GB/s" if moved else f", {flops / micros / 1e6:.0f} TFLOP/s" if flops else ""
    print(f"{name}: {micros:.1f} us{rate}")


def paged(requests, heads, width, layers=1):
    """With several layers, pages lie as far apart as they do in a real cache."""
    batch = Batch(requests, page_size=64)
    memory = torch.empty(batch.num_pages, heads, layers, 64, width, dtype=DTYPE, device=DEVICE)
    return batch.kernel_step(), memory[:, :, 0].normal_()


def gqa(name, requests, layers=1):
    (step, cache), spec = paged(requests, 8, 256, layers), ops.GqaSpec(32, 0.1, rope_table(sum(requests[0]), 128))
    keys, new = sum(map(sum, requests)), requests[0][1]
    rate = {"moved": 2 * 8 * 256 * keys} if new == 1 else {"flops": 4 * 32 * 128 * new * new // 2}
    report(name, partial(ops.gqa_attention, normal(step.shape.tokens, 48 * 128), cache, spec, step), **rate)


def mla_weights(heads, hidden=7168):
    def norm(width):
        return ops.Norm(normal(width), 1e-6)

    projections = normal(1536 + 576, hidden), None, norm(1536), normal(heads * 192, 1536), norm(512)
    return ops.MlaWeights(*projections, normal(heads, 512, 128), normal(heads, 128, 512), rope_table(8192, 64)), norm(
        hidden
    )


def queries(tokens, heads):
    return ops.MlaQueries(
        normal(tokens, heads, 512), normal(tokens, heads, 192)[..., :128], normal(tokens, heads, 64), None, None
    )


def absorbed(name, requests, heads, top_k=None):
    step, cache = paged(requests, 1, 576)
    tokens, keys = step.shape.tokens, top_k or sum(requests[0])
    chosen = top_k and torch.randint(len(cache) * 64, (tokens, top_k), dtype=torch.int32, device=DEVICE)
    rate = {"moved": 2 * 576 * keys * tokens} if heads <= 16 else {"flops": 2176 * heads * keys * tokens}
    report(
        name, partial(ops.absorbed_attention, queries(tokens, heads), cache, 0.1, step, len(requests), chosen), **rate
    )


def expanded(tokens):
    (step, cache), (weights, _) = paged([(0, tokens)], 1, 576), mla_weights(16, 16)
    run = partial(
        ops.expanded_attention, queries(tokens, 16), cache, weights, 0.1, step, 0, 16_384, normal(tokens, 16, 128)
    )
    report(f"expanded MLA with its expansion, {tokens} tokens, 16 heads", run, flops=640 * 16 * tokens * tokens // 2)


def preprocess(tokens, heads, hidden):
    (step, cache), (weights, norm), h = (
        paged([(9, 1)] * tokens, 1, 576),
        mla_weights(heads, hidden),
        normal(tokens, hidden),
    )

    def unfused():
        with ops.using_kernels(ops.NO_KERNELS):
            ops.mla_preprocess(h, norm, weights, cache, step, tokens)

    report(
        f"MLA preprocess, {tokens} tokens, fused", partial(ops.mla_preprocess, h, norm, weights, cache, step, tokens)
    )
    report(f"MLA preprocess, {tokens} tokens, as PyTorch ops", unfused)


def transposition(layers, blocks):
    caches = [normal(blocks, 128, 4, 128) for _ in range(2 * layers)]
    arguments, moved = (
        (caches[:layers], caches[layers:], torch.arange(blocks, device=DEVICE), 4),
        2 * len(caches) * caches[0].nbytes,
    )
    whole = torch.stack(caches)
    report("a plain copy", partial(torch.empty_like(whole).copy_, whole), moved)
    report("transposition, one launch", partial(ops.transpose_kv_cache_by_block, *arguments), moved)
    report("transposition, layer by layer", partial(ops.transpose_kv_cache_by_block.reference, *arguments), moved)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1)
    shrink = parser.parse_args().shrink

    def size(value):
        return max(value // shrink, 1)

    for layers in (1, size(36)):
        gqa(f"GQA decode, 64 x 4,096, {layers} layers a page", [(size(4096) - 1, 1)] * size(64), layers)
    gqa("GQA decode, 1 x 32,768", [(size(32_768) - 1, 1)])
    gqa("GQA prefill, 8,192", [(0, size(8192))])
    for heads in (16, 128):
        absorbed(f"MLA decode, 128 x 4,096, {heads} heads", [(size(4096) - 1, 1)] * size(128), heads)
    absorbed("sparse prefill, 4,096 queries, top 2,048", [(size(4096), size(4096))], 128, size(2048))
    expanded(size(8192))
    for tokens in (1, size(64)):
        preprocess(tokens, size(128), size(7168))
    transposition(size(94), size(32))
