"""A router in front of plain replicas, and the switches for the log and the metrics."""

import re
from contextlib import ExitStack, closing

import pytest
from support.servers import KEY, ONE_THREAD, Router, Server, events, wait_until

pytestmark = pytest.mark.slow

PATH = "/v1/completions"
OFTEN = {"VLLM_LOG_STATS_INTERVAL": "0.1"}
QUIET = "--disable-uvicorn-access-log", "--disable-log-stats"


@pytest.fixture(scope="module")
def fleet(chat_model):
    """A router, a replica that logs everything, and a quiet one with public metrics. Each holds two sequences."""
    with ExitStack() as stack:

        def start(*flags):
            flags += "--max-num-seqs=1", "--max-queued-seqs=1"
            environment = ONE_THREAD | OFTEN | {"STEP_SECONDS": "0.002"}
            return stack.enter_context(Server(chat_model[0], *flags, scripted=True, environment=environment))

        loud = start()
        quiet = start(*QUIET, "--public-metrics")
        urls = loud.ready().url, quiet.ready().url
        yield stack.enter_context(Router("--worker-urls", *urls, f"--api-key={KEY}", **OFTEN)).ready(), loud, quiet


def served(*servers):
    return [server.metric("vllm:request_success_total") for server in servers]


def test_a_prefix_returns_to_its_replica_and_new_ones_spread_out(fleet):
    router, *replicas = fleet
    before = served(*replicas)
    for turn in range(3):
        for stem in "ab":
            router.json(PATH, {"prompt": stem * 600 + str(turn), "max_tokens": 1})
            router.json(PATH, {"prompt": stem * 600, "max_tokens": 1})
            chosen = [now - then for now, then in zip(served(*replicas), before)]
            if (turn, stem) == (0, "a"):
                assert sorted(chosen) == [0, 2]
    assert chosen == [6, 6]
    for replica in replicas:
        labels = {"worker": replica.url, "role": "replica"}
        assert router.metric("headrace:router_requests_total", **labels) == 6
        assert router.metric("headrace:router_prefix_queries_total", **labels) == 12
        assert router.metric("headrace:router_prefix_hits_total", **labels) == 10
    assert router.metric("http_requests_total", handler=PATH, status="2xx") == 12


def test_one_id_names_a_request_in_the_router_and_the_replica(fleet):
    router, loud, quiet = fleet
    workers = set()
    for index in range(6):
        headers = {"X-Request-Id": f"header-{index}"} if index in (2, 3) else {}
        fields = {"request_id": f"body-{index}"} if index in (4, 5) else {}
        with closing(router.send(PATH, {"prompt": "a", "stream": True} | fields, headers=headers)) as connection:
            response = connection.getresponse()
            request_id = response.headers["X-Request-Id"]
            assert f'"cmpl-{request_id}"' in events(response.read().decode())[0]
        assert all(given == request_id for given in (headers | fields).values())
        worker = router.request_line(request_id)["worker"]
        workers.add(worker)
        if worker == loud.url:
            assert loud.request_line(request_id)["output_tokens"] == "16"
    assert workers == {loud.url, quiet.url}
    assert router.response("/v1/models", headers={"X-Request-Id": "get"}).headers["X-Request-Id"] == "get"


def test_the_load_is_logged_unless_that_is_turned_off(fleet):
    router, loud, quiet = fleet
    for server in fleet:
        server.json(PATH, {"prompt": "a"})
    wait_until(lambda: re.search(r"INFO Avg prompt .* generation throughput: [1-9].* Running: \d reqs", loud.log))
    wait_until(lambda: re.search(r"INFO Sent: [1-9].* Healthy: 2 of 2", router.log))
    assert "Avg" not in quiet.log and "Request" not in quiet.log


def test_only_the_flag_opens_the_metrics_and_it_opens_nothing_else(fleet):
    router, _, quiet = fleet
    assert [server.ask("/metrics", key=None)[0] for server in fleet] == [401, 401, 200]
    assert quiet.ask("/version", key=None)[0] == router.ask(PATH, {"prompt": "a"}, key="wrong")[0] == 401


def test_full_replicas_and_dead_ones_say_when_to_try_again(fleet):
    def refusal(server):
        response = server.response(PATH, {"prompt": "a"})
        return response.status, response.headers["Retry-After"]

    router, loud, quiet = fleet
    with ExitStack() as streams:
        for replica in (loud, quiet):
            assert refusal(router) == (200, None)
            endless = {"prompt": "a", "n": 2, "max_tokens": 60_000, "stream": True}
            streams.enter_context(streams.enter_context(closing(replica.send(PATH, endless))).getresponse())
        assert refusal(loud) == refusal(router) == (429, "1")
    wait_until(lambda: refusal(quiet)[0] == 200)

    loud.process.kill()
    loud.process.wait()
    assert refusal(router) == refusal(router) == (200, None)
    wait_until(lambda: router.metric("headrace:router_healthy", worker=loud.url) == 0)
    quiet.process.kill()
    quiet.process.wait()
    assert refusal(router) == (503, "1")
    assert router.refusal("/health") == (503, "no replica instance is healthy")
