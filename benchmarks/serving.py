"""Times Headrace's server beside llama.cpp's, on streamed chats that share prefixes and arrive at a steady rate.

    python benchmarks/serving.py MODEL --llama-cpp llama-server MODEL.gguf

Both engines get the same seeded chats, evenly spaced in time. A chat has one of three system prompts, which the engine
has seen before, and a question of its own. It is answered greedily with a fixed number of tokens.

A trial sends chats at one rate. Its throughput is the output that arrives during the second half of that time, when the
batch has built up. The rate is sustained if that is at least 95% of the output that the rate asks for.

The rates are found by bisection. For llama.cpp it seeks the highest sustained rate. For Headrace it seeks the highest
sustained rate at which the p99 time to a first token is below llama.cpp's at its own.

llama.cpp's best settings depend on the model and the machine, so find them first with `--tune-peer`.
"""

import argparse
import asyncio
import math
import os
import random
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.servers import ENVIRONMENT, KEY, Server

from headrace.bench_http import latencies, open_session, time_request

WORDS = (Path(__file__).parent / "mill.txt").read_text().split()
SYSTEM_PROMPT_WORDS = (350, 450, 550)
QUESTION_WORDS = 20
SUSTAINED_SHARE = 0.95
BURST = 16  # chats that are sent at once, to find the scale of the rates
SEARCH_RANGE = (0.2, 1.2)  # as shares of the rate at which a burst is answered
SLOT_TOKENS = 1024
# Each slot has a copy of its prefix. A slot that lacks one loads it from the prompt cache in RAM, which is on by
# default. A unified cache would by default empty its idle slots, and so keep fewer copies.
PEER_SETTINGS = [
    "--parallel 16 --no-kv-unified --flash-attn off",
    "--parallel 16 --no-kv-unified --flash-attn on",
    "--parallel 8 --no-kv-unified --flash-attn off",
    "--parallel 8 --no-kv-unified --flash-attn on",
    "--parallel 8 --kv-unified --no-cache-idle-slots --flash-attn on",
    "--parallel 4 --no-kv-unified --flash-attn off",
]


class LlamaServer(Server):
    _ANNOUNCEMENT = "listening on"

    def __init__(self, program, gguf, *, settings, threads):
        command = [program, "--model", gguf, "--host", "127.0.0.1", "--port", "0", "--api-key", KEY]
        command += ["--offline", "--no-ui", "--threads", str(threads), "--kv-unified-per-slot", str(SLOT_TOKENS)]
        self._start([*command, *shlex.split(settings)], ENVIRONMENT)


@dataclass
class Trial:
    rate: float  # chats a second
    tokens_per_s: float
    is_sustained: bool
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]

    def __str__(self):
        first = "{p50:.0f} ms (p99 {p99:.0f})".format(**self.first_token_ms)
        between = "{p50:.0f} ms (p99 {p99:.0f})".format(**self.inter_token_ms)
        verdict = "sustained" if self.is_sustained else "not sustained"
        speed = f"{self.rate:.2f} chats/s, {verdict}, {self.tokens_per_s:.1f} tokens/s"
        return f"{speed}; first token {first}, between tokens {between}"


class Client:
    """Sends the workload to one server."""

    def __init__(self, server, args):
        self._url = f"{server.ready().url}/v1/chat/completions"
        self._output_len = args.output_len
        self._seconds = args.seconds
        self._random = random.Random(args.seed)
        self._system_prompts = [self._words(count) for count in SYSTEM_PROMPT_WORDS]

    def warm_up(self):
        """Fill the prefix cache as earlier traffic would have. Returns the chats a second that a burst is served at."""
        # llama.cpp saves a copy of a prefix after each of these, and needs one for each slot that takes it.
        for _ in range(math.ceil(BURST / len(self._system_prompts)) + 1):
            for system_prompt in self._system_prompts:
                self._send([self._chat(system_prompt, output_len=4)])
        # With a unified cache it makes those copies only for chats that run at once.
        self._send(self._chats(BURST, output_len=4))
        timings = self._send(self._chats(BURST, self._output_len))
        rate = BURST / (time.perf_counter() - timings[0].sent_at)
        print(f"  a burst of {BURST}: {rate * self._output_len:.1f} tokens/s; {describe_prompts(timings)}")
        return rate

    def trial(self, rate):
        chats = self._chats(math.ceil(rate * self._seconds), self._output_len)
        timings = self._send(chats, interval=1 / rate)
        # A whole number of intervals, so that it does not matter where in one the count starts.
        seconds = math.ceil(len(timings) / 2) / rate
        end = timings[0].sent_at + len(timings) / rate
        tokens_per_s = sum(tokens_between(timing, end - seconds, end) for timing in timings) / seconds
        spreads = latencies(timings)
        trial = Trial(
            rate=rate,
            tokens_per_s=tokens_per_s,
            is_sustained=tokens_per_s >= SUSTAINED_SHARE * rate * self._output_len,
            first_token_ms=spreads["first_token_ms"],
            inter_token_ms=spreads["inter_token_ms"],
        )
        print(f"  {trial}; {describe_prompts(timings)}", flush=True)
        return trial

    def _words(self, count):
        return " ".join(self._random.choices(WORDS, k=count))

    def _chats(self, count, output_len):
        prompts = self._system_prompts
        return [self._chat(prompts[index % len(prompts)], output_len) for index in range(count)]

    def _chat(self, system_prompt, output_len):
        question = f"{self._words(QUESTION_WORDS)}\nCan you make a long story of these words?"
        return {
            "messages": [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": output_len,
            # llama.cpp ignores EOS by banning it. Headrace does that for `min_tokens`.
            "ignore_eos": True,
            "min_tokens": output_len,
        }

    def _send(self, chats, interval=0):
        async def send_one(session, index, chat):
            await asyncio.sleep(index * interval)
            timing = await time_request(session, self._url, chat)
            if timing.tokens != chat["max_tokens"]:
                raise SystemExit(f"{self._url} wrote {timing.tokens} tokens, not {chat['max_tokens']}")
            return timing

        async def send_all():
            async with open_session(KEY) as session:
                return await asyncio.gather(*(send_one(session, *each) for each in enumerate(chats)))

        return uvloop.run(send_all())


def tokens_between(timing, start, end):
    """A chunk can hold several tokens, so a request's tokens are spread evenly over its chunks."""
    chunks = sum(start <= arrived_at < end for arrived_at in timing.chunks_at)
    return timing.tokens * chunks / len(timing.chunks_at)


def describe_prompts(timings):
    total = sum(timing.usage["prompt_tokens"] for timing in timings)
    cached = sum(timing.usage["prompt_tokens_details"]["cached_tokens"] for timing in timings)
    return f"{len(timings)} prompts of {total / len(timings):.0f} tokens, {cached / total:.0%} cached"


def sweep(server, args, first_token_limit_ms=math.inf):
    """Returns the fastest trial that is sustained within the limit, and the most tokens a second in any run."""

    def passes(trial):
        return trial.is_sustained and trial.first_token_ms["p99"] < first_token_limit_ms

    client = Client(server, args)
    burst_rate = client.warm_up()
    low, high = (share * burst_rate for share in SEARCH_RANGE)
    trials = []
    for _ in range(args.trials):
        trial = client.trial((low + high) / 2)
        trials.append(trial)
        if passes(trial):
            low = trial.rate
        else:
            high = trial.rate
    best = max(filter(passes, trials), key=lambda trial: trial.rate, default=None)
    if best is None:
        raise SystemExit("No rate passed. Try more --trials, or more --seconds.")
    if all(map(passes, trials)):
        print("  Every rate passed, so a higher one may too.")
    return best, max(burst_rate * args.output_len, *(trial.tokens_per_s for trial in trials))


def compare(args):
    print(f"llama.cpp, with {args.peer_settings}")
    with LlamaServer(*args.llama_cpp, settings=args.peer_settings, threads=args.threads) as server:
        peer, peer_peak = sweep(server, args)
    print("Headrace")
    environment = ENVIRONMENT | {"OMP_NUM_THREADS": str(args.threads)}
    with Server(args.model, *shlex.split(args.settings), environment=environment) as server:
        ours, our_peak = sweep(server, args, first_token_limit_ms=peer.first_token_ms["p99"])
    print(f"llama.cpp at its highest sustained rate: {peer}")
    print(f"Headrace at its highest with a lower p99 first token: {ours}")
    print(f"That is {ours.tokens_per_s / peer.tokens_per_s:.2f} times llama.cpp's throughput.")
    print(f"Whatever the latency: {our_peak:.1f} against {peer_peak:.1f} tokens/s, {our_peak / peer_peak:.2f} times.")


def tune_peer(args):
    """Offer each setting the same load, which is more than the first can sustain."""
    rate = None
    speeds = {}
    for settings in PEER_SETTINGS:
        print(f"llama.cpp, with {settings}")
        with LlamaServer(*args.llama_cpp, settings=settings, threads=args.threads) as server:
            client = Client(server, args)
            burst_rate = client.warm_up()
            rate = rate or SEARCH_RANGE[1] * burst_rate
            speeds[settings] = client.trial(rate).tokens_per_s
    print(f"The fastest: --peer-settings='{max(speeds, key=speeds.get)}'")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--llama-cpp", nargs=2, metavar=("PROGRAM", "GGUF"), required=True)
    parser.add_argument("--settings", default="", help="flags for headrace serve, as one string")
    parser.add_argument("--peer-settings", default=PEER_SETTINGS[0], help="flags for llama-server, as one string")
    parser.add_argument("--tune-peer", action="store_true", help="only find the best of several --peer-settings")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for each engine")
    parser.add_argument("--output-len", type=int, default=64, help="tokens in each answer")
    parser.add_argument("--seconds", type=float, default=20, help="a trial's length, at least twice a chat's")
    parser.add_argument("--trials", type=int, default=5, help="rates to try for each engine")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tune_peer:
        tune_peer(args)
    else:
        compare(args)


if __name__ == "__main__":
    main()
