"""Decides what to check at a start, and acts on the verdict."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from headrace import ops
from headrace.backends.base import KernelFailure
from headrace.messages import Plan
from headrace.runner.agreement import of_every_rank, union_of_ranks
from headrace.runner.cache_allocation import temporary_cache
from headrace.runner.self_check.graphs import find_graph_fault
from headrace.runner.self_check.kernels import KernelCheck, run_reference
from headrace.runner.self_check.verdict import Verdict
from headrace.runner.shape import digest, model_shape
from headrace.runner.synthetic import EVERY_SAMPLING, Entry, SyntheticSteps, run_step
from headrace.user_cache import user_cache

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

logger = logging.getLogger(__name__)

_CONTEXT = 2560  # tokens: enough for attention to split, and for sparse attention to have to choose
_CACHE_BYTES = 2**30
_MOST_OWN_PAGES = 80  # beside those of the context
# Sizes on both sides of the points where the tile tables change kernels.
_GREEDY_BATCHES = (
    [Entry(cached=_CONTEXT - 3, new=1)],
    [Entry(cached=37 * index + 5, new=1) for index in range(24)],
    [Entry(cached=0, new=13)],
    [Entry(cached=_CONTEXT - 90, new=110)],
)
_SAMPLED_BATCHES = (
    [Entry(cached=301 * index, new=1) for index in range(8)],
    [Entry(cached=17 * index + 1, new=1) for index in range(64)],
    [Entry(cached=700, new=1), Entry(cached=0, new=3), Entry(cached=130, new=9), Entry(cached=200, new=290)],
)


class SelfCheck:
    """Call `prepare_kernels` before the cache is sized, and `check_graphs` after the capture.

    Ranks share all that they find, so all replace the same kernels, and all or none replay graphs.
    """

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._is_on = runner.options.self_check
        if self._is_on is None:
            self._is_on = runner.device.type == "cuda" and bool(runner.backend.kernels)
        self._file = Path()
        self._verdict = Verdict()

    def prepare_kernels(self) -> None:
        """Compile the kernels, and put references in the place of those that do not work."""
        if not self._is_on:
            self._runner.warm_up()
            return
        # These are found anew at every start, since the cause may be a passing one, such as a full disk.
        uncompiled = union_of_ranks(self._runner, self._compile())
        self._replace_kernels({op: f"does not compile: {reason}" for op, reason in uncompiled.items()})

        self._file = self._verdict_file(sorted(uncompiled))
        self._agree_on(Verdict.load(self._file))
        self._replace_kernels(self._verdict.faults)
        if not self._verdict.kernels_checked:
            self._check_kernels()
        if self._verdict.faults or self._verdict.graph_fault:
            self._warn("This verdict is kept in %s. Delete that file to check again.", self._file)
        self._drop_faulty_graphs()

    def check_graphs(self) -> None:
        runner = self._runner
        if not self._is_on or runner.options.enforce_eager or self._verdict.graphs_checked:
            return
        available = [size for group, size in runner.kv_cache.sizes.items() if group != "state"]
        steps = self._steps(min([self._count_pages(), *available]))
        for plan in steps.filling_plans():
            run_step(runner, plan)
        fault = find_graph_fault(runner, _checked_plans(steps))
        self._agree_on(replace(self._verdict, graph_fault=fault, graphs_checked=True))
        self._verdict.save(self._file)
        self._drop_faulty_graphs()

    def _compile(self) -> dict[str, str]:
        try:
            self._runner.warm_up()
        except KernelFailure as failure:
            return failure.reasons
        return {}

    def _check_kernels(self) -> None:
        runner = self._runner
        logger.info("Checking the kernels against their references, once for this card and model")
        check = KernelCheck(runner)
        num_pages = self._count_pages()
        try:
            with temporary_cache(runner, num_pages):
                steps = self._steps(num_pages)
                check.run(steps.filling_plans() + _checked_plans(steps))
        except Exception:
            # A bad memory access takes the device with it. The next start then does without that kernel.
            if check.faults:
                Verdict(faults=self._verdict.faults | check.faults).save(self._file)
            for op, fault in check.faults.items():
                logger.error("The kernel of %s %s. Start again, and its reference will run instead.", op, fault)
            raise
        faults = union_of_ranks(runner, check.faults)
        self._verdict = Verdict(faults=self._verdict.faults | faults, kernels_checked=True)
        self._verdict.save(self._file)
        self._replace_kernels(faults)

    def _replace_kernels(self, faults: dict[str, str]) -> None:
        backend = self._runner.backend
        references = {op: partial(run_reference, getattr(ops, op)) for op in faults}
        backend.kernels = {**backend.kernels, **references}
        for op, fault in faults.items():
            self._warn("The kernel of %s %s. Its slower PyTorch reference runs instead.", op, fault)
        if uncapturable := sorted(faults.keys() - self._capturable_references()):
            self._run_eagerly(f"A graph cannot hold the reference of {' or '.join(uncapturable)}")

    def _capturable_references(self) -> set[str]:
        """The ops whose references never wait for the device, so that a graph can hold them."""
        runner = self._runner
        names = {ops.rms_norm.name, ops.add_rms_norm.name, ops.merge_parts.name}
        is_quantized = runner.options.quantization or runner.checkpoint.config.quantization_config
        if not is_quantized:  # Dequantizing may upload a table of values.
            names |= {ops.linear.name, ops.take_rows.name}
        return names

    def _drop_faulty_graphs(self) -> None:
        if self._verdict.graph_fault:
            self._run_eagerly(f"Graphs disagree with eager steps: {self._verdict.graph_fault}")

    def _run_eagerly(self, reason: str) -> None:
        runner = self._runner
        if not runner.options.enforce_eager:
            self._warn("%s. Every step runs eagerly, which is slower.", reason)
            runner.options = replace(runner.options, enforce_eager=True)
            runner.graphs = {}

    def _agree_on(self, verdict: Verdict) -> None:
        self._verdict = Verdict.strictest(of_every_rank(self._runner, verdict, Verdict))

    def _warn(self, message: str, *values: object) -> None:
        if self._runner.mesh.world.rank == 0:
            logger.warning(message, *values)

    def _verdict_file(self, uncompiled: list[str]) -> Path:
        runner = self._runner
        options = runner.options
        key = digest(
            runner.backend.environment(),
            sorted(runner.backend.tile_choices.items()),
            model_shape(runner),
            (runner.max_len, runner.max_seqs, runner.max_tokens, options.speculative_config, options.load_format),
            uncompiled,
        )
        return user_cache("self-check") / f"{key}.json"

    def _count_pages(self) -> int:
        runner = self._runner
        context_pages = -(-min(_CONTEXT, runner.max_len) // runner.rows.page_size)
        own_pages = min(_MOST_OWN_PAGES, runner.max_seqs * runner.rows.max_pages)
        wanted = context_pages + max(own_pages, context_pages)
        affordable = max(_CACHE_BYTES // runner.kv_cache.layout.attention_page_bytes, 3)
        return min(of_every_rank(runner, min(wanted, affordable)))

    def _steps(self, num_pages: int) -> SyntheticSteps:
        return SyntheticSteps(self._runner, num_pages=num_pages, context_tokens=min(_CONTEXT, self._runner.max_len))


def _checked_plans(steps: SyntheticSteps) -> list[Plan]:
    plans = steps.plans(_GREEDY_BATCHES)
    plans += steps.plans(_SAMPLED_BATCHES, EVERY_SAMPLING)
    return plans + steps.drafting_plans(cached=300)
