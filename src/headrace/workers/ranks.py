"""What the engine drives, which vLLM calls its executor: one runner in the engine's process, or a group of ranks.

Plans, masks and results are keyed by replica. An idle replica has none.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from headrace.checkpoint import Checkpoint
from headrace.control import Control, ControlResult
from headrace.messages import Capacity, Masks, Plan, StepResult
from headrace.transfer.jobs import Job, JobResult

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.runner import PendingStep


class RankStep(Protocol):
    """A step whose forward pass has been launched."""

    def sample(self, masks: dict[int, Masks]) -> None:
        """Launch its sampling. This must come before the next step."""

    def result(self) -> dict[int, StepResult]:
        """Wait for its tokens. Steps are read in order."""


class Ranks(Protocol):
    capacity: Capacity

    def execute(self, plans: dict[int, Plan]) -> RankStep:
        """Launch a step's forward pass, without waiting for it."""

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        """Start a copy on each of the replica's ranks. Any thread may call this."""

    def control(self, control: Control) -> list[ControlResult]:
        """Have every rank obey, and wait for them all. No step or copy may be in flight."""

    def load_tensors(self, tensors: Mapping[str, "Tensor"]) -> None:
        """Replace these weights on every rank, as `control` would."""

    def check(self) -> None:
        """Raise the first cause if a rank has failed."""

    def reset(self) -> None:
        """Give up on the steps in flight, wherever an interrupt has left them. They end before any later job starts."""

    def close(self) -> None: ...


@dataclass
class _LocalStep:
    step: "PendingStep"

    def sample(self, masks: dict[int, Masks]) -> None:
        self.step.sample(masks.get(0))

    def result(self) -> dict[int, StepResult]:
        return {0: self.step.result()}


class LocalRank:
    """The only rank, in the engine's own process."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Importing PyTorch takes a second, and `--help` should not wait for it.
        from headrace.runner import Runner
        from headrace.runner.controls import Controls
        from headrace.transfer.connector_worker import ConnectorWorker
        from headrace.transfer.transports import check_transport

        check_transport(checkpoint.options)
        self.runner = Runner(checkpoint)
        self.capacity = self.runner.start()
        self._controls = Controls(self.runner)
        with self.runner.backend.platform.select():  # A transport takes the thread's GPU for its own.
            self._connector = ConnectorWorker(checkpoint, self.runner, checkpoint.options.kv_host)

    def execute(self, plans: dict[int, Plan]) -> RankStep:
        return _LocalStep(self.runner.execute(plans[0]))

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        return [self._connector.submit(job)]

    def control(self, control: Control) -> list[ControlResult]:
        return [self._controls.obey(control)]

    def load_tensors(self, tensors: Mapping[str, "Tensor"]) -> None:
        self._controls.load_tensors(tensors)

    def check(self) -> None:
        """Its failures are raised where they happen."""

    def reset(self) -> None:
        self.runner.synchronize()

    def close(self) -> None:
        self._connector.close()
        del self._connector
        self.runner.close()
