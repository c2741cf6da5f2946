"""The handoff: its rate beside the transport's own, and decode's latency under a stream of long prompts.

python benchmarks/handoff.py [MODEL] [--only nixl mooncake latency]

On a CPU each of the two engines gets one thread, and the single engine that they are compared with gets all.
"""

import argparse
import json
import math
import random
import socket
import statistics
import sys
import threading
import time
from contextlib import closing
from itertools import cycle, islice, pairwise
from pathlib import Path

import msgspec
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import REAL_MODEL
from support.handoff import PATH, hold
from support.namespaces import in_namespace
from support.servers import ENVIRONMENT, Router, Server

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.transfer.jobs import Endpoint
from headrace.transfer.transports import TRANSPORTS
from headrace.workers import WorkerProcess

TOKENS = 1024
PAGES = 64  # These are soon all used once, as a busy instance's pages are.
WARM_UP_RUNS = 6
TIMED_RUNS = 9
RAW_MEMORY_BYTES = 2**27  # about the size of the default model's cache
RAW_PIECE_BYTES = 2**19  # about one head of one of its pages


def prompt(length):
    return {"prompt": random.choices(range(100, 40_000), k=length), "max_tokens": 1}


def instance(model, role, transport):
    return Server(model, f"--num-gpu-blocks-override={PAGES}", f"--kv-role={role}", f"--kv-transport={transport}")


def registered_memory(transport_name):
    """A transport, and memory that has been written once, so that no read pays for a page fault."""
    transport = TRANSPORTS[transport_name]("127.0.0.1")
    memory = np.ones(RAW_MEMORY_BYTES, np.uint8)
    transport.register(memory.ctypes.data, RAW_MEMORY_BYTES, None)
    return transport, memory


def expose(connection):
    transport, memory = registered_memory(connection.recv(64).decode())
    connection.sendall(msgspec.msgpack.encode(Endpoint(*transport.identify(), memory.ctypes.data, None)))
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)


def raw_rate(transport_name, size):
    """The transport reading `size` bytes of another process's memory in one call, straight to where they stay."""
    child = WorkerProcess("handoff:expose")
    child.connection.sendall(transport_name.encode())
    transport, memory = registered_memory(transport_name)
    peer = msgspec.msgpack.decode(child.connection.makefile("rb").read(), type=Endpoint)
    all_offsets = cycle(range(0, RAW_MEMORY_BYTES, RAW_PIECE_BYTES))
    rates = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        offsets = list(islice(all_offsets, math.ceil(size / RAW_PIECE_BYTES)))
        local = [memory.ctypes.data + offset for offset in offsets]
        remote = [peer.address + offset for offset in offsets]
        started = time.perf_counter()
        transport.read(peer, local, remote, RAW_PIECE_BYTES)
        rates.append(len(offsets) * RAW_PIECE_BYTES / (time.perf_counter() - started))
    child.kill()
    return statistics.median(rates[WARM_UP_RUNS:])


def handoff_rate(prefill, decode):
    """The bytes a second of a handoff, and the bytes of one."""
    names = ("headrace:handoff_received_bytes_total", "headrace:handoff_seconds_total")
    rates = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        before = [decode.metric(name) for name in names]
        body = prompt(TOKENS)
        decode.json(PATH, body | {"kv_transfer_params": hold(prefill, body)})
        moved, seconds = (decode.metric(name) - then for name, then in zip(names, before))
        rates.append(moved / seconds)
    return statistics.median(rates[WARM_UP_RUNS:]), moved


def print_rates(model, transport):
    with instance(model, "kv_producer", transport) as prefill, instance(model, "kv_consumer", transport) as decode:
        rate, size = handoff_rate(prefill.ready(), decode.ready())
    raw = raw_rate(transport, size)
    print(f"{transport}: handoff {rate / 1e9:.2f} GB/s, the transport alone {raw / 1e9:.2f} GB/s, {rate / raw:.0%}")


def gaps_ms(server, tokens):
    """The median and the 99th percentile of the time between one stream's tokens."""
    done = threading.Event()
    times = []

    def send_long_prompts():
        while not done.is_set():
            server.json(PATH, prompt(tokens))

    body = prompt(32) | {"max_tokens": 200, "ignore_eos": True, "stream": True}
    sender = threading.Thread(target=send_long_prompts)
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


def print_gaps(model):
    with (
        instance(model, "kv_producer", "nixl") as prefill,
        instance(model, "kv_consumer", "nixl") as decode,
        Router("--prefill", prefill.ready().url, "--decode", decode.ready().url) as router,
    ):
        for _ in range(WARM_UP_RUNS):
            router.ready().json(PATH, prompt(TOKENS))
        print("disaggregated:", json.dumps(gaps_ms(router, TOKENS)))
    with Server(model, environment=ENVIRONMENT) as single:
        print("one engine:", json.dumps(gaps_ms(single.ready(), TOKENS)))


if __name__ == "__main__":
    parts = ["nixl", "mooncake", "latency"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if "nixl" in args.only:
        print_rates(args.model, "nixl")
    if "mooncake" in args.only:  # It listens on every interface, so it gets a network of its own.
        checkpoint = Checkpoint(EngineConfig(model=args.model))
        checkpoint.weight_files()  # Nothing can be downloaded there.
        print(in_namespace("handoff:print_rates", checkpoint.folder, "mooncake"), end="")
    if "latency" in args.only:
        print_gaps(args.model)
