"""What a server and a router share, in an application without a model: bodies, errors and slow clients."""

import asyncio
import itertools
import json
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from headrace.errors import UserError
from headrace.server import bodies
from headrace.server.access import ApiKeys
from headrace.server.config import HttpConfig
from headrace.server.http_metrics import HttpMetrics
from headrace.server.middleware import new_application
from headrace.server.sending import Sender, encode_in_pieces
from headrace.server.threads import RequestThreads


def run_against(handler, scenario, origins=()):
    """Run `scenario(client)` against an application that has this one handler."""

    async def run():
        config = HttpConfig(allowed_origins=json.dumps(origins))
        application = new_application(config, ApiKeys([]), HttpMetrics(labels={}))
        application.router.add_post("/", handler)
        async with TestClient(TestServer(application, host="127.0.0.1")) as client, asyncio.timeout(120):
            return await scenario(client)

    return asyncio.run(run())


@pytest.mark.parametrize(
    "error, status", [(UserError("why"), 400), (ValueError("why"), 500), (RecursionError("why"), 500)]
)
def test_only_a_user_error_blames_the_client_and_any_other_is_logged(error, status, caplog):
    async def fail(request):
        raise error

    async def ask(client):
        return await (await client.post("/")).json()

    answer = run_against(fail, ask)["error"]
    assert answer["code"] == status
    assert ("why" in answer["message"], "Traceback" in caplog.text) == (status == 400, status == 500)


def test_a_star_admits_every_origin():
    async def answer(request):
        return web.Response()

    async def ask(client):
        response = await client.post("/", headers={"Origin": "https://any.example"})
        return response.status, response.headers["Access-Control-Allow-Origin"]

    assert run_against(answer, ask, origins=["*"]) == (200, "https://any.example")


def test_an_endless_answer_is_made_only_as_it_is_read_and_a_client_that_stops_is_cut_off():
    ended = asyncio.Event()

    async def answer(request):
        try:
            return await Sender(timeout=0.05).send_json(request, itertools.repeat(b" " * 1000))
        finally:
            ended.set()

    async def never_read(client):
        response = await client.post("/")
        await ended.wait()
        return response.status

    assert run_against(answer, never_read) == 200


def test_large_bodies_are_refused_while_others_fill_the_memory_for_them():
    reader = bodies.BodyReader(max_held_bytes=300_000)
    holding = asyncio.Event()
    finish = asyncio.Event()

    async def hold_the_first(request):
        async with reader.read(request):
            if not holding.is_set():
                holding.set()
                await finish.wait()
        return web.Response()

    async def ask(client):
        async def status(size):
            return (await client.post("/", data=b" " * size)).status

        first = asyncio.create_task(status(290_000))
        await holding.wait()
        meanwhile = [await status(200_000), await status(20_000)]
        finish.set()
        return [*meanwhile, await first, await status(290_000)]

    assert run_against(hold_the_first, ask) == [429, 200, 200, 200]


def test_a_body_that_never_arrives_gets_a_408(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.01)

    async def read(request):
        async with bodies.BodyReader().read(request):
            return web.Response()

    async def send_half(client):
        reader, writer = await asyncio.open_connection(client.host, client.port)
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{")
        status_line = await reader.readline()
        writer.close()
        return status_line

    assert b" 408 " in run_against(read, send_half)


def test_brackets_and_escaped_quotes_in_strings_are_not_counted_as_items():
    fields = {"a": '\\"[{' * bodies.MAX_JSON_ITEMS + "\\", "b": ["[" * 100]}
    assert bodies.load_object(json.dumps(fields).encode()) == fields


def test_token_ids_are_not_counted_as_values():
    fields = {"prompt": [[1] * bodies.MAX_JSON_ITEMS, [2]]}
    assert bodies.load_object(json.dumps(fields).encode()) == fields


def test_pieces_join_to_the_same_json():
    value = {"a": iter([None, {1: 2.5}]), "b": {"c": iter([]), "d": [1, "é"]}, "e": {}}
    expected = {"a": [None, {"1": 2.5}], "b": {"c": [], "d": [1, "é"]}, "e": {}}
    assert json.loads(b"".join(encode_in_pieces(value))) == expected


def test_slow_work_keeps_no_smaller_request_waiting_and_is_told_when_its_client_leaves(monkeypatch):
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    started = threading.Event()
    told = []

    def work(cancelled):
        started.set()
        told.append(cancelled.wait(120))

    async def run():
        threads = RequestThreads()
        large = asyncio.create_task(threads.run_cancellable(2**24, work))
        await asyncio.to_thread(started.wait)
        assert await threads.run(2**16, lambda: "served") == "served"
        large.cancel()
        return await threads.run(2**24, told.copy)

    assert asyncio.run(run()) == [True]
