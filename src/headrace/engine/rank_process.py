"""One rank of several, in a process of its own, and the messages that it exchanges with the engine."""

import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from msgspec import Struct

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.messages import BatchSize, Capacity, Masks, Plan, StepResult
from headrace.transfer.jobs import Job, JobResult
from headrace.wire import Channel

logger = logging.getLogger(__name__)

HEARTBEAT_S = 1.0


class Begin(Struct, tag=True):
    options: EngineConfig
    rank: int
    rendezvous: str  # a torch.distributed init method


class RunForward(Struct, tag=True):
    step: int
    plan: Plan
    peers: list[BatchSize]
    masks_follow: bool


class RunSampling(Struct, tag=True):
    masks: Masks | None


class RunJob(Struct, tag=True):
    number: int
    job: Job


class JobDone(Struct, tag=True):
    number: int
    result: JobResult


class Started(Struct, tag=True):
    capacity: Capacity


class Done(Struct, tag=True):
    """From the first rank of a replica. The others have the same result."""

    step: int
    result: StepResult


class Beat(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    cause: str
    is_users: bool = False


Report = Started | Done | JobDone | Beat | Failed


class _Rank:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._channel = connection, Channel(connection, Begin | RunForward | RunSampling | RunJob)
        self._sending = threading.Lock()

    def serve(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        (begin,) = self._channel.receive(wait=True)
        from headrace.runner.group import start_rank
        from headrace.transfer.connector_worker import ConnectorWorker

        checkpoint, options = Checkpoint(begin.options), begin.options
        own_address = None if self._connection.family == socket.AF_UNIX else self._connection.getsockname()[0]
        runner = start_rank(checkpoint, begin.rank, begin.rendezvous, own_address or options.master_addr)
        capacity = runner.start()
        connector = ConnectorWorker(checkpoint, runner, own_address or options.kv_host)
        self._send(Started(capacity))
        gc.freeze()
        waiter = ThreadPoolExecutor(1)  # It waits for step n while this thread launches step n+1.
        while True:
            for command in self._channel.receive(wait=True):
                if isinstance(command, RunJob):
                    connector.submit(command.job).add_done_callback(
                        partial(self.guard, self._report_job, command.number)
                    )
                    continue
                if isinstance(command, RunForward):
                    forward, step = command, runner.execute(command.plan, command.peers)
                    if command.masks_follow:
                        continue
                step.sample(command.masks if isinstance(command, RunSampling) else None)
                if forward.plan.rows and runner.mesh.replica.rank == 0:
                    waiter.submit(self.guard, self._report, forward.step, step.result)

    def guard(self, work: Callable[..., None], *args: object) -> None:
        """Any failure ends the process at once: an orderly exit would wait for the other ranks."""
        try:
            return work(*args)
        except ConnectionError:
            pass
        except Exception as error:
            is_users = isinstance(error, ValueError)
            with suppress(OSError):
                self._send(Failed(str(error) if is_users else f"{type(error).__name__}: {error}", is_users))
            if not is_users:
                logger.exception("A rank failed")
        os._exit(1)

    def _report(self, step: int, wait: Callable[[], StepResult]) -> None:
        self._send(Done(step, wait()))

    def _report_job(self, number: int, job: Future[JobResult]) -> None:
        self._send(JobDone(number, job.result()))

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                self._send(Beat())
                time.sleep(HEARTBEAT_S)
        os._exit(1)

    def _send(self, report: Report) -> None:
        with self._sending:
            self._channel.send(report)


def run_rank(connection: socket.socket) -> None:
    rank = _Rank(connection)
    rank.guard(rank.serve)
