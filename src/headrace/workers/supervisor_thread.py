"""Starts, feeds and watches the rank processes, on a thread of its own. The first failure ends them all."""

import asyncio
import itertools
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.messages import Capacity
from headrace.parallel_config import ParallelConfig
from headrace.transfer.jobs import Job, JobResult
from headrace.wire import pack
from headrace.workers.nodes import OtherNodes, ranks_of
from headrace.workers.process import WorkerProcess
from headrace.workers.protocol import Failure, Start
from headrace.workers.rank import RANK_MAIN, JobDone, Obeyed, RankReady, Reply, RunJob, StepDone
from headrace.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

STEP_TIMEOUT_S = 600  # for ranks that are alive, but stuck in a kernel or a collective
_START_SILENCE_S = 120  # Importing PyTorch from a cold disk can hold up a rank's heartbeat.
_NO_RANKS = JobResult(failure="the ranks have ended")


class SupervisorThread(threading.Thread):
    """Owns the processes, which die with the thread that starts them, and runs their supervisor."""

    def __init__(self, options: EngineConfig, on_end: Callable[[], None]) -> None:
        super().__init__(name="rank supervisor", daemon=True)
        self.failure: Failure | None = None
        # First the capacity, then each replica's steps and answers, and None at the end.
        self.replies: SimpleQueue[Capacity | tuple[int, StepDone | Obeyed] | None] = SimpleQueue()
        self._options = options
        self._parallel_config = ParallelConfig.of(options)
        self._on_end = on_end
        self._loop = asyncio.new_event_loop()
        self._ending = asyncio.Event()
        self._is_stopping = False
        self._capacities: dict[int, Capacity] = {}
        self._results_owed = 0
        self._job_ids = itertools.count()
        self._jobs: dict[tuple[int, int], Future[JobResult]] = {}  # by id and rank
        self._takes_jobs = True
        self._jobs_lock = threading.Lock()

    def send(self, commands: dict[int, bytes], results: int = 0) -> None:
        """Send each replica's ranks a command, for which so many `StepDone`s will come in all."""
        self._call_soon(self._send, commands, results)

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        job_id = next(self._job_ids)
        futures: dict[tuple[int, int], Future[JobResult]]
        futures = {(job_id, rank): Future() for rank in self._ranks_of(replica)}
        with self._jobs_lock:
            self._jobs.update(futures)
        if self._takes_jobs:
            self.send({replica: pack(RunJob(job_id, job))})
        else:
            self._fail_jobs()
        return list(futures.values())

    def stop(self) -> None:
        if not self.is_alive():  # It has ended, or this process is a fork and the ranks are not its own.
            return
        self._is_stopping = True
        self._call_soon(self._ending.set)
        if threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._loop.close)
            try:
                self._loop.run_until_complete(self._supervise(stack))
            except Exception as error:
                if not isinstance(error, UserError):
                    logger.exception("The ranks' supervisor failed")
                self.failure = Failure.of(error)
            self._takes_jobs = False
            self._fail_jobs()
            self.replies.put(None)
            self._on_end()

    async def _supervise(self, stack: ExitStack) -> None:
        options = self._options
        folder = tempfile.mkdtemp(prefix="headrace-")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        rendezvous = f"file://{folder}/rendezvous"
        others = OtherNodes(options)
        stack.callback(lambda: others.dismiss(self.failure))
        if options.nnodes > 1:
            others.wait(abandoned=lambda: self._is_stopping)
            rendezvous = f"tcp://{options.master_addr}:{options.master_port + 1}"
        if self._is_stopping:
            return
        processes = {}
        for rank in ranks_of(0, options):
            processes[rank] = WorkerProcess(RANK_MAIN)
            stack.callback(processes[rank].kill)
        self._supervisor = Supervisor(
            replies=Reply,
            on_reply=self._take_reply,
            on_failure=self._take_failure,
            reply_timeout=STEP_TIMEOUT_S,
            stuck_cause=f"the ranks did not finish a step within {STEP_TIMEOUT_S} s",
            heartbeat_timeout=max(options.rank_timeout, _START_SILENCE_S),
        )
        connections = {rank: process.connection for rank, process in processes.items()} | others.ranks
        try:
            for rank in sorted(connections):
                await self._supervisor.add(f"rank {rank}", connections[rank], processes.get(rank))
                self._supervisor.send(rank, pack(Start(options, rank, rendezvous)))
            await self._ending.wait()
        finally:
            for process in processes.values():  # All at once, or the last would log the loss of the first.
                process.process.kill()
            self._supervisor.close()
            await asyncio.sleep(0)  # A transport closes its socket on the loop's next turn.

    def _call_soon(self, function: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, and `failure` says why.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _ranks_of(self, replica: int) -> range:
        size = self._parallel_config.replica_size
        return range(replica * size, (replica + 1) * size)

    def _send(self, commands: dict[int, bytes], results: int) -> None:
        for replica, command in commands.items():
            for rank in self._ranks_of(replica):
                self._supervisor.send(rank, command)
        self._owe(results)

    def _owe(self, results: int) -> None:
        self._results_owed += results
        self._supervisor.expects_reply = self._results_owed > 0

    def _take_reply(self, rank: int, reply: Reply) -> None:
        match reply:
            case StepDone():
                self.replies.put((rank // self._parallel_config.replica_size, reply))
                self._owe(-1)
            case Obeyed():
                self.replies.put((rank // self._parallel_config.replica_size, reply))
            case JobDone(job_id, result):
                with self._jobs_lock:
                    future = self._jobs.pop((job_id, rank))
                future.set_result(result)
            case RankReady(capacity):
                self._capacities[rank] = capacity
                if len(self._capacities) == self._parallel_config.world_size:
                    self._supervisor.heartbeat_timeout = self._options.rank_timeout
                    self.replies.put(self._capacities[0])

    def _take_failure(self, failure: Failure) -> None:
        self.failure = failure
        self._ending.set()

    def _fail_jobs(self) -> None:
        with self._jobs_lock:
            futures = list(self._jobs.values())
            self._jobs.clear()
        for future in futures:
            future.set_result(_NO_RANKS)
