"""What holds on all four routes that generate."""

import json
from contextlib import ExitStack, closing

import pytest
from support.chat_models import CONTEXT, make_tokenizer
from support.servers import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]),
]


def body_for(path, text, max_tokens):
    if path == "/v1/completions":
        return {"prompt": text, "max_tokens": max_tokens}
    if path == "/v1/responses":
        return {"input": text, "max_output_tokens": max_tokens}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


@pytest.mark.parametrize("length", [CONTEXT, 2**22], ids=["by tokens", "by characters"])
def test_an_overlong_prompt_has_the_words_and_the_code_that_agents_look_for(scripted, path, length):
    status, text = scripted.ask(path, body_for(path, "a" * length, max_tokens=1))
    error = json.loads(text)["error"]
    assert status == 400
    assert error["message"].startswith(f"prompt is too long: this model's maximum context length is {CONTEXT} tokens")
    assert path == "/v1/messages" or error["code"] == "context_length_exceeded"


def test_a_prompt_that_is_truncated_fits_and_is_counted_as_it_was_run(scripted, path):
    usage = scripted.json(path, body_for(path, "a" * CONTEXT, max_tokens=1) | {"truncate_prompt_tokens": 5})["usage"]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == 5


def test_allowed_tokens_and_bad_words_reach_the_sampler(server, path):
    allowed = make_tokenizer().encode("yz", add_special_tokens=False)
    text = server.ask(path, body_for(path, "a", max_tokens=12) | {"allowed_token_ids": allowed, "bad_words": ["y"]})[1]
    assert f'"{"z" * 12}"' in text


def test_a_lower_priority_leaves_the_queue_first(server, path):
    def waiting():
        return server.metric("vllm:num_requests_waiting")

    endless = {"prompt": "a", "max_tokens": CONTEXT // 2, "ignore_eos": True}
    with ExitStack() as stack:
        first = stack.enter_context(closing(server.send("/v1/completions", endless)))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        stack.enter_context(closing(server.send("/v1/completions", endless | {"n": 5})))
        wait_until(lambda: waiting() == 2)
        urgent = stack.enter_context(closing(server.send(path, body_for(path, "a", 1) | {"priority": -1})))
        wait_until(lambda: waiting() == 3)
        first.close()  # This frees one place, which an endless sequence would keep.
        assert urgent.getresponse().status == 200
    server.assert_idle()


def test_a_hang_up_stops_the_sequence_and_a_full_queue_refuses(server, path):
    def aborted():
        return server.metric("vllm:request_success_total", finished_reason="abort")

    before = aborted()
    endless = {"ignore_eos": True, "stream": True}
    with closing(server.send(path, body_for(path, "a", CONTEXT // 2) | endless)):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        with closing(server.send("/v1/completions", {"prompt": "a", "max_tokens": CONTEXT // 2, "n": 11} | endless)):
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 8)
            status, text = server.ask(path, body_for(path, "a", 1))
    assert (status, json.loads(text)["error"]["type"]) == (429, "rate_limit_error")
    wait_until(lambda: aborted() == before + 12)
    assert server.metric("http_requests_total", handler=path, code="429") > 0
    server.assert_idle()


def test_unknown_fields_are_ignored_and_a_proxys_id_is_kept(scripted, path):
    body = body_for(path, "a", 1) | {"from_a_newer_client": {"a": 1}}
    with closing(scripted.send(path, body, headers={"X-Request-Id": "abc-1"})) as connection:
        assert json.loads(connection.getresponse().read())["id"].endswith("abc-1")
    assert scripted.log.count("from_a_newer_client") == 1
