"""The KV pool: a hit beside recomputing, a load beside the path's own rate, and the cost of an empty or dead pool.

python benchmarks/pool.py [MODEL] [--load-format dummy]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from headrace import LLM, SamplingParams
from headrace.bench import Bench


def start(args, **options):
    llm = LLM(args.model, load_format=args.load_format, skip_tokenizer_init=True, gpu_memory_utilization=0.3, **options)
    return llm, Bench(llm, SamplingParams, llm.engine.checkpoint.config.vocab_size)


def path_rate(pool, device):
    """Bytes a second for one thread that reads the pool's files straight into memory, and on to a GPU."""
    files = list(Path(pool, "v1/values").iterdir())
    host = torch.zeros(len(files), files[0].stat().st_size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    started = time.perf_counter()
    for file, row in zip(files, host.numpy()):
        with file.open("rb", buffering=0) as stream:
            stream.readinto(row)
    host.to(device)
    return host.nbytes / (time.perf_counter() - started)


def first_token(args, pool):
    llm, bench = start(args, kv_pool=pool)
    with llm:
        bench.seconds([bench.prompt(16)], [1])
        prompt = bench.prompt(args.tokens)
        computed, hits, rates = bench.seconds([prompt], [1]), [], []
        for _ in range(5):
            llm.engine.reset()  # It waits for the save, and forgets the local cache.
            before = llm.engine.stats.transfers
            hits.append(bench.seconds([prompt], [1]))
            gained = {name: value - before[name] for name, value in llm.engine.stats.transfers.items()}
            rates.append(gained["pool_loaded_bytes"] / gained["pool_load_seconds"])
        hit, rate = statistics.median(hits), statistics.median(rates)
        raw = statistics.median(path_rate(pool, llm.engine.ranks.runner.device) for _ in range(3))
    print(f"{args.tokens} tokens: computed in {computed:.3f} s, a hit in {hit:.3f} s, {computed / hit:.1f}x")
    print(f"load {rate / 1e9:.1f} GB/s, plain reads {raw / 1e9:.1f} GB/s, {rate / raw:.0%}")


def throughput(args, pool):
    def seconds(bench):
        return bench.seconds([bench.prompt(200) for _ in range(8)], [64] * 8)

    started = [start(args, kv_pool=each) for each in (None, pool, "mooncake://127.0.0.1:1")]
    turns = [[seconds(bench) for _, bench in started] for _ in range(6)][1:]
    plain, empty, dead = map(statistics.median, zip(*turns))
    print(f"throughput with a pool that never hits {plain / empty:.1%}, with a dead one {plain / dead:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--tokens", type=int, default=8191)
    args = parser.parse_args()
    for measure in (first_token, throughput):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as pool:
            measure(args, pool)
