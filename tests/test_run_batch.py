"""`headrace run-batch`."""

import json
import logging
import os
import shutil

import pytest

from headrace import cli
from headrace.batch.files import Results, read_requests
from headrace.errors import UserError

CHAT = {"messages": [{"role": "user", "content": "a\u2028é"}], "temperature": 0, "ignore_eos": True}


def line(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


@pytest.fixture
def run_batch(chat_model, tmp_path):
    def run(*lines, more_flags=()):
        (tmp_path / "in.jsonl").write_text("\n".join(lines), encoding="utf-8")
        files = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
        flags = ["--model", chat_model[0], "--device", "cpu", "--served-model-name", "tiny", *more_flags]
        cli.main(["run-batch", *map(str, files + flags)])
        return [json.loads(each) for each in (tmp_path / "out.jsonl").read_bytes().splitlines()]

    logger = logging.getLogger("headrace")
    before = logger.level, logger.handlers[:], logger.propagate
    yield run
    level, logger.handlers, logger.propagate = before
    logger.setLevel(level)


@pytest.mark.slow
def test_each_request_gets_its_answer_or_its_own_error_in_order(run_batch):
    results = run_batch(
        line("long", model="tiny", max_tokens=9, n=2, **CHAT),
        line("text", "/v1/completions", prompt="a", max_tokens=2, ignore_eos=True),
        line("response", "/v1/responses", input="a", max_output_tokens=2),
        line("hot", **CHAT | {"temperature": -1}),
        line("streamed", stream=True, **CHAT),
        line("other", model="other", **CHAT),
        line("embedding", "/v1/embeddings", input="a"),
    )
    assert [each["custom_id"] for each in results[:3]] == ["long", "text", "response"]
    assert [each["response"]["status_code"] for each in results] == [200, 200, 200, 400, 400, 404, 404]
    chat, text, response, *_ = (each["response"]["body"] for each in results)
    assert (chat["object"], chat["usage"]["completion_tokens"]) == ("chat.completion", 18)
    assert (text["usage"]["completion_tokens"], response["object"]) == (2, "response")
    assert results[0]["error"] is None and "temperature" in results[3]["error"]["message"]


@pytest.mark.slow
def test_an_interrupted_batch_keeps_the_results_of_requests_that_are_unchanged(run_batch, tmp_path, monkeypatch):
    add = Results.add

    def add_two(results, *answer):
        if len(results) == 2:
            raise KeyboardInterrupt
        add(results, *answer)

    lines = [line(str(length), max_tokens=length, **CHAT) for length in (9, 1, 2)]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Results, "add", add_two)
        run_batch(*lines)
    partial = tmp_path / "out.jsonl.partial"
    kept = [json.loads(each) for each in partial.read_bytes().splitlines()]
    partial.write_bytes(partial.read_bytes() + b'{"id": "cut sh')

    results = run_batch(*lines[:2], line("2", max_tokens=3, **CHAT))
    assert results[1] == kept[0]
    assert [each["response"]["body"]["usage"]["completion_tokens"] for each in results] == [9, 1, 3]
    assert not partial.exists()


@pytest.mark.slow
@pytest.mark.parametrize("first_flags", [["--load-format", "dummy"], []], ids=["dummy", "saved over"])
def test_results_of_other_weights_are_not_kept(run_batch, chat_model, tmp_path, monkeypatch, first_flags):
    def interrupt(_):
        raise KeyboardInterrupt

    folder = shutil.copytree(chat_model[0], tmp_path / "model")
    request = line("a", max_tokens=1, **CHAT)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Results, "finish", interrupt)
        run_batch(request, more_flags=["--model", folder, *first_flags])
    old = json.loads((tmp_path / "out.jsonl.partial").read_bytes())
    if not first_flags:
        os.utime(folder / "model.safetensors")
    assert run_batch(request, more_flags=["--model", folder]) != [old]


@pytest.mark.parametrize("name", ["out", "out.partial"])
def test_neither_the_output_nor_its_partial_file_may_be_the_input(tmp_path, monkeypatch, name):
    monkeypatch.setattr("headrace.cli.serve.start_logging", lambda: None)
    file = tmp_path / name
    file.write_text(line("a"))
    with pytest.raises(SystemExit, match="overwrite the input"):
        cli.main(["run-batch", "-i", str(file), "-o", str(tmp_path / "out"), "--model", str(tmp_path)])
    assert file.read_text() == line("a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(tmp_path, encoding):
    file = tmp_path / "in.jsonl"
    file.write_text(f"{line('a', **CHAT)}\n\n{line('b', **CHAT)}\n", encoding=encoding, newline="\r\n")
    assert [(each.custom_id, json.loads(bytes(each.body))) for each in read_requests(file)] == [
        ("a", CHAT),
        ("b", CHAT),
    ]


@pytest.mark.parametrize(
    "text, cause",
    [
        (f"{line('a')}\n{line('a')}", "lines 1 and 2 .* the same custom_id"),
        (f"{line('a')}\n\n{line('b')[:-1]}", "line 3 "),
        ('{"url": "/v1/completions", "body": {}}', "custom_id"),
        ("\n", "no requests"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "in.jsonl").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_requests(tmp_path / "in.jsonl")


def test_two_batches_cannot_share_an_output(tmp_path):
    first = Results(tmp_path / "out", [], b"")
    with pytest.raises(UserError, match="another batch"):
        Results(tmp_path / "out", [], b"")
    first.close()
