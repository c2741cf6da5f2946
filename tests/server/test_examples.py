"""The examples and `headrace bench --url`, run as a user would."""

import json
import subprocess
import sys

import pytest
from support import REAL_MODEL
from support.servers import KEY, ONE_THREAD, ROOT, Server

from headrace import cli

pytestmark = pytest.mark.slow


def run(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.check_output(command, env=ONE_THREAD | {"no_proxy": "127.0.0.1"}, text=True)


def test_the_client_example():
    with Server(REAL_MODEL) as server:
        output = run("client.py", "--url", server.ready().url, "--api-key", KEY)
        assert "Paris" in output and 'get_weather {"city": "Oslo"}' in output
        # This model's template has no place for tools, so left to itself it could never call one.
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "ping"}}]}
        assert "leaves tools out" in server.refusal("/v1/chat/completions", body)[1]


def test_the_offline_example():
    first, _, answer = run("offline.py").split("\n", 2)
    assert "Paris" in first and list(json.loads(answer)) == ["country", "capital"]


def test_bench_times_a_server(server, capsys):
    command = ["bench", "--url", server.url, "--num-prompts", "6", "--max-concurrency", "3", "--output-len", "5"]
    cli.main([*command, "--api-key", KEY])
    result = json.loads(capsys.readouterr().out)
    assert (result["model"], result["requests"], result["output_tokens"]) == ("tiny", 6, 30)
    for name in ("first_token_ms", "inter_token_ms", "request_ms"):
        assert 0 <= result[name]["p50"] <= result[name]["p99"] <= 1000 * result["seconds"]
    for flags, cause in ([], "401"), (["--dtype", "half"], "--dtype does not apply"):
        with pytest.raises(SystemExit, match=cause):
            cli.main([*command, *flags])
