"""How the engine drives several ranks: it sends them plans and commands, and collects their replies.

The engine joins no collective itself, so whatever happens to a rank, it is free to notice and say why.
Ctrl-C can stop the engine's thread between any two bytecodes. That thread therefore touches no socket and
no lock: it hands each command whole to the supervisor's thread, and reads replies from a queue.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.config import EngineConfig
from headrace.control import Control, ControlResult
from headrace.messages import Capacity, Masks, Plan, StepResult
from headrace.parallel_config import ParallelConfig
from headrace.transfer.jobs import Job, JobResult
from headrace.wire import pack
from headrace.workers.rank import Execute, Obey, Obeyed, Reset, Sample, StepDone
from headrace.workers.ranks import RankStep
from headrace.workers.supervisor_thread import SupervisorThread

if TYPE_CHECKING:
    from torch import Tensor


class RankGroup:
    """Several ranks, each in a process of its own."""

    def __init__(self, options: EngineConfig, on_end: Callable[[], None]) -> None:
        self._parallel_config = ParallelConfig.of(options)
        self._is_one_machine = options.nnodes == 1
        self._control_numbers = itertools.count()
        self._step_numbers = itertools.count()
        self._results: dict[int, dict[int, StepResult]] = defaultdict(dict)  # by step and replica
        self._thread = SupervisorThread(options, on_end)
        self._stop = weakref.finalize(self, self._thread.stop)
        try:
            self._thread.start()
            self.capacity: Capacity = self._next_reply()
        except BaseException:
            self.close()
            raise

    def execute(self, plans: dict[int, Plan]) -> RankStep:
        number = next(self._step_numbers)
        idle_plans = {}
        peers = []
        if self._parallel_config.exchanges_between_replicas:
            # Replicas that hold each other's experts all take part, even those that are idle.
            idle_plans = {replica: Plan() for replica in range(self._parallel_config.dp)}
            peers = [plan.batch_size for plan in plans.values()]
        commands = {replica: pack(Execute(number, plan, peers)) for replica, plan in (idle_plans | plans).items()}
        self._thread.send(commands, results=len(plans))
        return _GroupStep(self, number, plans)

    def run_job(self, replica: int, job: Job) -> list[Future[JobResult]]:
        return self._thread.run_job(replica, job)

    def control(self, control: Control) -> list[ControlResult]:
        number = next(self._control_numbers)
        self._thread.send(dict.fromkeys(range(self._parallel_config.dp), pack(Obey(number, control))))
        answers: list[Obeyed] = []
        while len(answers) < self._parallel_config.world_size:
            _, reply = self._next_reply()
            if isinstance(reply, Obeyed) and reply.number == number:  # Any other was given up on.
                answers.append(reply)
        for answer in answers:
            if answer.failure:
                raise answer.failure.as_exception()
        return [answer.result for answer in answers]

    def load_tensors(self, tensors: Mapping[str, "Tensor"]) -> None:
        from headrace.workers.tensor_delivery import deliver  # It imports PyTorch.

        deliver(tensors, self.control, is_one_machine=self._is_one_machine)

    def check(self) -> None:
        if failure := self._thread.failure:
            self._thread.join()
            raise failure.as_exception()

    def reset(self) -> None:
        self._thread.send(dict.fromkeys(range(self._parallel_config.dp), pack(Reset())))

    def close(self) -> None:
        self._stop()

    def _send_masks(self, masks: dict[int, Masks | None]) -> None:
        if masks:
            self._thread.send({replica: pack(Sample(each)) for replica, each in masks.items()})

    def _collect(self, number: int, replicas: int) -> dict[int, StepResult]:
        while len(self._results[number]) < replicas:
            replica, done = self._next_reply()
            if isinstance(done, StepDone):
                self._results[done.step][replica] = done.result
        for abandoned in [step for step in self._results if step < number]:
            del self._results[abandoned]
        return self._results.pop(number)

    def _next_reply(self) -> Any:
        self.check()
        reply = self._thread.replies.get()
        self.check()
        return reply


@dataclass
class _GroupStep:
    group: RankGroup
    number: int
    plans: dict[int, Plan]

    def sample(self, masks: dict[int, Masks]) -> None:
        waiting = [replica for replica, plan in self.plans.items() if plan.masked]
        self.group._send_masks({replica: masks.get(replica) for replica in waiting})

    def result(self) -> dict[int, StepResult]:
        return self.group._collect(self.number, len(self.plans))
