"""Starts, feeds and watches the rank processes. The first failure ends them all.

The engine joins no collective itself, so whatever happens to a rank, it is free to notice and say why.
"""

import itertools
import selectors
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from headrace.config import EngineConfig
from headrace.engine import rank_process as protocol
from headrace.engine.children import Child
from headrace.engine.nodes import RANK_TARGET, End, await_nodes, ranks_of
from headrace.engine.ranks import LaunchSampling, Wait
from headrace.messages import Capacity, Masks, Plan, StepResult
from headrace.parallel_config import ParallelConfig
from headrace.transfer.jobs import Job, JobResult
from headrace.wire import Channel, pack

STEP_TIMEOUT_S = 600  # for ranks that are alive, but stuck in a kernel or a collective
_NO_RANKS = JobResult(failure="the ranks have ended")
_GRACE_S = 0.5  # One rank's death makes the others fail too, and their reports may arrive first.


class _Supervisor(threading.Thread):
    """Owns the processes and reads their reports. Children die with the thread that starts them."""

    def __init__(self, options: EngineConfig, on_end: Callable[[], None]) -> None:
        super().__init__(name="rank supervisor", daemon=True)
        self._options, self._layout = options, ParallelConfig.of(options)
        self.connections: dict[int, socket.socket] = {}
        self.capacities: dict[int, Capacity] = {}
        self.results: dict[tuple[int, int], StepResult] = {}  # by step and replica
        self.failure: Exception | None = None
        self._on_end, self._ended = on_end, False
        self._jobs: dict[tuple[int, int], Future[JobResult]] = {}  # by number and rank
        self._children: dict[int, Child] = {}
        self._nodes: list[socket.socket] = []
        self._changed, self._closing = threading.Condition(), False

    def wait_until(self, happened: Callable[[], bool], timeout: float | None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self.failure or happened(), timeout):
                self.failure = RuntimeError(f"the ranks did not finish a step within {timeout} s")
        self.check()

    def expect_job(self, number: int, rank: int) -> Future[JobResult]:
        job: Future[JobResult] = Future()
        with self._changed:
            if self._ended:
                job.set_result(_NO_RANKS)
            else:
                self._jobs[number, rank] = job
        return job

    def check(self) -> None:
        if self.failure:
            self.join()
            raise type(self.failure)(*self.failure.args)

    def close(self) -> None:
        self._closing = True
        if threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            try:
                self._begin(folder)
                self._watch()
            except Exception as error:
                self.failure = self.failure or error
            with self._changed:
                self._ended = True
                for job in self._jobs.values():
                    job.set_result(_NO_RANKS)
                self._changed.notify_all()
            self._on_end()
            for node in self._nodes:
                with node, suppress(OSError):
                    node.sendall(pack(End(str(self.failure) if self.failure else None)))
            for child in self._children.values():
                child.process.kill()
            for connection in self.connections.values():
                with connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # frees a sender that a frozen rank has blocked
            for child in self._children.values():
                child.kill()

    def _begin(self, folder: str) -> None:
        options, rendezvous = self._options, f"file://{folder}/rendezvous"
        if options.nnodes > 1:
            await_nodes(options, self._nodes, self.connections, lambda: self._closing)
            rendezvous = f"tcp://{options.master_addr}:{options.master_port + 1}"
        for rank in ranks_of(0, options):
            self._children[rank] = Child(RANK_TARGET)
            self.connections[rank] = self._children[rank].connection
        for rank, connection in self.connections.items():
            connection.sendall(pack(protocol.Begin(options, rank, rendezvous)))

    def _watch(self) -> None:
        timeout, heard = self._options.rank_timeout, dict.fromkeys(self.connections, time.monotonic())
        reported: tuple[float, Exception] | None = None
        with selectors.DefaultSelector() as selector:
            for rank, connection in self.connections.items():
                selector.register(connection, selectors.EVENT_READ, (rank, Channel(connection, protocol.Report)))
            while not self._closing and not self.failure:
                for key, _ in selector.select(_GRACE_S):
                    rank, channel = key.data
                    heard[rank] = time.monotonic()
                    if error := self._read(rank, channel):
                        reported = reported or (heard[rank], error)
                        selector.unregister(key.fileobj)
                now, silent = time.monotonic(), min(heard, key=heard.__getitem__)
                if reported and now - reported[0] > _GRACE_S:
                    raise reported[1]
                # Importing PyTorch from a cold disk can hold up a starting rank's heartbeat.
                limit = timeout if len(self.capacities) == len(heard) else max(timeout, 120)
                if now - heard[silent] > limit and not selector.select(0):
                    raise RuntimeError(f"rank {silent} is frozen or cut off: it has been silent for {limit:g} s")

    def _read(self, rank: int, channel: Channel) -> Exception | None:
        """Returns an error that the rank reports, and raises one if it has gone without a word."""
        try:
            reports = channel.receive(wait=False)
        except OSError:
            child = self._children.get(rank)
            raise RuntimeError(
                f"rank {rank} {child.cause_of_exit() if child else 'has gone, or its machine has'}"
            ) from None
        with self._changed:
            for report in reports:
                if isinstance(report, protocol.Failed):
                    return ValueError(report.cause) if report.is_users else RuntimeError(f"rank {rank}: {report.cause}")
                if isinstance(report, protocol.Started):
                    self.capacities[rank] = report.capacity
                elif isinstance(report, protocol.JobDone):
                    self._jobs.pop((report.number, rank)).set_result(report.result)
                elif isinstance(report, protocol.Done):
                    self.results[report.step, rank // self._layout.replica_size] = report.result
                self._changed.notify_all()
        return None


class RankGroup:
    def __init__(self, options: EngineConfig, on_end: Callable[[], None]) -> None:
        self._layout, self._step, self._job_numbers = ParallelConfig.of(options), 0, itertools.count()
        self._sending = threading.Lock()
        self._supervisor = supervisor = _Supervisor(options, on_end)
        supervisor.start()
        self._finalizer = weakref.finalize(self, supervisor.close)
        try:
            supervisor.wait_until(lambda: len(supervisor.capacities) == self._layout.world_size, None)
        except BaseException:
            self.close()
            raise
        self.capacity = supervisor.capacities[0]

    def launch_forward(self, plans: dict[int, Plan]) -> LaunchSampling:
        self._step = step = self._step + 1
        # Replicas that hold each other's experts all take part, with an empty plan if they are idle.
        coupled = self._layout.expert_parallel and self._layout.dp > 1
        peers = [plan.batch_size for plan in plans.values()] if coupled else []
        everyones = {replica: Plan() for replica in range(self._layout.dp) if coupled} | plans
        self._send(
            {r: pack(protocol.RunForward(step, plan, peers, bool(plan.masked))) for r, plan in everyones.items()}
        )

        def launch_sampling(masks: dict[int, Masks]) -> Wait:
            self._send({r: pack(protocol.RunSampling(masks.get(r))) for r, plan in plans.items() if plan.masked})
            return lambda: self._collect(step, list(plans))

        return launch_sampling

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        number = next(self._job_numbers)
        jobs = [self._supervisor.expect_job(number, rank) for rank in self._ranks_of(replica)]
        with suppress(RuntimeError):  # The jobs then fail, and the next step names the cause.
            self._send({replica: pack(protocol.RunJob(number, job))})
        return jobs

    def check(self) -> None:
        self._supervisor.check()

    def close(self) -> None:
        self._finalizer()

    def _ranks_of(self, replica: int) -> range:
        return range(replica * self._layout.replica_size, (replica + 1) * self._layout.replica_size)

    def _send(self, messages: dict[int, bytes]) -> None:
        supervisor = self._supervisor
        try:
            with self._sending:
                for replica, message in messages.items():
                    for rank in self._ranks_of(replica):
                        supervisor.connections[rank].sendall(message)
        except OSError:
            supervisor.wait_until(lambda: False, STEP_TIMEOUT_S)  # It is about to learn the cause.
        except BaseException:
            supervisor.failure = RuntimeError("an interrupt left the ranks with different plans")
            raise

    def _collect(self, step: int, replicas: list[int]) -> dict[int, StepResult]:
        results = self._supervisor.results
        self._supervisor.wait_until(lambda: all((step, replica) in results for replica in replicas), STEP_TIMEOUT_S)
        return {replica: results.pop((step, replica)) for replica in replicas}
