"""Times any OpenAI-compatible server, through streamed /v1/completions.

Prompts are random token ids, so that they share no prefix, and decoding is greedy and ignores EOS.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import aiohttp
import msgspec
import numpy as np
import uvloop
from msgspec import Meta

from headrace.errors import UserError

_TOKEN_IDS = range(10, 200)  # within any vocabulary


class HttpWorkload(msgspec.Struct, frozen=True, kw_only=True):
    url: Annotated[str | None, Meta(description="the server to time, such as http://127.0.0.1:8000")] = None
    api_key: Annotated[str | None, Meta(description="the server's key")] = None
    num_prompts: Annotated[int, Meta(ge=1, description="requests to send")] = 64
    max_concurrency: Annotated[int, Meta(ge=1, description="requests open at once")] = 16
    input_len: Annotated[int, Meta(ge=1, description="tokens in each prompt")] = 128
    output_len: Annotated[int, Meta(ge=1, description="tokens in each output")] = 128


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None  # Only a chat has it.

    @property
    def has_output(self) -> bool:
        """A chat also sends chunks that hold only its role, or why it ended."""
        return self.delta is None or bool(self.delta.content)


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: dict[str, Any] | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Timing:
    """When a request was sent and each piece of its output arrived, and the usage that the server reported."""

    sent_at: float
    chunks_at: list[float]
    usage: dict[str, Any]

    @property
    def tokens(self) -> int:
        return self.usage.get("completion_tokens", 0)


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """A client that never makes a request wait for a connection."""
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
    )


def time_server(workload: HttpWorkload, model: str | None = None) -> dict[str, Any]:
    """Run the workload, and return its throughput and latencies."""

    async def run() -> dict[str, Any]:
        async with open_session(workload.api_key) as session:
            return await _measure(session, workload, model)

    try:
        return uvloop.run(run())
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        raise UserError(f"cannot time {workload.url}: {type(error).__name__}: {error}") from None


async def _measure(session: aiohttp.ClientSession, workload: HttpWorkload, model: str | None) -> dict[str, Any]:
    base = str(workload.url).rstrip("/").removesuffix("/v1") + "/v1"
    if model is None:
        async with session.get(f"{base}/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
    settings = {
        "model": model,
        "temperature": 0,
        "ignore_eos": True,
        "max_tokens": workload.output_len,
    }
    slots = asyncio.Semaphore(workload.max_concurrency)

    async def send(**changes: Any) -> Timing:
        async with slots:
            # Unseeded, or a second run would find the first one's prompts in the server's cache.
            body = settings | changes | {"prompt": random.choices(_TOKEN_IDS, k=workload.input_len)}
            return await time_request(session, f"{base}/completions", body)

    await send(max_tokens=1)  # warms up
    started_at = time.perf_counter()
    timings = await asyncio.gather(*(send() for _ in range(workload.num_prompts)))
    seconds = time.perf_counter() - started_at
    tokens = sum(timing.tokens for timing in timings)
    return {
        "model": model,
        "requests": len(timings),
        "output_tokens": tokens,
        "seconds": round(seconds, 3),
        "requests_per_s": round(len(timings) / seconds, 2),
        "output_tokens_per_s": round(tokens / seconds, 1),
        **latencies(timings),
    }


def latencies(timings: list[Timing]) -> dict[str, Any]:
    """The spread of the times to a first token, between tokens, and to a request's end."""
    gaps = [after - before for timing in timings for before, after in pairwise(timing.chunks_at)]
    return {
        "first_token_ms": _spread([timing.chunks_at[0] - timing.sent_at for timing in timings]),
        "inter_token_ms": _spread(gaps),
        "request_ms": _spread([timing.chunks_at[-1] - timing.sent_at for timing in timings]),
    }


async def time_request(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    """Stream one completion or chat."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    timing = Timing(sent_at=time.perf_counter(), chunks_at=[], usage={})
    async with session.post(url, json=body) as response:
        if response.status != 200:
            raise UserError(f"{url} answered {response.status}: {(await response.text())[:500]}")
        async for arrived_at, chunk in _chunks(response):
            if chunk.error:
                raise UserError(f"{url} failed in mid-stream: {chunk.error}")
            if any(choice.has_output for choice in chunk.choices):
                timing.chunks_at.append(arrived_at)
            if chunk.usage:
                timing.usage = chunk.usage
    if not (timing.chunks_at and timing.tokens):
        raise UserError(f"{url} streamed no tokens, or no usage to count them by")
    return timing


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, _Chunk]]:
    """Each event of a stream, with the time at which it arrived."""
    unfinished = b""
    async for data in response.content.iter_any():
        arrived_at = time.perf_counter()
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                yield arrived_at, _decode_chunk(line.removeprefix(b"data:"))


def _spread(seconds: list[float]) -> dict[str, float] | None:
    """The mean and three percentiles, in milliseconds."""
    if not seconds:
        return None
    values = {"mean": np.mean(seconds)}
    for percent in (50, 90, 99):
        values[f"p{percent}"] = np.percentile(seconds, percent)
    return {name: round(1000 * float(value), 3) for name, value in values.items()}
