"""The handoff: its rate beside the transport's own, and decode's latency under a stream of long prompts.

python benchmarks/handoff.py [MODEL]

On a CPU each of the two engines gets one thread, and the single engine that they are compared with gets all.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import threading
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.handoff import PATH, hold
from support.servers import ENVIRONMENT, Router, Server

from headrace.transfer.jobs import Endpoint
from headrace.transfer.transports import Nixl
from headrace.workers import WorkerProcess

RAW_BYTES, PIECE, PAGES, TOKENS = 2**27, 2**19, 64, 1024
SMALL = f"--num-gpu-blocks-override={PAGES}"  # soon all used once, as a busy instance's pages are


def prompt(length):
    return {"prompt": random.choices(range(100, 40_000), k=length), "max_tokens": 1}


def expose(connection):
    memory, transport = np.ones(RAW_BYTES, np.uint8), Nixl("127.0.0.1")
    transport.register(memory.ctypes.data, RAW_BYTES, None)
    connection.sendall(msgspec.msgpack.encode(Endpoint(*transport.identify(), memory.ctypes.data, None)))
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)


def raw_rate():
    """NIXL reading another process's memory in one call."""
    child = WorkerProcess("handoff:expose")
    memory = np.ones(RAW_BYTES, np.uint8)
    transport = Nixl("127.0.0.1")
    rates = []
    peer = msgspec.msgpack.decode(child.connection.makefile("rb").read(), type=Endpoint)
    transport.register(memory.ctypes.data, RAW_BYTES, None)
    for _ in range(7):
        started, offsets = time.perf_counter(), range(0, RAW_BYTES, PIECE)
        transport.read(peer, [memory.ctypes.data + at for at in offsets], [peer.address + at for at in offsets], PIECE)
        rates.append(RAW_BYTES / (time.perf_counter() - started))
    child.kill()
    return statistics.median(rates)


def handoff_rate(prefill, decode, tokens):
    rates, names = [], ("headrace:handoff_received_bytes_total", "headrace:handoff_seconds_total")
    for _ in range(12):
        before, body = [decode.metric(name) for name in names], prompt(tokens)
        decode.json(PATH, body | {"kv_transfer_params": hold(prefill, body)})
        moved, seconds = (decode.metric(name) - then for name, then in zip(names, before))
        rates.append(moved / seconds)
    return statistics.median(rates[6:])


def gaps_ms(server, tokens):
    """The median and the 99th percentile of the time between one stream's tokens."""
    done, times = threading.Event(), []

    def send_long_prompts():
        while not done.is_set():
            server.json(PATH, prompt(tokens))

    body, sender = (
        prompt(32) | {"max_tokens": 200, "ignore_eos": True, "stream": True},
        threading.Thread(target=send_long_prompts),
    )
    with closing(server.send(PATH, body)) as connection:
        response = connection.getresponse()
        sender.start()
        while line := response.readline():
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
    done.set()
    sender.join()
    cuts = statistics.quantiles([1000 * (later - earlier) for earlier, later in pairwise(times)], n=100)
    return {"p50": round(cuts[49], 1), "p99": round(cuts[98], 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    args = parser.parse_args()
    with (
        Server(args.model, SMALL, "--kv-role=kv_producer") as prefill,
        Server(args.model, SMALL, "--kv-role=kv_consumer") as decode,
    ):
        rate, raw = handoff_rate(prefill.ready(), decode.ready(), TOKENS), raw_rate()
        print(f"handoff {rate / 1e9:.2f} GB/s, the transport alone {raw / 1e9:.2f} GB/s, {rate / raw:.0%}")
        with Router("--prefill", prefill.url, "--decode", decode.url) as router:
            print("disaggregated:", json.dumps(gaps_ms(router.ready(), TOKENS)))
    with Server(args.model, environment=ENVIRONMENT) as single:
        print("one engine:", json.dumps(gaps_ms(single.ready(), TOKENS)))
