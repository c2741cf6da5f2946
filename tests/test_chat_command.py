"""`headrace chat`, at a real terminal and against a real server."""

import io
import os
import pty
import re
import select
import subprocess
import sys

import pytest
from support.servers import KEY, ONE_THREAD, wait_until

from headrace import cli

pytestmark = pytest.mark.slow

LOCAL = "--dtype=float32", "--kernels=torch", "--max-model-len=128"
PASTE = "first line\n/clear\n    third line"
ACCEPTS_PASTES = "\x1b[?2004h"  # The editor sends this as it starts to read.


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def prompt_lengths(log):
    return [int(count) for count in re.findall(r"path=/v1/chat/completions status=200 prompt_tokens=(\d+)", log)]


def count(server, *contents):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return server.json("/tokenize", {"messages": messages})["count"]


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.read_until_prompt()

    def type(self, keys):
        """Press keys, and return what is shown up to the next prompt."""
        os.write(self._descriptor, keys.encode())
        return self.read_until_prompt()

    def read_until_prompt(self):
        shown = ""
        while ACCEPTS_PASTES not in shown:
            assert select.select([self._descriptor], [], [], 120)[0], shown
            shown += os.read(self._descriptor, 2**16).decode()
        return shown


def test_a_paste_is_one_message_and_clear_forgets_it(scripted):
    already = len(prompt_lengths(scripted.log))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "headrace", "chat", "--url", f"{scripted.url}/v1", "--max-tokens", "4"]
    environment = ONE_THREAD | {"TERM": "xterm", "VLLM_API_KEY": KEY, "no_proxy": "*", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    try:
        terminal = Terminal(ours)
        keys = PASTE.replace("\n", "\r")
        assert re.search(r"\[4 tokens, [\d.]+ tokens/s, cut short\]", terminal.type(f"\x1b[200~{keys}\x1b[201~\r"))
        terminal.type("more\r")
        assert "cleared" in terminal.type("/clear\r")
        terminal.type(f"{keys}\r")  # as from a terminal that does not mark pastes
        os.write(ours, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)

    reply = scripted.json("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4})
    answer = reply["choices"][0]["message"]["content"]
    expected = [count(scripted, PASTE), count(scripted, PASTE, answer, "more"), count(scripted, PASTE)]
    wait_until(lambda: len(prompt_lengths(scripted.log)) >= already + 4)
    assert prompt_lengths(scripted.log)[-4:-1] == expected


def test_a_server_and_a_local_model_give_the_same_answer(server, chat_model, capsys):
    flags = "--prompt", "hello", "--temperature=0", "--max-tokens=6"
    cli.main(["chat", "org/alias", "--url", server.url, "--api-key", KEY, *flags])
    remote = capsys.readouterr()
    cli.main(["chat", str(chat_model[0]), *LOCAL, *flags])
    local = capsys.readouterr()
    assert remote.out.strip() == local.out.strip() != ""
    assert all("[6 tokens, " in each.err and "tokens/s" in each.err for each in (remote, local))


def test_old_turns_are_dropped_and_a_message_that_cannot_fit_is_refused(chat_model, monkeypatch, capsys):
    lines = ["tell me more"] * 8 + ["too long " * 2000, "and again"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    cli.main(["chat", str(chat_model[0]), *LOCAL, "--max-tokens=4", "--seed=0"])
    notes = capsys.readouterr().err.splitlines()
    assert len([note for note in notes if re.match(r"\[\d tokens", note)]) == 9
    assert "[the context is full; oldest turns dropped: 1]" in notes and "dropped" not in notes[1]
    assert sum("prompt is too long" in note for note in notes) == 1


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--api-key=wrong"], "answered 401: this server needs its API key"),
        ([f"--api-key={KEY}", "--model-name=other"], "serves tiny, not other"),
        ([f"--api-key={KEY}", "--dtype=float32"], "the server decides dtype"),
        ([f"--api-key={KEY}", "--prompt", "too long " * 300_000], "prompt is too long"),
    ],
    ids=["key", "name", "engine option", "length"],
)
def test_a_refusal_is_named_without_a_traceback(scripted, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        cli.main(["chat", "--url", scripted.url, *flags])
