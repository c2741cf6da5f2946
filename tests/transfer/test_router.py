import json
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from support import REAL_MODEL, chat_models
from support.handoff import PATH, Expected, assert_no_pages_held, instance, received, request
from support.namespaces import in_namespace, require_module
from support.servers import KEY, ROOT, Router, Server, events, has_ended, wait_until

pytestmark = pytest.mark.slow

OTHER_KEY = "another-tenants-key"
PAGE = "https://app.example"


class Deployment:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.prefills, self.decodes = ([self._start(role) for _ in range(2)] for role in ("producer", "consumer"))
        urls = [[server.ready().url for server in servers] for servers in (self.prefills, self.decodes)]
        self.router = stack.enter_context(
            Router("--prefill", *urls[0], "--decode", *urls[1], "--health-timeout=5", f"--allowed-origins={PAGE}")
        ).ready()
        self.expected = Expected(folder)

    def restart(self, servers, role):
        """On the same address."""
        servers[0].process.kill()
        servers[0].process.wait()
        servers[0] = self._start(role, f"--port={servers[0].port}").ready()

    def received(self):
        return sum(map(received, self.decodes))

    def _start(self, role, *flags):
        flags += "--kv-lease-seconds=5", f"--api-key={OTHER_KEY}"
        return self._stack.enter_context(instance(self._folder, role, {}, *flags))


@pytest.fixture(scope="module")
def deployment(tiny):
    require_module("nixl")
    with ExitStack() as stack:
        yield Deployment(tiny("llama3")[0], stack)


def test_whole_and_streamed_answers_come_by_the_handoff(deployment):
    router, before, body = deployment.router, deployment.received(), request()
    deployment.expected.check(body, whole := router.json(PATH, body))
    assert deployment.received() == before + 29 and whole["kv_transfer_params"] is None
    *chunks, last = events(router.ask(PATH, body | {"stream": True})[1])
    assert last == "[DONE]"
    assert [t for chunk in chunks for t in json.loads(chunk)["choices"][0]["token_ids"]] == whole["choices"][0][
        "token_ids"
    ]


def test_other_routes_and_refusals_pass_through(deployment):
    router = deployment.router
    assert router.ask("/health")[0] == 200 and router.json("/v1/models")["data"]
    assert router.refusal(PATH, request(), key="wrong")[0] == 401
    assert router.refusal(PATH, b"{")[0] == router.refusal(PATH, request(top_p=7))[0] == 400
    assert router.refusal("/nowhere")[0] == 404


def test_the_router_has_the_servers_cors_and_stream_headers(deployment):
    router = deployment.router
    assert router.response(PATH, request(), headers={"Origin": "https://other.example"}).status == 403
    response = router.response(PATH, request(stream=True), headers={"Origin": PAGE})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert response.headers["X-Accel-Buffering"] == "no"


def test_keys_share_no_prefix_through_the_router(deployment):
    def hits(key):
        servers = *deployment.prefills, *deployment.decodes
        before = sum(server.metric("vllm:prefix_cache_hits_total") for server in servers)
        deployment.router.json(PATH, body, key)
        return sum(server.metric("vllm:prefix_cache_hits_total") for server in servers) - before

    body = request(200)
    for server in (*deployment.prefills, *deployment.decodes):
        server.json(PATH, body)
    received_before = deployment.received()
    assert hits(OTHER_KEY) == 0 and deployment.received() == received_before + 199
    assert hits(OTHER_KEY) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_answer_passes_through_whole(deployment, stream):
    status, text = deployment.router.ask(PATH, request(400, prompt_logprobs=20, max_tokens=1, stream=stream))
    (choice,) = json.loads(events(text)[0])["choices"]
    assert status == 200 and len(text) > 2**18 and len(choice["prompt_logprobs"]) == 400


def test_a_prefix_returns_to_its_instances_and_new_ones_spread_out(deployment):
    def served():
        return [server.metric("vllm:request_success_total") for server in (*deployment.prefills, *deployment.decodes)]

    before, stem = served(), request(200)["prompt"]
    for tail in range(3, 9):
        deployment.router.json(PATH, request(prompt=[*stem, tail]))
    assert sorted(now - then for now, then in zip(served(), before)) == [0, 0, 6, 6]
    before = served()
    for _ in range(16):
        deployment.router.json(PATH, request(200))
    assert all(now > then for now, then in zip(served(), before))


def test_a_burst_that_waits_for_prefill_is_spread_over_the_decode_instances(deployment):
    before = [server.metric("vllm:request_success_total") for server in deployment.decodes]
    with ExitStack() as connections:
        with ExitStack() as frozen:
            for server in deployment.prefills:
                server.front.suspend()
                frozen.callback(server.front.resume)
            burst = [connections.enter_context(closing(deployment.router.send(PATH, request()))) for _ in range(8)]
            deployment.router.ask("/health")  # By now it has read them all.
        assert [connection.getresponse().status for connection in burst] == [200] * 8
    assert all(server.metric("vllm:request_success_total") > count for server, count in zip(deployment.decodes, before))


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_reaches_the_decode_instance(deployment, stream):
    def total(name, **labels):
        return sum(server.metric(name, **labels) for server in deployment.decodes)

    before = total("vllm:request_success_total", finished_reason="abort")
    with closing(deployment.router.send(PATH, request(max_tokens=480, n=50, stream=stream))):
        wait_until(lambda: total("vllm:num_requests_running"))
    wait_until(lambda: total("vllm:request_success_total", finished_reason="abort") > before)
    assert_no_pages_held(*deployment.prefills, *deployment.decodes)


def test_a_frozen_decode_instance_ends_its_stream_with_an_error_and_is_skipped(deployment):
    with closing(deployment.router.send(PATH, request(max_tokens=480, n=50, stream=True))) as connection:
        response = connection.getresponse()
        (busy,) = (server for server in deployment.decodes if server.metric("vllm:num_requests_running"))
        busy.process.send_signal(signal.SIGSTOP)
        try:
            *_, error, last = events(response.read().decode())
            assert json.loads(error)["error"]["code"] == 502 and last == "[DONE]"
            for body in (request(), request()):
                deployment.expected.check(body, deployment.router.json(PATH, body))
        finally:
            busy.process.send_signal(signal.SIGCONT)


def test_a_request_is_moved_from_a_frozen_engine_whose_front_still_answers(deployment):
    body = request(200)
    before = [server.metric("vllm:request_success_total") for server in deployment.prefills]
    deployment.router.json(PATH, body)
    (favourite,) = (
        server
        for server, count in zip(deployment.prefills, before)
        if server.metric("vllm:request_success_total") > count
    )
    favourite.engine.suspend()
    try:
        deployment.expected.check(body, deployment.router.json(PATH, body))
        status, message = favourite.refusal("/health")
        assert status == 503 and "not responding" in message
    finally:
        favourite.engine.resume()
    wait_until(lambda: favourite.ask("/health")[0] == 200)


def test_a_thousand_requests_with_aborts_and_a_restart_of_each_side(deployment):
    rng, stems = random.Random(0), [request(24)["prompt"] for _ in range(20)]
    prompts = [rng.choice(stems)[: rng.randint(0, 24)] + request(rng.randint(1, 9))["prompt"] for _ in range(1000)]
    bodies, patience = [request(prompt=prompt, max_tokens=2) for prompt in prompts], [rng.random() for _ in prompts]

    def ask(index):
        if index in (200, 500):
            deployment.restart(*{200: (deployment.prefills, "producer"), 500: (deployment.decodes, "consumer")}[index])
        if patience[index] > 0.25:
            return deployment.router.json(PATH, bodies[index])
        with closing(deployment.router.send(PATH, bodies[index] | {"max_tokens": 50})):
            threading.Event().wait(patience[index] / 4)

    with ThreadPoolExecutor(12) as clients:
        responses = list(clients.map(ask, range(1000)))
    for body, response in zip(bodies, responses):
        if response:
            deployment.expected.check(body, response)
    assert_no_pages_held(*deployment.prefills, *deployment.decodes)
    for prefill in deployment.prefills:
        for decode in deployment.decodes:
            deployment.expected.check_handoff(prefill, decode, request())


@pytest.fixture(scope="module")
def narrow(chat_model):
    """A router, a prefill instance whose leases outlast any test, and a decode instance with room for one sequence."""
    require_module("nixl")
    with (
        Server(chat_model[0], "--kv-role=kv_producer", "--kv-lease-seconds=3600") as prefill,
        Server(chat_model[0], "--kv-role=kv_consumer", "--max-num-seqs=1", "--max-queued-seqs=0") as decode,
        Router("--prefill", prefill.ready().url, "--decode", decode.ready().url, "--health-timeout=100") as router,
    ):
        yield router.ready(), prefill, decode


@pytest.mark.parametrize("fields, status", [({}, 429), ({"n": 1000}, 400)])
def test_a_refusal_on_decode_frees_the_prompts_pages_on_prefill(narrow, fields, status):
    router, prefill, decode = narrow
    prefilled = prefill.metric("vllm:request_success_total")
    with closing(decode.send(PATH, {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True})):
        wait_until(lambda: decode.metric("vllm:num_requests_running"))
        assert router.refusal(PATH, {"prompt": "a" * 200} | fields)[0] == status
        assert prefill.metric("vllm:request_success_total") == prefilled + 1
        assert_no_pages_held(prefill)
    assert_no_pages_held(decode)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_responses_and_messages_come_by_the_handoff(narrow, path, stream):
    router, prefill, decode = narrow
    said = [{"role": "user", "content": f"{path} {stream} " * 8}]
    body = {"input": said, "max_output_tokens": 3} if "responses" in path else {"messages": said, "max_tokens": 3}
    generated = prefill.metric("vllm:generation_tokens_total")
    before = received(decode)
    fields = body | {"stream": stream, "ignore_eos": True}
    with closing(router.send(path, fields, key=None, headers={"x-api-key": KEY})) as connection:
        text = connection.getresponse().read().decode()
    assert '"output_tokens":3' in text and "kv_transfer_params" not in text
    assert received(decode) > before and prefill.metric("vllm:generation_tokens_total") == generated + 1
    assert_no_pages_held(prefill)


def test_the_router_counts_tokens_and_refuses_in_anthropics_shape(narrow):
    router = narrow[0]
    said = [{"role": "user", "content": "Hello"}]
    count = router.json("/tokenize", {"messages": said})["count"]
    assert router.json("/v1/messages/count_tokens", {"messages": said}) == {"input_tokens": count}
    assert router.json("/v1/responses/input_tokens", {"input": said})["input_tokens"] == count
    for body in (b"{", {"messages": said}):  # The router refuses one, and the decode instance the other.
        status, text = router.ask("/v1/messages", body)
        assert (status, json.loads(text)["type"]) == (400, "error")


def test_a_hang_up_between_prefill_and_decode_frees_the_prompts_pages(narrow):
    router, prefill, decode = narrow
    prefilled = prefill.metric("vllm:request_success_total")
    decode.front.suspend()
    try:
        with closing(router.send(PATH, {"prompt": "b" * 200, "user": "c" * 2**22})):
            wait_until(lambda: prefill.metric("vllm:request_success_total") > prefilled)
            assert prefill.metric("vllm:kv_cache_usage_perc") > 0
    finally:
        decode.front.resume()
    assert_no_pages_held(prefill)


def test_vllms_router_drives_our_instances(tmp_path):
    require_module("nixl, vllm_router")
    in_namespace("transfer.test_router:behind_vllms_router", tmp_path)


def behind_vllms_router(folder):
    chat_models.save(Path(folder))
    text = "--no-skip-tokenizer-init"
    with instance(folder, "producer", {}, text) as prefill, instance(folder, "consumer", {}, text) as decode:
        flags = ["--vllm-pd-disaggregation", "--prefill", prefill.ready().url, "--decode", decode.ready().url]
        program = Path(sys.executable).with_name("vllm-router")
        router = Router(*flags, "--host", "127.0.0.1", "--port", "8123", command=[program], OPENAI_API_KEY=KEY)
        router.port = 8123

        def is_up():
            with suppress(OSError):
                return router.ask("/health")[0] == 200

        wait_until(is_up)
        Expected(folder).check(body := request(model=folder), router.json(PATH, body))
        assert received(decode) == 29
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": [True, False]}}}
        chat = {"model": folder, "messages": [{"role": "user", "content": "Is it so?"}], "response_format": schema}
        assert router.json("/v1/chat/completions", chat)["choices"][0]["message"]["content"] in ("true", "false")
        assert received(decode) > 29
        assert_no_pages_held(prefill, decode)


def test_the_example_starts_a_whole_deployment():
    require_module("nixl")
    with Router(command=[sys.executable, ROOT / "examples/disaggregated.py", REAL_MODEL, "--port=0"]) as router:
        question, colours = [{"role": "user", "content": "What colour is grass?"}], ["red", "green"]
        extra = {"structured_outputs": {"choice": colours}}
        reply = router.ready().client.chat.completions.create(
            model=REAL_MODEL, messages=question, temperature=0, extra_body=extra
        )
        assert reply.choices[0].message.content == "green" and "KV handoff" not in router.log
        children = router.front.children(recursive=True)
        router.process.terminate()
        assert router.process.wait(120) == 0
        wait_until(lambda: all(map(has_ended, children)), seconds=20)  # Grammar processes end just after their engine.
