"""Starting, stopping and failing. Each test ends the server that it starts."""

import json
import shutil
import signal
import time
from contextlib import closing

import pytest
from support.scripted_engine import saying
from support.servers import Server, events, has_ended, wait_until

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}


def open_stream(server, **fields):
    """A response that has had its first token."""
    return server.send(COMPLETIONS, ENDLESS | {"stream": True} | fields).getresponse()


def final_error(stream):
    *_, error, done = events(stream.read().decode())
    assert done == "[DONE]"
    return json.loads(error)["error"]["message"]


def test_an_idle_server_never_wakes(server):
    def wakings():
        return [sum(each.num_ctx_switches()) for each in (server.front, server.engine)]

    def rests():
        before = wakings()
        time.sleep(1.5)
        return wakings() == before

    server.assert_idle()
    wait_until(rests, seconds=15)


@pytest.mark.parametrize("when", ["loading", "serving"])
def test_no_child_outlives_sigkill(chat_model, when):
    with Server(chat_model[0], "--tensor-parallel-size", "2") as server:
        children = [server.engine]
        if when == "serving":
            stream, children = open_stream(server.ready()), server.front.children(recursive=True)
            assert len(children) == 3
            for child in children:
                child.suspend()  # Even those that can run no code of their own.
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)), seconds=20 if when == "loading" else 5)
        if when == "serving":
            stream.close()
            with pytest.raises(ConnectionRefusedError):
                server.ask("/health")


@pytest.mark.parametrize("fault, cause", [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "stuck")])
def test_a_dead_or_frozen_engine_fails_requests_and_health_and_then_the_server(chat_model, fault, cause):
    with Server(chat_model[0], "--engine-timeout", "3") as server:
        stream, engine = open_stream(server.ready()), server.engine
        with closing(server.send(COMPLETIONS, ENDLESS)) as whole:
            wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
            if fault == signal.SIGSTOP:
                time.sleep(3.5)  # Being busy for longer than the timeout is not being stuck.
            assert server.ask("/health")[0] == 200
            engine.send_signal(fault)
            assert whole.getresponse().status == 500
        status, message = server.refusal("/health")
        assert status == 503 and cause in message and cause in final_error(stream)
        assert server.process.wait(60) == 1 and cause in server.log.splitlines()[-1] and has_ended(engine)


def test_two_ranks_listen_only_on_loopback_and_health_finds_one_that_died_while_idle(chat_model, server):
    with Server(chat_model[0], "--tensor-parallel-size", "2") as split:
        body = {"prompt": "a", "seed": 0, "structured_outputs": {"regex": "[a-z]{9}"}}
        assert split.ready().json(COMPLETIONS, body)["choices"] == server.json(COMPLETIONS, body)["choices"]
        ranks = split.engine.children()
        sockets = [each for child in (split.engine, *ranks) for each in child.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        ranks[1].kill()
        wait_until(lambda: split.ask("/health")[0] == 503)
        assert split.process.wait(60) == 1 and "killed by SIGKILL" in split.log.splitlines()[-1]
        wait_until(lambda: all(map(has_ended, ranks)), seconds=20)


def test_health_checks_find_an_engine_that_froze_while_idle(chat_model):
    with Server(chat_model[0], "--engine-timeout", "0.5", scripted=True) as server:
        server.ready().engine.suspend()
        wait_until(lambda: server.ask("/health")[0] == 503)


def test_an_exception_in_the_engine_is_the_cause_given(chat_model):
    with Server(chat_model[0], scripted=True) as server:
        status, message = server.ready().refusal(COMPLETIONS, {"prompt": "a"} | saying("a", then="crash"))
        assert (status, message) == (500, "RuntimeError: the script says to crash")
        assert server.process.wait(60) == 1 and server.log.splitlines()[-1] == f"headrace: {message}"


def test_two_servers_start_together_and_sigterm_drains_each_up_to_its_deadline(chat_model):
    with Server(chat_model[0]) as patient, Server(chat_model[0], "--shutdown-timeout", "0.5") as hasty:
        engines = patient.ready().engine, hasty.ready().engine
        streams = open_stream(patient, max_tokens=5000), open_stream(hasty)
        engines[0].suspend()  # Its stream cannot end before the refusals below.
        for each in (patient.front, hasty.front, *engines):  # A service manager signals every process.
            each.terminate()
        wait_until(lambda: patient.ask("/health")[0] == 503)
        assert patient.refusal(COMPLETIONS, {"prompt": "a"}) == (503, "the server is shutting down")
        engines[0].resume()
        *chunks, done = events(streams[0].read().decode())
        assert (len(chunks), json.loads(chunks[-1])["choices"][0]["finish_reason"], done) == (5000, "length", "[DONE]")
        assert final_error(streams[1]) == "the server is shutting down"
        assert [each.process.wait(60) for each in (patient, hasty)] == [0, 0] and all(map(has_ended, engines))


def test_a_checkpoint_with_code_and_pickled_weights_runs_neither(chat_model, tmp_path):
    folder = shutil.copytree(chat_model[0], tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, entry in (
        ("config", {"AutoConfig": "custom.A"}),
        ("tokenizer_config", {"AutoTokenizer": ["custom.A"] * 2}),
    ):
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": entry}))
    with Server(folder) as server:
        assert server.process.wait(120) == 1 and not (tmp_path / "ran").exists()
        assert "only safetensors" in server.log.splitlines()[-1] and "Traceback" not in server.log


def test_bad_flags_are_reported_before_anything_loads(chat_model, server):
    for flags, cause in (["--port", str(server.port)], "already in use"), (["--api-key", ""], "api_key"):
        with Server(chat_model[0], *flags) as failed:
            assert failed.process.wait(60) == 1 and cause in failed.log and "Loading" not in failed.log
