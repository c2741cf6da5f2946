"""What each request option costs beside greedy decoding, and how time grows with the work. Through `LLM` or HTTP."""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.servers import ENVIRONMENT, Server

from headrace import LLM, SamplingParams

_NOTE = {"type": "object", "properties": {"text": {"type": "string", "minLength": 900}}, "required": ["text"]}
OPTIONS = {
    "temperature": {"temperature": 0.8},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "top_k and top_p": {"temperature": 0.8, "top_p": 0.9, "top_k": 20},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "logprobs": {"logprobs": 5},
    "n of 4": {"temperature": 0.8, "n": 4},
    "a JSON schema": {"structured_outputs": {"json": _NOTE}},
    "a regex with counted repeats": {"structured_outputs": {"regex": "([a-z]{1,9} ){400}"}},
    "256 stop strings": {"stop": [f" the end {number}" for number in range(256)]},
}
TOOL_CALL = {
    "tools": [{"type": "function", "function": {"name": "note", "parameters": _NOTE}}],
    "tool_choice": "required",
}


def through_llm(llm):
    def run(prompts, fields):
        params = msgspec.convert(fields, SamplingParams)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    return run


def through_http(server):
    def ask(prompt, fields):
        if "tools" in fields:
            return server.json(
                "/v1/chat/completions", fields | {"messages": [{"role": "user", "content": str(prompt[0])}]}
            )
        return server.json("/v1/completions", fields | {"prompt": prompt})

    def run(prompts, fields):
        with ThreadPoolExecutor(256) as clients:
            list(clients.map(ask, prompts, [fields] * len(prompts)))

    return run


def report(run, options, batch, turns):
    def seconds(sequences, prompt_length=32, **fields):
        fields = {"temperature": 0, "max_tokens": 64, "ignore_eos": True} | fields
        prompts = [random.choices(range(100, 40_000), k=prompt_length) for _ in range(sequences // fields.get("n", 1))]
        started = time.perf_counter()
        run(prompts, fields)
        return time.perf_counter() - started

    seconds(batch)
    for name, fields in options.items():
        share = statistics.median(seconds(batch) / seconds(batch, **fields) for _ in range(turns))
        print(f"{name}: {share:.0%} of greedy throughput")
    for size in (3, 24, 200):
        print(f"batch {size}: {size * 32 / seconds(size, max_tokens=32):.0f} tokens/s")
    for count in (100, 1000):
        print(f"{count} short requests: {seconds(count, 8, max_tokens=4):.2f} s")
    for length in (800, 8000):
        print(f"a prompt of {length} tokens: {seconds(1, length, max_tokens=1):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--http", action="store_true")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    with Server(args.model, environment=ENVIRONMENT) if args.http else LLM(args.model) as engine:
        if args.http:
            report(through_http(engine.ready()), OPTIONS | {"a forced tool call": TOOL_CALL}, args.batch, args.turns)
        else:
            report(through_llm(engine), OPTIONS, args.batch, args.turns)
