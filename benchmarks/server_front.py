"""The front process alone, over an engine that runs no model: streaming rates, first-token time, and memory.

The server logs as it does by default, to a file.
"""

import argparse
import asyncio
import re
import statistics
import sys
import time
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from interfaces import read_streams
from support import REAL_MODEL
from support.servers import KEY, ONE_THREAD, Server, wait_until

from headrace.bench_http import open_session

CHAT = {"messages": [{"role": "user", "content": "What is the capital of France? " * 12}], "stream": True}
STREAMS = 256


def long_requests(tokens):
    """The same work in each API's body, by path."""
    return {
        "/v1/completions": {"prompt": CHAT["messages"][0]["content"], "max_tokens": tokens},
        "/v1/chat/completions": {"messages": CHAT["messages"], "max_tokens": tokens},
        "/v1/responses": {"input": CHAT["messages"], "max_output_tokens": tokens},
        "/v1/messages": {"messages": CHAT["messages"], "max_tokens": tokens},
    }


def started(model, step_seconds=0):
    return Server(model, scripted=True, environment=ONE_THREAD | {"STEP_SECONDS": str(step_seconds)})


def wait_for_log_lines(server, path, output_len):
    """The rate counts only if every stream was logged."""
    line = re.compile(rf"path={path} status=200 .* output_tokens={output_len} ")
    wait_until(lambda: len(line.findall(server.log)) >= STREAMS, seconds=10)


def streaming(server, label, output_len):
    print(f"{STREAMS} streams, {label}")
    for path, body in long_requests(output_len).items():
        tokens_before = server.metric("vllm:generation_tokens_total")
        cpu_before = sum(server.front.cpu_times()[:2])
        started_at = time.perf_counter()
        uvloop.run(read_streams(server, path, [body] * STREAMS))
        seconds = time.perf_counter() - started_at
        cpu_seconds = sum(server.front.cpu_times()[:2]) - cpu_before
        tokens = server.metric("vllm:generation_tokens_total") - tokens_before
        if tokens != STREAMS * output_len:
            raise SystemExit(f"{path} streamed {tokens:,.0f} tokens, not {STREAMS * output_len:,}")
        wait_for_log_lines(server, path, output_len)
        print(f"  {path:22}{tokens / seconds:9,.0f} tokens/s, {1e6 * cpu_seconds / tokens:.1f} µs of front CPU a token")


async def chat(session, url, hang_up=False, **fields):
    """Seconds to the first token."""
    started_at = time.perf_counter()
    async with session.post(url, json=CHAT | fields, raise_for_status=True) as response:
        await response.content.readline()
        seconds = time.perf_counter() - started_at
        if hang_up:
            response.close()
        else:
            await response.read()
    return seconds


async def latency_and_memory(server):
    url = f"{server.url}/v1/chat/completions"
    async with open_session(KEY) as session:
        milliseconds = [1000 * await chat(session, url, max_tokens=1) for _ in range(1100)]
        cuts = statistics.quantiles(milliseconds[100:], n=100)
        print(f"first token of a chat, the client's time included: median {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms")

        async def client(requests):
            for index in range(requests):
                await chat(session, url, hang_up=index % 3 == 0, max_tokens=32 if index % 3 else 4000)

        for done in range(1200, 12_001, 1200):
            await asyncio.gather(*(client(75) for _ in range(16)))
            front, engine = (each.memory_info().rss / 2**20 for each in (server.front, server.engine))
            print(f"after {done:6,} requests, a third of which hung up: front {front:.1f} MiB, engine {engine:.1f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL, help="supplies the tokenizer and the chat template")
    parser.add_argument("--output-len", type=int, default=2000, help="tokens in each stream")
    parser.add_argument("--streams-only", action="store_true", help="leave out the first-token time and the memory")
    args = parser.parse_args()
    # At a pace, each token is a write of its own. Flat out, tokens that wait for the front share one.
    with started(args.model, step_seconds=0.004) as server:
        streaming(server.ready(), "a step every 4 ms (64,000 tokens/s offered)", args.output_len)
    with started(args.model) as server:
        server.ready()
        if not args.streams_only:
            asyncio.run(latency_and_memory(server))
        streaming(server, "engine flat out", args.output_len)
