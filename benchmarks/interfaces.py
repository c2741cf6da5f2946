"""Runs the same chats through `LLM`, `AsyncLLM` and the three HTTP APIs. It is a part of `everywhere.py`."""

import asyncio
import random
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.servers import ENVIRONMENT, KEY, Server

import headrace  # Its engines load on first use, and reading streams does not need them.
from headrace.bench_http import open_session

PATHS = {"chat": "/v1/chat/completions", "Responses": "/v1/responses", "Messages": "/v1/messages"}
INTERFACES = ("LLM", "AsyncLLM", *PATHS)
# Its text is longer than any answer here, so no grammar ends one early.
NOTE = {"type": "object", "properties": {"text": {"type": "string", "minLength": 2000}}, "required": ["text"]}
STOP_STRINGS = [f" the end {number}" for number in range(256)]


def in_all(fields):
    return dict.fromkeys(INTERFACES, fields)


# A feature's fields, for each interface that has it
FEATURES = {
    "plain": in_all({}),
    "sampling": in_all({"temperature": 0.8, "top_p": 0.9}),
    "penalties": in_all({"repetition_penalty": 1.1, "frequency_penalty": 0.2}),
    "logprobs": {
        "LLM": {"logprobs": 5},
        "AsyncLLM": {"logprobs": 5},
        "chat": {"logprobs": True, "top_logprobs": 5},
        "Responses": {"top_logprobs": 5},
    },
    "a JSON schema": {
        "LLM": {"structured_outputs": {"json": NOTE}},
        "AsyncLLM": {"structured_outputs": {"json": NOTE}},
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": NOTE}}},
        "Responses": {"text": {"format": {"type": "json_schema", "name": "note", "schema": NOTE}}},
        "Messages": {"output_config": {"format": {"type": "json_schema", "schema": NOTE}}},
    },
    "a costly regex": in_all({"structured_outputs": {"regex": "([a-z]{1,9} ){400}"}}),
    "a forced tool call": {
        "chat": {
            "tools": [{"type": "function", "function": {"name": "note", "parameters": NOTE}}],
            "tool_choice": "required",
        },
        "Responses": {"tools": [{"type": "function", "name": "note", "parameters": NOTE}], "tool_choice": "required"},
        "Messages": {"tools": [{"name": "note", "input_schema": NOTE}], "tool_choice": {"type": "any"}},
    },
    "256 stop strings": in_all({"stop": STOP_STRINGS}) | {"Messages": {"stop_sequences": STOP_STRINGS}},
}


async def read_streams(server, path, bodies):
    """The events are not parsed, so that the client is never what limits the rate."""

    async def read(session, body):
        async with session.post(server.url + path, json=body | {"stream": True}) as response:
            if response.status != 200:
                raise SystemExit(f"{path} answered {response.status}: {await response.text()}")
            async for _ in response.content.iter_any():
                pass

    async with open_session(KEY) as session:
        await asyncio.gather(*(read(session, body) for body in bodies))


def timed(function, *arguments):
    started_at = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started_at


def through_llm(llm, chats, fields):
    """Returns the output tokens, and the seconds that they took. So do the next two."""
    params = msgspec.convert(fields, headrace.SamplingParams)
    outputs, seconds = timed(partial(llm.chat, use_tqdm=False), chats, params)
    return sum(len(output.outputs[0].token_ids) for output in outputs), seconds


def through_async_llm(engine, tokenizer, chats, fields):
    params = msgspec.convert(fields, headrace.SamplingParams)
    params.output_kind = headrace.RequestOutputKind.DELTA

    async def read(number, chat):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        outputs = engine.generate(prompt, params, str(number))
        return sum([len(output.outputs[0].token_ids) async for output in outputs])

    async def read_all():
        return sum(await asyncio.gather(*map(read, range(len(chats)), chats)))

    return timed(asyncio.run, read_all())


def through_http(server, api, chats, fields):
    fields = dict(fields)
    if api == "Responses":
        fields["max_output_tokens"] = fields.pop("max_tokens")
        bodies = [fields | {"input": chat} for chat in chats]
    else:
        bodies = [fields | {"messages": chat} for chat in chats]
    tokens_before = server.metric("vllm:generation_tokens_total")
    _, seconds = timed(uvloop.run, read_streams(server, PATHS[api], bodies))
    return server.metric("vllm:generation_tokens_total") - tokens_before, seconds


def tokens_per_second(runners, interface, *, feature, batch, output_len):
    """Answer one batch of short chats, and check that no answer was cut short."""
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"Why {random.randrange(1000, 10_000)}?"}] for _ in range(batch)]
    fields = {"temperature": 0, "max_tokens": output_len, "ignore_eos": True} | FEATURES[feature][interface]
    tokens, seconds = runners[interface](chats, fields)
    if tokens != batch * output_len:
        raise SystemExit(f"{interface} wrote {tokens:.0f} tokens with {feature}, not {batch * output_len}")
    return tokens / seconds


@contextmanager
def open_interfaces(model, **options):
    """Yields `tokens_per_second`, bound to three engines that are all loaded at once so that they can take turns."""
    options["gpu_memory_utilization"] = 0.3
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with (
        Server(model, *flags, environment=ENVIRONMENT) as server,
        headrace.LLM(model, **options) as llm,
        headrace.AsyncLLM.from_engine_args(headrace.EngineArgs(model, **options)) as engine,
    ):
        runners = {
            "LLM": partial(through_llm, llm),
            "AsyncLLM": partial(through_async_llm, engine, llm.get_tokenizer()),
        }
        for api in PATHS:
            runners[api] = partial(through_http, server.ready(), api)
        yield partial(tokens_per_second, runners)
