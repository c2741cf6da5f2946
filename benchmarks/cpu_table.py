"""Times Headrace beside its peers on a CPU, and prints tokens a second for each workload.

    python benchmarks/cpu_table.py MODEL [--llama-cpp llama-batched-bench MODEL.gguf] [--vllm PYTHON] [option=value ...]

Engines take turns, each in a process of its own, and each cell is an engine's best round. Prompts are random tokens.
llama.cpp gets the better of `-fa on` and `-fa off`, and at batch 16 the one that decoded faster at batch 1.
`PYTHON` is an interpreter that has vLLM's CPU build.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from typing import NamedTuple


class Run(NamedTuple):
    sequences: int
    prompt_tokens: int
    steps: int
    prefill_name: str | None
    decode_name: str


RUNS = [
    Run(1, 512, 64, "prefill_512", "decode_b1"),
    Run(16, 256, 32, None, "decode_b16"),
    Run(1, 4096, 32, "prefill_4k", "decode_b1_4k"),
]
WORKLOADS = ["prefill_512", "prefill_4k", "decode_b1", "decode_b16", "decode_b1_4k"]
VOCAB = 49152


def time_llm(engine, model, options):
    """Through the `LLM` class, which Headrace and vLLM share."""
    package = __import__(engine)
    llm = package.LLM(model, max_model_len=4352, block_size=64, skip_tokenizer_init=True, **options)

    def seconds(prompts, tokens):
        params = package.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - started

    rates = {}
    for run in [Run(1, 512, 4, None, "warm_up"), *RUNS]:
        # One token past a page, so that the later calls compute only that token before they decode.
        prompts = [random.choices(range(3, VOCAB), k=run.prompt_tokens + 1) for _ in range(run.sequences)]
        prefill = seconds(prompts, 1)
        with_steps = min(seconds(prompts, run.steps + 1) for _ in range(2))
        without = min(seconds(prompts, 1) for _ in range(2))
        rates[run.prefill_name] = run.sequences * run.prompt_tokens / prefill
        rates[run.decode_name] = run.sequences * run.steps / (with_steps - without)
    return {name: rates[name] for name in WORKLOADS}


def time_in_process(python, engine, model, settings):
    command = [python, __file__, model, "--only", engine, *settings]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"prefill')))


def time_llama_cpp(program, gguf, flash_attention, runs):
    rates = {}
    for run in runs:
        flags = {
            "-m": gguf,
            "-fa": flash_attention,
            "-npl": run.sequences,
            "-npp": run.prompt_tokens,
            "-ntg": run.steps,
            "-c": run.sequences * (run.prompt_tokens + 256),
            "-t": len(os.sched_getaffinity(0)),
            "--output-format": "jsonl",
        }
        command = [program, *(str(word) for flag in flags.items() for word in flag)]
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout
        row = json.loads(next(line for line in output.splitlines() if b'"speed_pp"' in line))
        rates[run.prefill_name] = row["speed_pp"]
        rates[run.decode_name] = row["speed_tg"]
    return {name: rate for name, rate in rates.items() if name}


def turns(args):
    """Each engine's name and rates, for one round. Headrace runs between the peer's two settings."""
    single = [run for run in RUNS if run.sequences == 1]
    batched = [run for run in RUNS if run.sequences > 1]
    peer = {}
    if args.llama_cpp:
        peer["on"] = time_llama_cpp(*args.llama_cpp, "on", single)
    yield "Headrace", time_in_process(sys.executable, "headrace", args.model, args.settings)
    if args.llama_cpp:
        peer["off"] = time_llama_cpp(*args.llama_cpp, "off", single)
        print("llama.cpp by -fa", peer, file=sys.stderr)
        better = max(peer, key=lambda setting: peer[setting]["decode_b1"] * peer[setting]["decode_b1_4k"])
        rates = {name: max(each[name] for each in peer.values()) for name in peer[better]}
        yield "llama.cpp", rates | time_llama_cpp(*args.llama_cpp, better, batched)
    if args.vllm:
        yield "vLLM", time_in_process(args.vllm, "vllm", args.model, [])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*", metavar="option=value", help="for Headrace's LLM")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("PROGRAM", "GGUF"))
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["headrace", "vllm"], help="time this engine here, and print JSON")
    args = parser.parse_intermixed_args()
    if args.only:
        options = dict(setting.split("=") for setting in args.settings)
        print(json.dumps(time_llm(args.only, args.model, options)))
        return

    best = {}
    for _ in range(args.rounds):
        for engine, rates in turns(args):
            print(engine, {name: round(rate, 1) for name, rate in rates.items()}, file=sys.stderr)
            best[engine] = {name: max(rate, best.get(engine, rates)[name]) for name, rate in rates.items()}
    for engine, rates in best.items():
        ratios = [best["Headrace"][name] / rates[name] for name in WORKLOADS]
        cells = [f"{name} {rates[name]:.1f} ({ratio:.2f}x)" for name, ratio in zip(WORKLOADS, ratios)]
        print(f"{engine}: {', '.join(cells)}; geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
