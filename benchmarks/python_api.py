"""`run-batch` beside `LLM` on one workload, and an update from tensors beside a cold load."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from headrace import LLM, SamplingParams
from headrace.batch.files import Results, read_requests
from headrace.batch.run import BatchRunner
from headrace.server.config import ServerConfig
from headrace.server.model import ServedModel

COLD_LOAD = """
import sys, time
started_at = time.perf_counter()
import torch
imported_at = time.perf_counter()
from headrace import LLM, SamplingParams
llm = LLM(sys.argv[1], gpu_memory_utilization=0.4)
llm.generate("a", SamplingParams(max_tokens=1), use_tqdm=False)
print(time.perf_counter() - started_at, time.perf_counter() - imported_at)
"""


def seconds(function, *arguments):
    started_at = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_at


def run_llm(llm, settings, prompts):
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], SamplingParams(**settings), use_tqdm=False)


def run_batch(runner, settings, prompts):
    """All of the command but its start, from the input file to the output file."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "in.jsonl")
        with file.open("w") as lines:
            for number, prompt in enumerate(prompts):
                request = {"custom_id": str(number), "url": "/v1/completions", "body": {"prompt": prompt, **settings}}
                print(json.dumps(request), file=lines)
        requests = read_requests(file)
        with closing(Results(Path(folder, "out.jsonl"), requests, b"")) as results:
            for answer in runner.answers(requests):
                results.add(*answer)
            results.finish()
            assert not results.num_failed


def compare_throughput(llm, args):
    settings = {"max_tokens": args.output_len, "temperature": 0, "ignore_eos": True}
    runner = BatchRunner(ServedModel(llm.engine.checkpoint, ServerConfig()), llm.engine)
    runs = {"LLM": partial(run_llm, llm), "run-batch": partial(run_batch, runner)}
    times = {name: [] for name in runs}
    for _ in range(args.turns + 1):  # In turns, so that a noisy moment falls on both. The first warms up.
        for name, run in runs.items():
            prompts = [random.choices(range(100, 10_000), k=16) for _ in range(args.batch)]
            times[name].append(seconds(run, settings, prompts))
    speeds = {name: args.batch * args.output_len / statistics.median(each[1:]) for name, each in times.items()}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.0f} tokens/s, {speed / speeds['LLM']:.1%} of LLM")


def compare_update(llm, cold, without_import):
    from safetensors.torch import load_file

    files = llm.engine.checkpoint.weight_files()
    tensors = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}

    def update():
        llm.update_weights(tensors)
        llm.generate("a", SamplingParams(max_tokens=1), use_tqdm=False)

    took = statistics.median(seconds(update) for _ in range(3))
    print(f"To a first token: an update from tensors {took:.2f} s, a cold load {cold:.2f} s, {took / cold:.0%}")
    print(f"Without PyTorch's import a cold load takes {without_import:.2f} s, {took / without_import:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    with LLM(args.model, gpu_memory_utilization=0.4) as llm:
        compare_throughput(llm, args)
        cold_load = subprocess.check_output([sys.executable, "-c", COLD_LOAD, llm.engine.checkpoint.folder])
        compare_update(llm, *map(float, cold_load.split()))
