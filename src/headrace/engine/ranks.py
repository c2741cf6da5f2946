"""What the engine drives: one runner in its own process, or a group of rank processes."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from headrace.checkpoint import Checkpoint
from headrace.messages import Capacity, Masks, Plan, StepResult
from headrace.transfer.jobs import Job, JobResult

# Plans, masks and results are keyed by replica. An idle replica has none.
Wait = Callable[[], dict[int, StepResult]]
LaunchSampling = Callable[[dict[int, Masks]], Wait]


class Ranks(Protocol):
    capacity: Capacity

    def launch_forward(self, plans: dict[int, Plan]) -> LaunchSampling: ...

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        """A result from each of the replica's ranks. Any thread may call this."""

    def check(self) -> None:
        """Raise a RuntimeError with the first cause if a rank has failed."""

    def close(self) -> None: ...


class LocalRank:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from headrace.runner import Runner  # Importing PyTorch takes a second; `--help` should not wait.
        from headrace.transfer.connector_worker import ConnectorWorker

        self.runner = Runner(checkpoint)
        self.capacity = self.runner.start()
        self._connector = ConnectorWorker(checkpoint, self.runner, checkpoint.options.kv_host)

    def launch_forward(self, plans: dict[int, Plan]) -> LaunchSampling:
        step = self.runner.execute(plans[0])

        def launch_sampling(masks: dict[int, Masks]) -> Wait:
            step.sample(masks.get(0))
            return lambda: {0: step.result()}

        return launch_sampling

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        return [self._connector.submit(job)]

    def check(self) -> None:
        """Its failures are raised where they happen."""

    def close(self) -> None:
        self._connector.close()
        del self._connector
        self.runner.close()
