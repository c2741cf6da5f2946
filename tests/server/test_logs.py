"""The log of a server: what a request's line holds, what it never holds, and a stderr that nobody reads."""

import asyncio
import json
import logging
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.scripted_engine import ScriptedEngine, saying
from support.servers import KEY, wait_until

from headrace import logs, wire
from headrace.config import EngineConfig
from headrace.engine.process import Report, run_engine
from headrace.errors import UserError
from headrace.messages import SchedulerStats
from headrace.server.engine_client import EngineClient
from headrace.server.errors import as_api_error
from headrace.workers.protocol import Start

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SECRET = "xyzzy"
MESSAGES = [{"role": "user", "content": SECRET}]
POSTS = {
    CHAT: {"messages": MESSAGES, "max_tokens": 2},
    COMPLETIONS: {"prompt": SECRET, "max_tokens": 2},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/responses/input_tokens": {"input": SECRET},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/tokenize": {"prompt": SECRET},
    "/detokenize": {"tokens": [9]},
    "/release_lease": {},
}


def line_for(server, path, body=None, key=KEY):
    return server.request_line(server.response(path, body, key).headers["X-Request-Id"])


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_responses_id_its_tokens_and_its_times(scripted, stream):
    body = {"prompt": [[9] * 7, [9] * 4], "n": 2, "max_tokens": 5, "stream": stream}
    with closing(scripted.send(COMPLETIONS, body)) as connection:
        response = connection.getresponse()
        request_id = response.headers["X-Request-Id"]
        assert f'"id":"cmpl-{request_id}"' in response.read().decode()
    line = scripted.request_line(request_id)
    expected = {"level": "INFO", "status": "200", "prompt_tokens": "11", "output_tokens": "20", "finish": "length"}
    assert expected.items() <= line.items() and line["path"] == COMPLETIONS
    assert 0 <= float(line["queue_s"]) <= float(line["ttft_s"]) <= float(line["total_s"])


@pytest.mark.slow
def test_every_route_returns_the_clients_id_and_logs_no_text(scripted):
    gets = dict.fromkeys(["/v1/models", "/v1/models/tiny", f"/version?key={SECRET}", "/health", "/metrics", "/none"])
    for index, (path, body) in enumerate((gets | POSTS).items()):
        for key in (KEY, None):
            request_id = f"route-{index}-{key is None}"
            response = scripted.response(path, body, key, headers={"X-Request-Id": request_id})
            assert response.headers["X-Request-Id"] == request_id
            if path not in ("/health", "/metrics"):
                assert scripted.request_line(request_id)["status"] == str(response.status)
    assert SECRET not in scripted.log
    assert "path=/health status=200" not in scripted.log and "path=/metrics status=401" in scripted.log


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"top_p": 7}, "top_p must be between"),
        ({"max_tokens": SECRET}, "missing or invalid: max_tokens"),
        ({"max_tokens": 10**6}, "prompt is too long"),
        ({"model": SECRET}, "is not served here"),
        ({"reasoning_effort": [SECRET]}, "reasoning_effort"),
        ({"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, ".py:"),
    ],
)
def test_a_refusals_cause_is_logged_without_what_it_quotes(scripted, fields, cause):
    line = line_for(scripted, CHAT, POSTS[CHAT] | fields)
    assert line["level"] == "WARNING" and line["cause"] and cause in line["cause"]
    assert SECRET not in scripted.log


@pytest.mark.slow
@pytest.mark.parametrize("constraint", [{"regex": f"({SECRET}"}, {"grammar": f"start: {SECRET}"}])
def test_the_engines_refusal_of_a_grammar_is_logged_without_it(server, constraint):
    line = line_for(server, CHAT, POSTS[CHAT] | {"structured_outputs": constraint})
    assert line["status"] == "400" and line["cause"] and SECRET not in server.log


@pytest.mark.slow
def test_a_stream_that_fails_or_is_left_is_logged_as_such(scripted, server):
    line = line_for(scripted, COMPLETIONS, {"prompt": "a", "stream": True} | saying("one two", then="error"))
    assert (line["level"], line["status"], line["cause"]) == ("ERROR", "500", "the script says to fail")

    endless = {"prompt": "a", "stream": True, "max_tokens": 60_000, "ignore_eos": True, "request_id": "left"}
    with closing(server.send(COMPLETIONS, endless)) as connection:
        connection.getresponse().close()
    line = server.request_line("left")
    assert (line["status"], line["finish"]) == ("499", "abort") and int(line["output_tokens"]) > 0


@pytest.mark.slow
def test_a_clients_id_adds_no_field_and_no_line(scripted):
    tricky = 'a" status=500 \\'
    with closing(scripted.send(CHAT, POSTS[CHAT] | {"request_id": "b"}, headers={"X-Request-Id": tricky})) as sent:
        assert json.loads(sent.getresponse().read())["id"] == f"chatcmpl-{tricky}"
    assert scripted.request_line(tricky)["status"] == "200"

    assert line_for(scripted, CHAT, POSTS[CHAT] | {"request_id": "a\r\nforged"})["status"] == "200"
    for unusable in ("forged\xe9", "forged" * 50):
        response = scripted.response("/version", headers={"X-Request-Id": unusable})
        scripted.request_line(response.headers["X-Request-Id"])
    assert line_for(scripted, "/%0Aa%1B")["path"] == "/%0Aa%1B"
    assert "forged" not in scripted.log


def test_a_fault_of_ours_logs_its_stack_and_not_its_message(caplog):
    try:
        try:
            {}[SECRET]
        except KeyError as error:
            raise RuntimeError(SECRET) from error
    except RuntimeError as error:
        assert as_api_error(error).cause == "internal error (RuntimeError)"
    assert "KeyError" in caplog.text and "test_logs.py" in caplog.text and SECRET not in caplog.text


def quote_a_request(*_):
    raise KeyError(SECRET)


def test_an_engines_crash_quotes_no_request_to_the_log_or_to_the_server(chat_model, caplog, monkeypatch):
    monkeypatch.setattr(ScriptedEngine, "step", quote_a_request)
    monkeypatch.setattr("gc.freeze", lambda: None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(wire.pack(Start(EngineConfig(model=str(chat_model[0])))))
        with pytest.raises(SystemExit):
            run_engine(theirs, ScriptedEngine)
        sent = ours.recv(2**16)
    assert b"internal error (KeyError)" in sent and SECRET.encode() not in sent
    assert "quote_a_request" in caplog.text and SECRET not in caplog.text


def test_a_crash_on_the_engines_report_quotes_no_request_to_the_log_or_to_other_clients(caplog):
    async def cause():
        ours, theirs = socket.socketpair()
        metrics = SimpleNamespace(stepped=quote_a_request)
        client = EngineClient(SimpleNamespace(connection=ours), metrics, timeout=60)
        with theirs, closing(client):
            await client.connect()
            theirs.sendall(wire.pack(Report([], SchedulerStats())))
            return await client.failure

    assert asyncio.run(cause()) == "RuntimeError: internal error (KeyError)"
    assert "quote_a_request" in caplog.text and SECRET not in caplog.text


def test_a_full_pipe_blocks_no_caller_and_the_dropped_lines_are_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING_LINES", 50)
    reading, writing = os.pipe()
    handler = logs.BackgroundHandler(writing)
    logger = logging.Logger("of its own")
    logger.addHandler(handler)
    for _ in range(500):  # far more than a pipe holds
        logger.info("x" * 10_000)

    def read_to_the_end():
        with open(reading) as pipe:
            return pipe.read()

    with ThreadPoolExecutor() as pool:
        text = pool.submit(read_to_the_end)
        wait_until(handler._queue.empty)
        logger.error("first\nsecond")
        handler.flush()
        os.close(writing)
    dropped = sum(map(int, re.findall(r"WARNING (\d+) log lines were dropped", text.result())))
    assert dropped > 0 and dropped + text.result().count("x\n") == 500
    assert text.result().endswith(" ERROR first\n    second\n")


@pytest.mark.parametrize("name, value", [("VLLM_LOGGING_LEVEL", "loud"), ("VLLM_LOG_STATS_INTERVAL", "0")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=name):
        logs.start_logging()
