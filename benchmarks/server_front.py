"""The front process alone, over an engine that runs no model: streaming rate, first-token time, and memory."""

import argparse
import asyncio
import statistics
import sys
import time
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.servers import KEY, ONE_THREAD, Server

from headrace.bench_http import HttpWorkload, time_server

CHAT = {"messages": [{"role": "user", "content": "What is the capital of France? " * 12}], "stream": True}


def started(model, step_seconds=0):
    return Server(model, scripted=True, environment=ONE_THREAD | {"STEP_SECONDS": str(step_seconds)})


def streaming(server, label):
    workload = HttpWorkload(url=server.url, api_key=KEY, num_prompts=256, max_concurrency=256, output_len=2000)
    before = sum(server.front.cpu_times()[:2])
    result = time_server(workload)
    cost = 1e6 * (sum(server.front.cpu_times()[:2]) - before) / result["output_tokens"]
    print(f"256 streams, {label}: {result['output_tokens_per_s']:,.0f} tokens/s, {cost:.1f} µs of front CPU a token")


async def chat(session, hang_up=False, **fields):
    """Seconds to the first token."""
    started_at = time.perf_counter()
    async with session.post("/v1/chat/completions", json=CHAT | fields, raise_for_status=True) as response:
        await response.content.readline()
        seconds = time.perf_counter() - started_at
        if hang_up:
            response.close()
        else:
            await response.read()
    return seconds


async def latency_and_memory(server):
    async with aiohttp.ClientSession(server.url, headers={"Authorization": f"Bearer {KEY}"}) as session:
        cuts = statistics.quantiles([1000 * await chat(session, max_tokens=1) for _ in range(1100)][100:], n=100)
        print(f"first token of a chat, the client's time included: median {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms")

        async def client(requests):
            for index in range(requests):
                await chat(session, hang_up=index % 3 == 0, max_tokens=32 if index % 3 else 4000)

        for done in range(1200, 12_001, 1200):
            await asyncio.gather(*(client(75) for _ in range(16)))
            front, engine = (each.memory_info().rss / 2**20 for each in (server.front, server.engine))
            print(f"after {done:6,} requests, a third of which hung up: front {front:.1f} MiB, engine {engine:.1f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL, help="supplies the tokenizer and the chat template")
    model = parser.parse_args().model
    # At a pace, each token is a write of its own. Flat out, tokens that wait for the front share one.
    with started(model, step_seconds=0.004) as server:
        streaming(server.ready(), "a step every 4 ms (64,000 tokens/s offered)")
    with started(model) as server:
        asyncio.run(latency_and_memory(server.ready()))
        streaming(server, "engine flat out")
