"""Two engines in this process, so that something can happen in the middle of a real NIXL read."""

import threading
from array import array
from contextlib import closing

import pytest
from support.namespaces import require_module
from support.pools import fresh_prompt
from support.reference import greedy, load, tokens_of
from support.servers import wait_until

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.messages import Request, Source
from headrace.transfer.leases import Consumer
from headrace.transfer.transports import Nixl

pytestmark = pytest.mark.slow

SMALL = {"device": "cpu", "skip_tokenizer_init": True, "block_size": 4, "num_gpu_blocks_override": 10}


def run(engine, request):
    engine.add(request)
    tokens = []
    while engine.has_work:
        tokens += [token for update in engine.step() for token in update.tokens]
    return tokens


class Handoff:
    def __init__(self, folder, prefill, decode):
        self.prefill, self.decode, self._alone = prefill, decode, load(folder)

    def request(self, number, max_tokens=4, **fields):
        prompt = fresh_prompt(30)
        self.expected = tokens_of(self._alone.generate(prompt, greedy(max_tokens)))[0]
        return Request(number, array("i", prompt["prompt_token_ids"]).tobytes(), max_tokens, **fields)

    def held(self, number):
        request = self.request(number, source=Source(*self.prefill.handoff_address, f"lease {number}"))
        run(self.prefill, Request(number, request.prompt, 1, lease=request.source.lease))
        return request

    def counter(self, name):
        return self.decode.stats.transfers[name]


@pytest.fixture(params=[1, 2], ids=["one step in flight", "two steps in flight"])
def handoff(request, tiny, tmp_path):
    require_module("nixl")
    folder = tiny("llama3")[0]

    def engine(role, **options):
        return closing(Engine(Checkpoint(EngineConfig(model=str(folder), kv_role=role, **SMALL, **options))))

    pool = {"kv_pool": str(tmp_path), "kv_pool_timeout": 30}
    with (
        engine("kv_producer", kv_lease_seconds=3600, **pool) as prefill,
        engine("kv_consumer", kv_handoff_timeout=3, **pool) as decode,
    ):
        prefill.max_in_flight = decode.max_in_flight = request.param
        yield Handoff(folder, prefill, decode)
        for each in (prefill, decode):
            wait_until(lambda each=each: each.step() or not each.stats.cache_usage)


def test_a_lease_that_ends_during_the_read_is_not_decoded_from(handoff, monkeypatch):
    request, expected, read = handoff.held(0), handoff.expected, Nixl.read

    def read_after_the_pages_are_reused(*args):
        handoff.decode.transfers._loop.call(leases[0]._connection.close)
        wait_until(lambda: handoff.prefill.step() or not handoff.prefill.stats.cache_usage)
        run(handoff.prefill, handoff.request(1))
        read(*args)

    monkeypatch.setattr(Nixl, "read", read_after_the_pages_are_reused)
    leases, take = [], Consumer.take
    monkeypatch.setattr(Consumer, "take", lambda *args: leases.append(take(*args)) or leases[-1])
    assert run(handoff.decode, request) == expected
    assert handoff.counter("handoff_received_bytes") > 0 == handoff.counter("handoff_received_tokens")


def test_an_abort_that_comes_just_after_the_prompt_frees_its_lease(handoff):
    handoff.held(0)
    assert handoff.prefill.stats.cache_usage == 0.8
    handoff.prefill.abort(0)
    wait_until(lambda: handoff.prefill.step() or not handoff.prefill.stats.cache_usage)


def test_a_failed_read_falls_back_on_the_pool(handoff, monkeypatch):
    request = handoff.held(0)
    handoff.prefill.transfers.wait_for_jobs()
    monkeypatch.setattr(Nixl, "read", lambda *_: 1 / 0)
    assert run(handoff.decode, request) == handoff.expected
    assert (handoff.counter("handoff_failures"), handoff.counter("pool_hit_tokens")) == (1, 28)


def test_an_abort_keeps_the_pages_until_no_write_can_reach_them(handoff, monkeypatch):
    reading, resume, done, read, decode = (
        threading.Event(),
        threading.Event(),
        threading.Event(),
        Nixl.read,
        handoff.decode,
    )
    monkeypatch.setattr(Nixl, "read", lambda *args: (reading.set(), resume.wait(), read(*args), done.set()))
    decode.add(handoff.held(0))
    wait_until(lambda: decode.step() or reading.is_set())
    decode.abort(0)
    assert decode.stats.cache_usage == 0.8
    other = handoff.request(1)
    assert run(decode, other) == handoff.expected  # It gets those pages once the pull has timed out.
    resume.set()
    done.wait()
    assert run(decode, other) == handoff.expected
