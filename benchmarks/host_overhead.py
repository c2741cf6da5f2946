"""Microseconds of host time in a decode step: planning it, packing its metadata, and taking in its result."""

import statistics
import time

import torch

from headrace.messages import Request, StepResult
from headrace.runner.request_table import pack_batch
from headrace.scheduler import Scheduler


def measure(batch, context, steps=512):
    pages = batch * ((context + steps) // 64 + 2)
    scheduler = Scheduler(num_pages=pages, page_size=64, max_num_seqs=256, max_num_batched_tokens=2**30)
    for request in range(batch):
        # Lengths differ, so that pages fill on different steps.
        scheduler.add_request(Request(request, request.to_bytes(4, "little") * (context + request % 64), steps))
    buffer = torch.zeros(1 + 4 * 256, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    result, laps = StepResult([7] * batch), []
    while scheduler.has_work:
        started = time.perf_counter()
        plan = scheduler.schedule()
        planned = time.perf_counter()
        pack_batch(plan, buffer)
        packed = time.perf_counter()
        scheduler.update_from_output(result)
        laps.append((planned - started, packed - planned, time.perf_counter() - packed))
    plan, metadata, complete = (1e6 * statistics.median(times) for times in zip(*laps))
    print(f"batch {batch:3}, context {context:5}: plan {plan:5.1f}, metadata {metadata:5.1f}, result {complete:5.1f}")


if __name__ == "__main__":
    for batch in (1, 256):
        for context in (128, 32_000):
            measure(batch, context)
