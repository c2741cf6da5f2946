"""Microseconds that the engine spends sending a decode plan to a replica's ranks."""

import socket
import statistics
import time

from headrace.messages import Plan
from headrace.wire import pack
from headrace.workers.rank import Execute

if __name__ == "__main__":
    for batch in (1, 256):
        for ranks in (2, 8):
            plan = Plan(list(range(batch)), [5000] * batch, [1] * batch, [70_000] * batch, batch, batch)
            pairs, laps = [socket.socketpair() for _ in range(ranks)], []
            for step in range(2000):
                started = time.perf_counter()
                message = pack(Execute(step, plan, []))
                for ours, _ in pairs:
                    ours.sendall(message)
                laps.append(time.perf_counter() - started)
                for _, theirs in pairs:
                    theirs.recv(2**16)
            print(f"batch {batch:3} to {ranks} ranks: {1e6 * statistics.median(laps):.1f}")
