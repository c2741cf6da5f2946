"""Sends a server every field and limit at its maximum, and times the longest pause that another user sees.

python benchmarks/server_limits.py [--only TEXT] [--seconds 10] [--router]

The model is tiny, with a real tokenizer, so the pauses are the server's own. Each case is answered, refused, or still
being served when its client hangs up. The exit status is 1 if any case gets a 5xx, or pauses a bystander for 0.5 s.
"""

import argparse
import json
import select
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.servers import Router, Server, wait_until

from headrace.server.bodies import MAX_BODY_BYTES, MAX_JSON_ITEMS

MAX_PAUSE_S = 0.5
CONTEXT = 2**16
VOCAB = 49152
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
ROOM = MAX_BODY_BYTES - 1024  # for one field's value
ITEMS = MAX_JSON_ITEMS - 64
LONG = CONTEXT - 256  # tokens in a prompt
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass
class Case:
    name: str
    path: str
    fields: Callable[[], dict]  # made only when the case runs
    clients: int = 1
    reads: bool = True


def completion(name, fields, **options):
    return Case(name, COMPLETIONS, lambda: {"prompt": "a", "max_tokens": 4} | fields(), **options)


def chat(name, fields, **options):
    return Case(name, CHAT, lambda: {"messages": [user("a")], "max_tokens": 4} | fields(), **options)


def user(content):
    return {"role": "user", "content": content}


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(arguments)}}]}


def tools(count):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return [{"type": "function", "function": {"name": f"f{index}", "parameters": schema}} for index in range(count)]


def body_cases() -> Iterator[Case]:
    values = {
        "empty arrays": lambda: [[]] * (ROOM // 3),
        "most arrays allowed": lambda: [[]] * ITEMS,
        "most keys allowed": lambda: dict.fromkeys(map(str, range(ITEMS)), 0),
        "small integers": lambda: [1] * (ROOM // 2),
        "long integers": lambda: [10**511] * (ROOM // 513),
        "floats": lambda: [1.5] * (ROOM // 4),
        "nulls": lambda: [None] * (ROOM // 5),
        "escapes": lambda: "\n" * (ROOM // 2),
    }
    for name, value in values.items():
        yield completion(f"4 bodies of {name}", lambda value=value: {"metadata": value()}, clients=4)
    yield completion("a body over the limit", lambda: {"user": "a" * MAX_BODY_BYTES})
    yield completion("64 bodies of 1 MiB", lambda: {"metadata": [1] * ITEMS}, clients=64)


def prompt_cases() -> Iterator[Case]:
    yield completion("prompt of 16 MiB of text", lambda: {"prompt": "a " * (ROOM // 2)})
    yield completion("prompt of 4 MiB of text", lambda: {"prompt": "a " * 2**21})
    yield completion("prompt of one 4 MiB word", lambda: {"prompt": "a" * 2**22})
    yield completion("prompt of 16 MiB of ids", lambda: {"prompt": [7] * (ROOM // 2)})
    yield completion("full context, n=128", lambda: {"prompt": [7] * LONG, "n": 128})
    yield completion("8 full contexts, n=128", lambda: {"prompt": [[7] * LONG] * 8, "n": 128})
    yield completion("1,024 prompts of 16 KB of ids", lambda: {"prompt": [[7] * 8000] * 1024, "echo": True})
    yield completion("1,024 prompts of 16 KB of text", lambda: {"prompt": ["a " * 8000] * 1024})
    yield completion("too many prompts", lambda: {"prompt": ["a"] * ITEMS})
    yield completion("512 clients at once", lambda: {"prompt": ["a"] * 4}, clients=512)
    yield chat("50,000 messages", lambda: {"messages": [user("a")] * 50_000})
    yield chat("50,000 content parts", lambda: {"messages": [user([{"type": "text", "text": "a"}] * 50_000)]})
    yield chat("4 MiB of turn markers", lambda: {"messages": [user("<|im_end|>" * 400_000)]})
    for name, count in {"most": ITEMS // 2, "too many": ROOM // 4}.items():
        yield chat(f"{name} arguments", lambda count=count: {"messages": [call_with({"a": [[]] * count})]})
    yield chat("most template keywords", lambda: {"chat_template_kwargs": dict.fromkeys(map(str, range(ITEMS)), 0)})
    yield Case("tokenize 4 MiB", "/tokenize", lambda: {"prompt": "1" * 2**22, "return_token_strs": True})
    yield Case("detokenize 16 MiB", "/detokenize", lambda: {"tokens": [7] * (ROOM // 2)})


def translation_cases() -> Iterator[Case]:
    def response(name, fields):
        return Case(name, "/v1/responses", lambda: {"input": "a", "max_output_tokens": 4} | fields())

    def message(name, fields):
        return Case(name, "/v1/messages", lambda: {"messages": [user("a")], "max_tokens": 4} | fields())

    scored = {"max_output_tokens": 4000, "ignore_eos": True, "top_logprobs": 20, "stream": True}
    yield response("50,000 input items", lambda: {"input": [user("a")] * 50_000})
    yield response("a response that repeats 16 MiB", lambda: {"metadata": {"a": "a" * ROOM}, "stream": True})
    yield response("a scored response", lambda: scored)
    yield message("50,000 content blocks", lambda: {"messages": [user([{"type": "text", "text": "a"}] * 50_000)]})
    yield completion("most unknown fields", lambda: {f"include_stop_str_{index}": 1 for index in range(ITEMS // 2)})


def sampling_cases() -> Iterator[Case]:
    settings = {
        "plain": dict,
        "every sampler": lambda: {
            "top_p": 0.99,
            "top_k": VOCAB - 1,
            "min_p": 1e-9,
            "seed": 2**63 - 1,
            "presence_penalty": 2,
            "frequency_penalty": 2,
            "repetition_penalty": 2,
        },
        "stop strings": lambda: {"stop": [f"{index} ".ljust(1024, "e") for index in range(256)]},
        "repeated stop ids": lambda: {"stop_token_ids": [5] * ITEMS},
        "every stop id": lambda: {"stop_token_ids": list(range(1, VOCAB)), "min_tokens": 4},
        "every bias": lambda: {"logit_bias": dict.fromkeys(map(str, range(VOCAB)), 1)},
        "logprobs": lambda: {"logprobs": 20, "max_tokens": 64, "return_token_ids": True},
        "longest salt and id": lambda: {"cache_salt": "a" * 1024, "request_id": "a" * 256},
        "longest output": lambda: {"max_tokens": LONG, "ignore_eos": True, "stream": True},
    }
    products = {"n=128": {"n": 128}, "1,024 prompts": {"prompt": ["a"] * 1024}}
    for name, fields in settings.items():
        for size, product in products.items():
            yield completion(f"{name}, {size}", lambda fields=fields, product=product: fields() | product)


def scoring_cases() -> Iterator[Case]:
    echo = {"echo": True, "logprobs": 20}
    yield completion("scored full context", lambda: echo | {"prompt": [7] * LONG})
    yield completion("scored prompt, n=128", lambda: echo | {"prompt": [7] * 2000, "n": 128})
    yield completion("scored prompt, n=128, streamed", lambda: echo | {"prompt": [7] * 2000, "n": 128, "stream": True})
    yield completion("1,024 scored prompts", lambda: echo | {"prompt": [[7] * 190] * 1024})
    yield completion("1,024 long scored prompts", lambda: echo | {"prompt": [[7] * 8000] * 1024})
    yield chat("scored chat, n=128", lambda: {"messages": [user("a " * 4000)], "prompt_logprobs": 20, "n": 128})
    unread = echo | {"prompt": [7] * 200, "n": 32, "stream": True}
    yield completion("8 clients that never read", lambda: unread, clients=8, reads=False)


def grammar_cases() -> Iterator[Case]:
    grammars = {
        "json_object": lambda: {"json_object": True},
        "1 MiB schema": lambda: {"json": {"properties": {f"p{index}": {"type": "string"} for index in range(25_000)}}},
        "schema with the most values": lambda: {"json": {"enum": [1 / 3] * ITEMS}},
        "16 MiB schema as text": lambda: {"json": f'{{"enum": {[[]] * (ROOM // 4)}}}'},
        "1 MiB of choices": lambda: {"choice": [f"choice {index}" for index in range(40_000)]},
        "longest regex": lambda: {"regex": r"\w" * 8192},
        "longest grammar": lambda: {
            "grammar": "".join(f'r{index}: "a" r{index + 1}\n' for index in range(2045)) + 'r2045: "b"\nstart: r0'
        },
        "ambiguous grammar": lambda: {"grammar": "start: a\na: a a | /[a-z ]/"},
    }
    for name, grammar in grammars.items():
        yield completion(f"{name}, n=1", lambda grammar=grammar: {"structured_outputs": grammar(), "max_tokens": 64})
        yield completion(f"{name}, n=100", lambda grammar=grammar: {"structured_outputs": grammar(), "n": 100})
    yield chat("1,024 tools, n=128", lambda: {"tools": tools(1024), "tool_choice": "required", "n": 128})
    yield chat("too many tools", lambda: {"tools": tools(10_000), "tool_choice": "required"})


class Bystander:
    """Another user, who reads a stream and polls /health. It keeps the longest wait for each."""

    def __init__(self, server):
        self.stream_pause = 0.0
        self.health_pause = 0.0
        self._server = server
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._read_stream), threading.Thread(target=self._poll_health)]

    def __enter__(self):
        body = {"prompt": "a", "max_tokens": LONG, "ignore_eos": True, "stream": True, "temperature": 0}
        self._stream = self._server.send(COMPLETIONS, body).getresponse()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        self._stream.close()

    def _read_stream(self):
        last_at = time.monotonic()
        while not self._done.is_set():
            if not self._stream.read1():
                self.stream_pause = float("inf")
                return
            now = time.monotonic()
            self.stream_pause = max(self.stream_pause, now - last_at)
            last_at = now

    def _poll_health(self):
        while not self._done.wait(0.05):
            asked_at = time.monotonic()
            status, _ = self._server.ask("/health")
            self.health_pause = max(self.health_pause, time.monotonic() - asked_at)
            if status != 200:
                self.health_pause = float("inf")


def call(server, case, body, *, deadline, outcomes):
    """Add a status to `outcomes`, or "left" if no response has begun by the deadline."""
    with closing(server.send(case.path, body)) as connection:
        if not case.reads:
            time.sleep(max(deadline - time.monotonic(), 0))
        if not select.select([connection.sock], [], [], max(deadline - time.monotonic(), 0))[0]:
            outcomes.append("left")
            return
        response = connection.getresponse()
        outcomes.append(str(response.status))
        while time.monotonic() < deadline and response.read1(2**20):
            pass


def memory_of(server):
    total = 0
    for process in (server.front, *server.front.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def run_case(case, front, server, seconds):
    """Print the case's line, and return whether it passed. `front` is the server, or its router."""
    body = json.dumps(case.fields(), separators=(",", ":")).encode()
    outcomes = []
    memory = [memory_of(server)]
    with Bystander(front) as bystander:
        started_at = time.monotonic()
        options = {"deadline": started_at + seconds, "outcomes": outcomes}
        clients = [threading.Thread(target=call, args=(front, case, body), kwargs=options) for _ in range(case.clients)]
        for client in clients:
            client.start()
        while any(client.is_alive() for client in clients):
            time.sleep(0.1)
            memory.append(memory_of(server))
        elapsed = time.monotonic() - started_at
        wait_until_cleared(server)  # Clearing up must not pause anyone either.
    passed = (
        max(bystander.stream_pause, bystander.health_pause) < MAX_PAUSE_S
        and len(outcomes) == case.clients
        and not any(outcome.startswith("5") for outcome in outcomes)
    )
    print(
        f"| {case.name} | {len(body) / 2**20:.1f} | {', '.join(sorted(set(outcomes)))} | {elapsed:.1f} "
        f"| {(max(memory) - memory[0]) >> 20} | {bystander.stream_pause:.2f} | {bystander.health_pause:.2f} "
        f"| {'ok' if passed else 'FAILED'} |",
        flush=True,
    )
    return passed


def wait_until_cleared(server):
    """Wait until only the bystander is left. A large request queues behind the case's, in the front and the engine."""
    server.json(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "user": "a" * 2**22})
    wait_until(lambda: server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") <= 1)


def save_model(folder):
    tokenizer = Path(snapshot_download(REAL_MODEL, allow_patterns="tokenizer*"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(tokenizer / name)
    (folder / "config.json").write_text(json.dumps(CONFIG))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names contain one of these")
    parser.add_argument("--seconds", type=float, default=10, help="after which a case's clients hang up")
    parser.add_argument("--router", action="store_true", help="send everything through `headrace route`")
    args, server_flags = parser.parse_known_args()
    groups = body_cases, prompt_cases, translation_cases, sampling_cases, scoring_cases, grammar_cases
    cases = [case for group in groups for case in group()]
    cases = [case for case in cases if any(text in case.name for text in args.only)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_model(folder)
        server = stack.enter_context(Server(folder, "--load-format=dummy", *server_flags)).ready()
        front = server
        if args.router:  # The server refuses to prefill, so it does all the work as the decode instance.
            front = stack.enter_context(Router("--prefill", server.url, "--decode", server.url)).ready()
        print("| Case | Body, MiB | Status | Seconds | Growth, MiB | Stream's pause, s | /health's pause, s | |")
        print("|---" * 8 + "|")
        failures = sum(not run_case(case, front, server, args.seconds) for case in cases)
    print(f"{len(cases) - failures} of {len(cases)} cases passed")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
