"""One layer of DeepSeek-V3.2's attention on the CPU kernels: the fused preprocess, and sparse against dense decode.

The weights are random, and `--heads` is a rank's share of the 128.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.steps import Batch, randn, rope_table

from headrace import ops
from headrace.backends import Place, create_backend

HIDDEN, Q_LATENT, LATENT, NOPE, ROPE = 7168, 1536, 512, 128, 64
INDEX_HEADS, INDEX_WIDTH, TOP_K = 64, 128, 2048
PAGE = 64
normal = partial(randn, dtype=torch.bfloat16, scale=0.02)


def milliseconds(*works):
    """The best time of each, in turns."""
    best = [float("inf")] * len(works)
    for _ in range(20):
        for index, work in enumerate(works):
            time.sleep(0.02)  # PyTorch's threads spin for a while after a reference.
            work()
            started = time.perf_counter()
            work()
            best[index] = min(best[index], 1000 * (time.perf_counter() - started))
    return best


def time_preprocess(backend, heads):
    """Unfused is the op's reference, whose products and norms still run on the kernels."""
    weights = ops.MlaWeights(
        down=backend.pack_weight(normal(Q_LATENT + LATENT + ROPE, HIDDEN)),
        down_bias=None,
        q_norm=ops.Norm(normal(Q_LATENT), 1e-6),
        q_up=backend.pack_weight(normal(heads * (NOPE + ROPE), Q_LATENT)),
        kv_norm=ops.Norm(normal(LATENT), 1e-6),
        key_up=backend.pack_weight(normal(heads, LATENT, NOPE)),
        value_up=normal(heads, NOPE, LATENT),
        rope=rope_table(PAGE, ROPE),
    )
    for tokens in (1, 16):
        batch = Batch([(8, 1)] * tokens, PAGE)
        cache = batch.cache(1, LATENT + ROPE, torch.bfloat16)
        arguments = (normal(tokens, HIDDEN), ops.Norm(normal(HIDDEN), 1e-6), weights, cache, batch.step(), tokens)
        forms = (ops.mla_preprocess, ops.mla_preprocess.reference)
        fused, unfused = milliseconds(*(partial(form, *arguments) for form in forms))
        print(f"preprocess of {tokens}: {fused:.2f} ms fused, {unfused:.2f} unfused, {unfused / fused:.2f}x")


def time_decode(context, heads):
    batch = Batch([(context, 1)], PAGE)
    step = batch.step()
    step.lengths -= 1  # The new token's rows are not written here.
    cache = batch.cache(1, LATENT + ROPE, torch.bfloat16)
    index_cache = batch.cache(1, INDEX_WIDTH, torch.bfloat16)
    q = ops.MlaQueries(
        absorbed=normal(1, heads, LATENT),
        nope=None,
        rope=normal(1, heads, ROPE),
        index_queries=normal(1, INDEX_HEADS, INDEX_WIDTH),
        index_inputs=normal(1, INDEX_WIDTH + INDEX_HEADS),
    )
    spec = ops.IndexerSpec(TOP_K, key_norm=None, rope=None)
    index = partial(ops.lightning_index, q.index_queries, q.index_inputs, index_cache, spec, step, ops.Absorbed(1, 1))
    attend = partial(ops.absorbed_attention, q, cache, 0.1, step, 1)
    dense, sparse, indexer = milliseconds(partial(attend, None), partial(attend, index()), index)
    print(f"{context} tokens: {dense:.2f} ms dense; {sparse:.2f} sparse, and {indexer:.2f} for the indexer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=128)
    heads = parser.parse_args().heads
    backend = create_backend(Place(torch.device("cpu")), torch.bfloat16)
    with backend.activate():
        time_preprocess(backend, heads)
        for context in (2048, 8192, 32768):
            time_decode(context, heads)
