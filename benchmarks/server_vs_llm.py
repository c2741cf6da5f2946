"""Output tokens per second through streamed HTTP, beside `LLM.generate` on the same workload."""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.servers import ENVIRONMENT, KEY, Server

from headrace import LLM, SamplingParams
from headrace.bench import Bench
from headrace.bench_http import HttpWorkload, time_server

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    # Both engines are loaded at once, so each gets under half of a GPU.
    with (
        Server(args.model, "--gpu-memory-utilization", "0.45", environment=ENVIRONMENT) as server,
        LLM(args.model, gpu_memory_utilization=0.45) as llm,
    ):
        sizes = {"num_prompts": args.batch, "max_concurrency": args.batch, "output_len": args.output_len}
        workload = HttpWorkload(url=server.ready().url, api_key=KEY, input_len=32, **sizes)
        bench = Bench(llm, SamplingParams, llm.engine.checkpoint.config.vocab_size)

        def offline():
            prompts = [bench.prompt(workload.input_len) for _ in range(args.batch)]
            return args.batch * args.output_len / bench.seconds(prompts, [args.output_len] * args.batch)

        # In turns, so that a noisy moment falls on both. The first turn warms up.
        turns = [(time_server(workload)["output_tokens_per_s"], offline()) for _ in range(args.turns + 1)][1:]
    served, direct = map(statistics.median, zip(*turns))
    print(f"batch {args.batch}: HTTP {served:.0f}, LLM {direct:.0f} tokens/s, {served / direct:.1%}")
