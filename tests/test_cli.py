"""The command line, short of running a model."""

import subprocess
import sys

import pytest
from support.servers import ONE_THREAD

from headrace import cli

LIST_IMPORTS = """
import contextlib, sys
from headrace import cli
with contextlib.suppress(SystemExit):
    cli.main(sys.argv[1:])
print(*sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, unwanted",
    [
        ("chat", {"torch", "aiohttp", "asyncio", "numpy", "headrace.server"}),
        ("serve", {"torch", "aiohttp", "headrace.router"}),
        ("route", {"torch", "numpy", "headrace.engine"}),
        ("bench", {"torch", "headrace.server"}),
    ],
)
def test_a_command_imports_only_what_it_needs(command, unwanted):
    program = [sys.executable, "-c", LIST_IMPORTS, command, "--help"]
    output = subprocess.check_output(program, env=ONE_THREAD, text=True)
    modules = set(output.splitlines()[-1].split())
    assert f"headrace.cli.{command}" in modules and not unwanted & modules


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["route", "--prefill", "http://127.0.0.1:1"], "one --decode URL"),
        (["route", "--prefill", "http://127.0.0.1:port", "--decode", "x"], "an instance is a URL"),
        (["serve", "model", "--allowed-origins", "example"], "an origin is"),
        (["serve", "model", "--send-timeout", "0"], "send_timeout"),
        (["chat", "--temperature", "-1"], "temperature"),
        (["bench"], "needs a model or --url"),
        (["bench", "model", "--only", "sprint"], "no workload is named sprint"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(arguments, cause, monkeypatch):
    monkeypatch.setattr("headrace.cli.serve.start_logging", lambda: None)
    monkeypatch.setattr("headrace.cli.route.start_logging", lambda: None)
    with pytest.raises(SystemExit, match=cause):
        cli.main(arguments)


@pytest.mark.slow
def test_the_front_the_router_and_importing_llm_leave_pytorch_unloaded():
    modules = "headrace.llm, headrace.server.lifecycle, headrace.router.lifecycle"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
