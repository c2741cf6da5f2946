"""When an instance breaks off a stream, the router ends it with an event that makes each official client raise."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import anthropic
import openai
import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

from headrace.router.replies import Reply
from headrace.server.access import ApiKeys
from headrace.server.config import HttpConfig
from headrace.server.http_metrics import HttpMetrics
from headrace.server.middleware import new_application
from headrace.server.sending import STREAM_HEADERS, Sender, named_event

pytestmark = pytest.mark.slow

SAID = [{"role": "user", "content": "Hello"}]


def error_after(first_event, path, open_stream):
    """What a client raises when the instance sends this event and half of another, and then disappears."""

    async def run():
        has_arrived = asyncio.Event()

        async def break_off(request):
            response = web.StreamResponse(headers=STREAM_HEADERS)
            await response.prepare(request)
            await response.write(named_event(first_event) + named_event(first_event)[:-9])
            await has_arrived.wait()
            request.transport.abort()
            return response

        async def relay(request):
            instance = SimpleNamespace(name="decode", role="decode", awaited=nullcontext)
            async with ClientSession() as session, session.post(server.make_url(path)) as response:
                return await Reply(instance, response).relay(request, Sender(timeout=120))

        decode = web.Application()
        decode.router.add_post(path, break_off)
        front = new_application(HttpConfig(), ApiKeys([]), HttpMetrics(labels={}))
        front.router.add_post(path, relay)
        async with TestServer(decode) as server, TestServer(front) as router, asyncio.timeout(120):
            stream = await open_stream(str(router.make_url("/")))
            assert (await anext(stream)).type == first_event["type"]
            has_arrived.set()
            with pytest.raises((openai.APIError, anthropic.APIError), match="the decode instance failed") as caught:
                await anext(stream)
            return caught.value

    return asyncio.run(run())


def test_openais_client_raises_on_a_broken_stream_of_responses():
    def open_stream(url):
        return openai.AsyncOpenAI(base_url=url + "v1", api_key="none").responses.create(input=SAID, stream=True)

    error = error_after({"type": "response.created", "sequence_number": 0}, "/v1/responses", open_stream)
    assert (error.body["type"], error.body["code"]) == ("server_error", 502)


def test_anthropics_client_raises_on_a_broken_stream_of_messages():
    def open_stream(url):
        client = anthropic.AsyncAnthropic(base_url=url, api_key="none")
        return client.messages.create(model="any", messages=SAID, max_tokens=1, stream=True)

    error = error_after({"type": "message_start"}, "/v1/messages", open_stream)
    assert error.body["error"]["type"] == "api_error"
