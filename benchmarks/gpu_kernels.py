"""Times kernels on a GPU, each in a graph: our page layout against a layer-major one, and then the kernel table.

`--shrink N` divides the sizes. With TRITON_INTERPRET=1 and no GPU, it only checks that each case runs.
"""

import argparse
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from triton.testing import do_bench_cudagraph

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.steps import DEVICE, Batch, randn, rope_table

from headrace import ops

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
PAGE = 64
HEADS = 32  # Qwen3-8B's attention
KV_HEADS = 8
WIDTH = 128
LATENT = 512  # DeepSeek's
ROPE = 64
Q_LATENT = 1536
normal = partial(randn, dtype=DTYPE, scale=0.1)


class Case(NamedTuple):
    run: Callable[[], object]
    moved: int = 0  # bytes
    flops: int = 0


def paged(requests, *, heads, width, layers):
    """A step, and one layer's cache. With one layer to a page, the cache is layer-major."""
    batch = Batch(requests, page_size=PAGE)
    memory = torch.empty(batch.num_pages, heads, layers, PAGE, width, dtype=DTYPE, device=DEVICE)
    return batch.kernel_step(), memory[:, :, 0].normal_()


def gqa(*, batch, cached, new, layers=1):
    step, cache = paged([(cached, new)] * batch, heads=KV_HEADS, width=2 * WIDTH, layers=layers)
    spec = ops.GqaSpec(heads=HEADS, scale=0.1, rope=rope_table(cached + new, WIDTH))
    qkv = normal(batch * new, (HEADS + 2 * KV_HEADS) * WIDTH)
    run = partial(ops.gqa_attention, qkv, cache, spec, step)
    if new == 1:
        return Case(run, moved=batch * (cached + 1) * cache[0, :, 0].nbytes)
    return Case(run, flops=2 * HEADS * WIDTH * new * new)


def mla_weights(*, heads, hidden):
    return ops.MlaWeights(
        down=normal(Q_LATENT + LATENT + ROPE, hidden),
        down_bias=None,
        q_norm=ops.Norm(normal(Q_LATENT), 1e-6),
        q_up=normal(heads * (WIDTH + ROPE), Q_LATENT),
        kv_norm=ops.Norm(normal(LATENT), 1e-6),
        key_up=normal(heads, LATENT, WIDTH),
        value_up=normal(heads, WIDTH, LATENT),
        rope=rope_table(8192, ROPE),
    )


def mla_queries(*, tokens, heads):
    return ops.MlaQueries(
        absorbed=normal(tokens, heads, LATENT),
        nope=normal(tokens, heads, WIDTH + ROPE)[..., :WIDTH],
        rope=normal(tokens, heads, ROPE),
        index_queries=None,
        index_inputs=None,
    )


def absorbed(*, batch, cached, new, heads, top_k=None, layers=1):
    step, cache = paged([(cached, new)] * batch, heads=1, width=LATENT + ROPE, layers=layers)
    tokens = batch * new
    chosen = None
    if top_k:
        chosen = torch.randint(len(cache) * PAGE, (tokens, top_k), dtype=torch.int32, device=DEVICE)
    run = partial(ops.absorbed_attention, mla_queries(tokens=tokens, heads=heads), cache, 0.1, step, batch, chosen)
    pairs = tokens * (top_k or cached + new)
    if heads <= 16:
        return Case(run, moved=pairs * cache[0, 0, 0].nbytes)
    return Case(run, flops=2 * pairs * heads * (2 * LATENT + ROPE))


def expanded(*, tokens, heads):
    step, cache = paged([(0, tokens)], heads=1, width=LATENT + ROPE, layers=1)
    run = partial(
        ops.expanded_attention,
        q=mla_queries(tokens=tokens, heads=heads),
        cache=cache,
        weights=mla_weights(heads=heads, hidden=16),
        scale=0.1,
        step=step,
        first=0,
        chunk=16_384,
        out=normal(tokens, heads, WIDTH),
    )
    return Case(run, flops=heads * (2 * WIDTH + ROPE) * tokens * tokens)


def preprocess(*, tokens, heads, hidden):
    step, cache = paged([(9, 1)] * tokens, heads=1, width=LATENT + ROPE, layers=1)
    weights = mla_weights(heads=heads, hidden=hidden)
    norm = ops.Norm(normal(hidden), 1e-6)
    run = partial(ops.mla_preprocess, normal(tokens, hidden), norm, weights, cache, step, tokens)
    return Case(run, moved=weights.down.nbytes + weights.q_up.nbytes + weights.key_up.nbytes)


def projection(*, tokens, rows, columns, group=None, is_fp4=False):
    """With a group, the weight has 4 bits. It is too large for the L2 cache, as a model's weights are together."""
    if group is None:
        weight = normal(rows, columns)
        moved = weight.nbytes
    else:
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=DEVICE)
        weight = ops.Quantized(codes, normal(rows, -(-columns // group)), group, is_fp4=is_fp4)
        moved = codes.nbytes + weight.scales.nbytes
    run = partial(ops.linear, normal(tokens, columns), weight)
    if tokens <= 64:
        return Case(run, moved=moved)
    return Case(run, flops=2 * tokens * rows * columns)


def transposition(*, layers, blocks, op):
    caches = [normal(blocks, 128, 4, WIDTH) for _ in range(2 * layers)]
    run = partial(op, caches[:layers], caches[layers:], torch.arange(blocks, device=DEVICE), 4)
    return Case(run, moved=2 * len(caches) * caches[0].nbytes)


def delta_net(*, batch, new, key_heads):
    shape = ops.DeltaNetShape(group=2, key_dim=WIDTH, value_dim=WIDTH, taps=4)
    step = Batch([(0, new)] * batch, page_size=PAGE).kernel_step()
    slots = torch.arange(batch, dtype=torch.int32, device=DEVICE)
    saves = torch.full_like(step.tokens, -1)
    saves[new - 1 :: new] = slots
    step.states = ops.StateSlots(sources=slots, saves=saves)
    state = torch.zeros(batch, key_heads, 1, shape.row_width, device=DEVICE)
    qkvz = normal(batch * new, key_heads * (shape.channels + shape.group * WIDTH))
    ba = normal(batch * new, key_heads * 2 * shape.group)
    weights = ops.DeltaNetWeights(
        conv=randn(key_heads, shape.taps, shape.channels),
        decay_rates=randn(key_heads, shape.group).exp(),
        dt_bias=randn(key_heads, shape.group),
        norm=ops.Norm(randn(WIDTH), 1e-6),
    )
    inputs = ops.DeltaNetInputs.split(qkvz, ba, shape, interleaved=True)
    run = partial(ops.gated_delta_net, inputs, state, weights, step)
    if new == 1:
        return Case(run, moved=2 * state.nbytes)
    return Case(run, flops=6 * batch * new * key_heads * shape.history_start)  # as the rule takes, token by token


def plain_copy(*, values):
    source = normal(values)
    return Case(partial(torch.empty_like(source).copy_, source), moved=2 * source.nbytes)


def every_case(shrink):
    """Functions that make each case, by name."""

    def size(value):
        return max(value // shrink, 2)

    gqa_wide = partial(gqa, batch=size(64), cached=size(4096) - 1, new=1)
    gqa_long = partial(gqa, batch=1, cached=size(32_768) - 1, new=1)
    gqa_prefill = partial(gqa, batch=1, cached=0, new=size(8192))
    mla_decode = partial(absorbed, batch=size(128), cached=size(4096) - 1, new=1)
    layouts = {
        "GQA decode, 64 x 4,096": (gqa_wide, 36),
        "GQA decode, 1 x 32,768": (gqa_long, 36),
        "GQA prefill, 8,192": (gqa_prefill, 36),
        "MLA decode, 128 x 4,096, 16 heads": (partial(mla_decode, heads=16), 27),
    }
    cases = {}
    for name, (make, layers) in layouts.items():
        cases[f"{name}, layer-major"] = make
        cases[f"{name}, {layers} layers to a page"] = partial(make, layers=size(layers))

    formats = {
        "16 bits": {},
        "int4 in groups of 32": {"group": 32},
        "int4 in groups of 128": {"group": 128},
        "MXFP4": {"group": 32, "is_fp4": True},
    }
    for tokens in 1, 16, 64, 2048:
        sizes = {"tokens": min(tokens, size(2048)), "rows": size(98_304), "columns": 32 * size(128)}
        for name, options in formats.items():
            cases[f"Projection, 98,304 x 4,096, batch of {tokens}, {name}"] = partial(projection, **sizes, **options)

    v3_heads = max(size(128), 32)
    sparse = partial(absorbed, batch=1, cached=size(4096), new=size(4096), top_k=size(2048))
    v3_preprocess = partial(preprocess, heads=size(128), hidden=16 * size(448))
    transpose = partial(transposition, layers=size(94), blocks=size(32))
    return cases | {
        "MLA decode, 128 x 4,096, 128 heads": partial(mla_decode, heads=v3_heads),
        "Sparse prefill, 4,096 queries, top 2,048, 128 heads": partial(sparse, heads=v3_heads),
        "Expanded MLA with its expansion, 8,192, 16 heads": partial(expanded, tokens=size(8192), heads=size(16)),
        "MLA preprocess, 1 token": partial(v3_preprocess, tokens=1),
        "MLA preprocess, 64 tokens": partial(v3_preprocess, tokens=size(64)),
        "Gated DeltaNet decode, 1 sequence": partial(delta_net, batch=1, new=1, key_heads=size(16)),
        "Gated DeltaNet decode, 128 sequences": partial(delta_net, batch=size(128), new=1, key_heads=size(16)),
        "Gated DeltaNet prefill, 8,192": partial(delta_net, batch=1, new=size(8192), key_heads=size(16)),
        "Transposition in one launch": partial(transpose, op=ops.transpose_kv_cache_by_block),
        "Transposition layer by layer": partial(transpose, op=ops.transpose_kv_cache_by_block.reference),
        "A plain copy of 1 GiB": partial(plain_copy, values=size(2**29)),
    }


def measure(case):
    case.run()
    if DEVICE.type == "cpu":
        return "ran"
    micros = 1000 * do_bench_cudagraph(case.run)
    if case.moved:
        return f"{micros:.1f} us, {case.moved / micros / 1e3:.0f} GB/s"
    return f"{micros:.1f} us, {case.flops / micros / 1e6:.0f} TFLOP/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1)
    has_failed = False
    for name, make in every_case(parser.parse_args().shrink).items():
        try:
            with ops.using_kernels():
                print(f"{name}: {measure(make())}")
        except Exception:  # A small card has no room for some cases, and the rest still say something.
            print(f"{name}: failed\n{traceback.format_exc()}")
            has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
