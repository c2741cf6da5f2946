"""`headrace serve`, with an engine that runs no model: `python -m support.scripted_engine serve MODEL`.

It counts until `max_tokens`, unless a request carries a script from `saying` as its cache salt.
STEP_SECONDS in the environment gives it a pace.
"""

import itertools
import json
import os
import select
import time

from headrace import cli
from headrace.engine.process import run_engine
from headrace.messages import SchedulerStats, TokenLogprobs, Update
from headrace.server import lifecycle


def saying(text, per_step=1, then=None):
    """Fields for a request. After the text comes EOS, or else `then`: an "error" in its row, or a "crash"."""
    return {"cache_salt": json.dumps([text, per_step, then], ensure_ascii=False)}


class ScriptedEngine:
    handoff_address = None

    def __init__(self, checkpoint):
        self.max_model_len, self.num_pages = checkpoint.context_length, 0
        self._tokenizer, self._running = checkpoint.tokenizer, {}
        self._step_seconds, self._next_step_at = float(os.environ.get("STEP_SECONDS", 0)), 0.0
        self._counting = self._encode(" one two three four five six seven eight nine ten,")

    @property
    def has_work(self):
        return bool(self._running)

    @property
    def stats(self):
        return SchedulerStats(running=len(self._running))

    def describe(self):
        return "a scripted engine"

    def idle(self, connection):
        select.select([connection], [], [])

    def close(self):
        self._running.clear()

    def add(self, request):
        self._running[request.id] = self._updates(request)

    def abort(self, request_id):
        self._running.pop(request_id, None)

    def step(self):
        if self._step_seconds:
            self._next_step_at = max(self._next_step_at + self._step_seconds, now := time.monotonic())
            time.sleep(self._next_step_at - now)
        updates = [next(each) for each in self._running.values()]
        for update in updates:
            if update.finish_reason:
                self.abort(update.id)
        return updates

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _updates(self, request):
        tokens, per_step, then = itertools.cycle(self._counting), 1, None
        if script := request.cache_salt.partition(":")[2]:  # The server puts a digest of the API key first.
            text, per_step, then = json.loads(script)
            tokens = self._encode(text if then else text + self._tokenizer.eos_token)
        tokens, made = itertools.islice(tokens, request.max_tokens), 0
        while step := list(itertools.islice(tokens, per_step)):
            update = Update(request.id, step, 0, started_at=None if made else time.monotonic())
            if request.logprobs is not None:
                update.logprobs = [TokenLogprobs(token, -1.0, 1, [], []) for token in step]
            made += len(step)
            if not request.stop_token_ids.isdisjoint(step):
                update.finish_reason = "stop"
            elif made == request.max_tokens:
                update.finish_reason = "length"
            yield update
        if then == "crash":
            raise RuntimeError("the script says to crash")
        yield Update(request.id, [], 0, "error", error="the script says to fail")


def run(connection):
    run_engine(connection, ScriptedEngine)


if __name__ == "__main__":
    lifecycle.ENGINE_MAIN = "support.scripted_engine:run"
    cli.main()
