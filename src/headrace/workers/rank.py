"""One rank of several, in a process of its own, and the messages that it exchanges with the engine."""

import gc
import logging
import os
import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from msgspec import Struct

from headrace.checkpoint import Checkpoint
from headrace.control import Control, ControlResult
from headrace.errors import UserError
from headrace.logs import withholding_quotes
from headrace.messages import BatchSize, Capacity, Masks, Plan, StepResult
from headrace.transfer.jobs import Job, JobResult
from headrace.workers.protocol import Failure, Start
from headrace.workers.worker import Worker

if TYPE_CHECKING:
    from headrace.runner import PendingStep

logger = logging.getLogger(__name__)

RANK_MAIN = f"{__name__}:run_rank"
_LINGER_S = 5


class Execute(Struct, tag=True):
    """Run a step. If its plan has masked rows, sampling waits for `Sample`."""

    step: int
    plan: Plan
    peers: list[BatchSize]  # of the replicas that this one shares experts with


class Sample(Struct, tag=True):
    """Sample the step that waits for masks, if there is one."""

    masks: Masks | None


class Reset(Struct, tag=True):
    """Finish every step, since their pages are about to be handed out again."""


class RunJob(Struct, tag=True):
    job_id: int
    job: Job


class Obey(Struct, tag=True):
    number: int
    control: Control


class Obeyed(Struct, tag=True):
    """A rank outlives a failure to obey, such as a bad tensor."""

    number: int
    result: ControlResult
    failure: Failure | None = None


class RankReady(Struct, tag=True):
    capacity: Capacity


class StepDone(Struct, tag=True):
    """From the first rank of a replica. The others have the same result."""

    step: int
    result: StepResult


class JobDone(Struct, tag=True):
    job_id: int
    result: JobResult


Command = Execute | Sample | Reset | RunJob | Obey
Reply = RankReady | StepDone | JobDone | Obeyed


def run_rank(connection: socket.socket) -> None:
    # On Ctrl-Z a rank finishes its step and then idles. Stopped within a collective, it would time out.
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    worker = Worker(connection, Command)
    with worker.reporting_failure(_exit):
        rank = _Rank(worker, worker.receive())
        with withholding_quotes():
            rank.serve()


def _exit(status: int) -> NoReturn:
    time.sleep(_LINGER_S)  # The supervisor should learn of the failure from its report, not from the exit.
    os._exit(status)  # An orderly exit would wait for the other ranks.


class _Rank:
    def __init__(self, worker: Worker, start: Start) -> None:
        # Imported once the heartbeat runs, and never by the engine's process.
        from headrace.runner.controls import Controls
        from headrace.runner.group import start_rank
        from headrace.transfer.connector_worker import ConnectorWorker
        from headrace.transfer.transports import check_transport

        options = start.options
        check_transport(options)
        checkpoint = Checkpoint(options)
        own_address = None  # It is known only on another machine than the engine's.
        if worker.connection.family != socket.AF_UNIX:
            own_address = worker.connection.getsockname()[0]
        self._worker = worker
        self._runner = start_rank(checkpoint, start.rank, start.rendezvous, own_address or options.master_addr)
        self._capacity = self._runner.start()
        self._connector = ConnectorWorker(checkpoint, self._runner, own_address or options.kv_host)
        self._controls = Controls(self._runner)
        self._unsampled: tuple[Execute, PendingStep] | None = None
        self._reader = ThreadPoolExecutor(1)  # It waits for step n while step n+1 is launched.

    def serve(self) -> None:
        self._worker.send(RankReady(self._capacity))
        gc.freeze()
        while True:
            match command := self._worker.receive():
                case Execute(plan=plan, peers=peers):
                    self._unsampled = command, self._runner.execute(plan, peers)
                    if not plan.masked:
                        self._sample(None)
                case Sample(masks):
                    self._sample(masks)
                case Reset():
                    self._sample(None)
                    self._runner.synchronize()
                case RunJob(job_id, job):
                    self._connector.submit(job).add_done_callback(partial(self._report_job, job_id))
                case Obey():
                    self._worker.send(self._obey(command))
                case _:
                    raise TypeError(f"a running rank was sent {type(command).__name__}")

    def _obey(self, command: Obey) -> Obeyed:
        try:
            return Obeyed(command.number, self._controls.obey(command.control))
        except Exception as error:
            if not isinstance(error, UserError):
                logger.exception("A rank failed to carry out %s", type(command.control).__name__)
            return Obeyed(command.number, ControlResult(), Failure.of(error))

    def _sample(self, masks: Masks | None) -> None:
        if self._unsampled is None:
            return
        command, step = self._unsampled
        self._unsampled = None
        step.sample(masks)
        if command.plan.rows and self._runner.mesh.replica.rank == 0:
            self._reader.submit(self._report_step, command.step, step)

    def _report_step(self, number: int, step: "PendingStep") -> None:
        with self._worker.reporting_failure(_exit):
            self._worker.send(StepDone(number, step.result()))

    def _report_job(self, job_id: int, job: Future[JobResult]) -> None:
        with self._worker.reporting_failure(_exit):
            self._worker.send(JobDone(job_id, job.result()))
