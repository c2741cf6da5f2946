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
from support.servers import KEY, ROOT, Router, events, wait_until


class Deployment:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.prefills, self.decodes = ([self._start(role) for _ in range(2)] for role in ("producer", "consumer"))
        urls = [[server.ready().url for server in servers] for servers in (self.prefills, self.decodes)]
        self.router = stack.enter_context(
            Router("--prefill", *urls[0], "--decode", *urls[1], "--health-timeout=5")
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
        return self._stack.enter_context(instance(self._folder, role, {}, "--kv-lease-seconds=5", *flags))


@pytest.fixture(scope="module")
def deployment(tiny):
    require_module("nixl")
    with ExitStack() as stack:
        yield Deployment(tiny("llama3")[0], stack)


def test_whole_and_streamed_answers_come_by_the_handoff(deployment):
    router, before, body = deployment.router, deployment.received(), request()
    deployment.expected.check(body, whole := router.json(PATH, body))
    assert deployment.received() == before + 29 and "kv_transfer_params" not in whole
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
        assert router.process.wait(120) == 0 and not any(child.is_running() for child in children)
