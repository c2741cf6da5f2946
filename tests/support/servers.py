"""Server processes on loopback, for tests and benchmarks."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import cached_property
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
KEY = "the-tests-key"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests"), *sys.path[1:]])}
ENVIRONMENT.pop("VLLM_API_KEY", None)
ONE_THREAD = ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
SMALL_SERVER_FLAGS = (
    "--scheduling-policy=priority",
    "--max-num-seqs=4",
    "--max-queued-seqs=8",
    "--max-num-batched-tokens=16",
    "--block-size=16",
    "--dtype=float32",
    "--served-model-name=tiny",
    "--served-model-name=org/alias",
)

with_and_without_overlap = pytest.mark.parametrize("steps_in_flight", [1, 2])


def wait_until(condition, seconds=120):
    """The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events(text):
    """The data of each server-sent event."""
    return [line.removeprefix("data: ") for line in text.split("\n\n") if line]


def named_events(text):
    """The data of each event in a stream whose events are named for their types."""
    parsed = []
    for each in filter(None, text.split("\n\n")):
        name, data = each.split("\n")
        parsed.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {parsed[-1]['type']}"
    return parsed


class Server:
    _ANNOUNCEMENT = "Serving at"

    def __init__(self, model, *flags, scripted=False, steps_in_flight=1, keys=(KEY,), environment=ONE_THREAD):
        program = {1: "headrace", 2: "support.overlapped_engine"}[steps_in_flight]
        command = [sys.executable, "-m", "support.scripted_engine" if scripted else program, "serve", model]
        key_flags = [f"--api-key={key}" for key in keys]
        self._start([*command, "--port", "0", *key_flags, *flags], environment)

    def _start(self, command, environment):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.front = psutil.Process(self.process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine(self):
        (child,) = wait_until(self.front.children)
        return child

    def request_line(self, request_id):
        """The level and the fields of a request's latest line in the log."""

        def find():
            for level, pairs in reversed(re.findall(r"^\d{4}-\d\d-\d\d \S+ (\w+) Request (.*)\n", self.log, re.M)):
                fields = {"level": level}
                for name, quoted, word in re.findall(r'(\w+)=(?:("(?:\\.|[^"\\])*")|(\S+))', pairs):
                    fields[name] = word or json.loads(quoted)
                if fields["id"] == request_id:
                    return fields

        return wait_until(find, seconds=30)

    def ready(self):
        wait_until(lambda: self._ANNOUNCEMENT in self.log or self.process.poll() is not None)
        found = re.search(rf"{self._ANNOUNCEMENT} (https?://127\.0\.0\.1:(\d+))", self.log)
        assert found, self.log
        self.url, self.port = found[1], int(found[2])
        return self

    @cached_property
    def client(self):
        import openai  # The GPU tests run on hosts that lack it.

        # A proxy named in the environment must not see these requests.
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=direct)

    @cached_property
    def anthropic(self):
        import anthropic  # Here, since it is slow and few tests need it.

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, http_client=direct)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, path, body=None, key=KEY, *, headers=None):
        """Make a request, and return its connection without reading from it."""
        headers = {"Content-Type": "application/json"} | (headers or {})
        if key:
            headers["Authorization"] = f"Bearer {key}"
        if isinstance(body, dict):
            body = json.dumps(body)
        connection = self.connect()
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, key=KEY):
        """The response's status and text."""
        with closing(self.send(path, body, key)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def response(self, path, body=None, key=KEY, *, headers=None):
        """A response whose body has been read and dropped, for its status and headers."""
        with closing(self.send(path, body, key, headers=headers)) as connection:
            response = connection.getresponse()
            response.read()
            return response

    def json(self, path, body=None, key=KEY):
        status, text = self.ask(path, body, key)
        assert status == 200, text
        return json.loads(text)

    def refusal(self, path, body=None, key=KEY):
        """The status and message of an error in OpenAI's shape."""
        status, text = self.ask(path, body, key)
        error = json.loads(text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert error["code"] == ("context_length_exceeded" if "prompt is too long" in error["message"] else status)
        return status, error["message"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def assert_idle(self):
        """It still answers, and no sequence or page is left."""
        assert self.json("/v1/completions", {"prompt": "a", "max_tokens": 2, "ignore_eos": True})["choices"]
        gauges = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
        wait_until(lambda: not any(map(self.metric, gauges)), seconds=20)


class Router(Server):
    _ANNOUNCEMENT = "Routing at"

    def __init__(self, *flags, command=(sys.executable, "-m", "headrace", "route", "--port=0"), **variables):
        self._start([*command, *flags], ONE_THREAD | variables)
