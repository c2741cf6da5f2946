"""Times whole steps with each candidate of the tile tables, and saves the winners that agree with the references.

Whole steps are timed, because a kernel that is run again and again on its own finds its weights in the L2 cache.
Every rank runs the same trials, and all go by the slowest rank's times.
"""

import statistics
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from headrace.backends import Graphs, Work
from headrace.backends.base import KernelFailure
from headrace.errors import UserError
from headrace.messages import Plan
from headrace.runner.agreement import of_every_rank, union_of_ranks
from headrace.runner.cache_allocation import temporary_cache
from headrace.runner.profile import CacheProfile
from headrace.runner.self_check.kernels import KernelCheck
from headrace.runner.synthetic import Entry, SyntheticSteps, run_step
from headrace.runner.tile_tables import TileTable, save_table

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

_CONTEXT = 65_536  # tokens, so that the requests of a step share no keys
_BATCHES = (
    [Entry(cached=256, new=1)],
    [Entry(cached=1024, new=1)] * 8,
    [Entry(cached=1024, new=1)] * 32,
    [Entry(cached=1024, new=1)] * 64,
    [Entry(cached=32_000, new=1)],
    [Entry(cached=0, new=512)],
    [Entry(cached=0, new=8192)],
    [Entry(cached=32_000, new=256)],
)
_LEAST_GAIN = 0.005  # A smaller one may be noise.
_ROUNDS = 3
_ROUND_SECONDS = 0.03
_MOST_SECONDS = 0.3  # for one option on one step, unless a single run takes longer


class _TileEntry(NamedTuple):
    """An entry of a tile table."""

    options: list[str]  # the default first
    plans: list[Plan]  # that read it


def tune(runner: "Runner") -> None:
    """Save a table for this card and model. The runner keeps the default tiles."""
    if not runner.backend.has_tile_tables:
        raise UserError(f"only the GPU's kernels have tiles to tune, and this engine runs {runner.backend.name}")
    context_tokens = min(_CONTEXT, runner.max_seqs * runner.max_len)
    num_pages = _count_pages(runner, context_tokens)
    with temporary_cache(runner, num_pages):
        steps = SyntheticSteps(runner, num_pages=num_pages, context_tokens=context_tokens)
        for plan in steps.filling_plans():
            run_step(runner, plan)
        table = _Tuner(runner, steps.plans(_BATCHES)).run()
    if runner.mesh.world.rank == 0:
        try:
            file = save_table(runner, table)
        except OSError as error:
            raise UserError(f"cannot save the tile table; set XDG_CACHE_HOME to a folder for it: {error}") from error
        _say(runner, f"Saved {len(table.choices)} changes from the defaults in {file}")


class _Tuner:
    def __init__(self, runner: "Runner", plans: list[Plan]) -> None:
        self._runner = runner
        self._plans = plans

    def run(self) -> TileTable:
        runner = self._runner
        table = TileTable({}, model=runner.options.model, environment=runner.backend.environment())
        entries = self._find_entries()
        self._drop_uncompiled(entries)
        winners = {}
        for name, entry in entries.items():
            times = self._time_options(name, entry)
            table.milliseconds[name] = times
            means = {option: statistics.geometric_mean(by_step.values()) for option, by_step in times.items()}
            best = min(means, key=means.__getitem__)
            gain = 1 - means[best] / means[entry.options[0]]
            if gain >= _LEAST_GAIN:
                winners[name] = best
                _say(runner, f"{name}: {best} takes {gain:.1%} off the steps that use it")
            else:
                _say(runner, f"{name}: the default stays")
        table.choices = self._keep_right(winners, entries)
        return table

    def _find_entries(self) -> dict[str, _TileEntry]:
        """The entries that the steps read, and that have candidates."""
        from headrace.backends.triton.tiles.tunable import watching_entries  # Other back ends do without Triton.

        entries: dict[str, _TileEntry] = {}
        for plan in self._plans:
            with self._trying({}, self._uncaptured(plan)), watching_entries() as read:
                run_step(self._runner, plan)
            found = {each.name: list(dict.fromkeys([repr(each.default), *each.options])) for each in read}
            for name, options in union_of_ranks(self._runner, found).items():
                if len(options) > 1:
                    entries.setdefault(name, _TileEntry(options, plans=[])).plans.append(plan)
        return entries

    def _drop_uncompiled(self, entries: dict[str, _TileEntry]) -> None:
        """Compile every candidate at once, and only if that fails, find out which are to blame."""
        trials = [(name, option) for name, entry in entries.items() for option in entry.options[1:]]
        if not self._compile(trials, entries):
            return
        for name, option in trials:
            if reasons := self._compile([(name, option)], entries):
                entries[name].options.remove(option)
                _say(self._runner, f"{name}: {option} does not compile: {'; '.join(reasons.values())}")

    def _compile(self, trials: list[tuple[str, str]], entries: dict[str, _TileEntry]) -> dict[str, str]:
        runner = self._runner

        def dry_run() -> None:
            for name, option in trials:
                for plan in entries[name].plans:
                    with self._trying({name: option}, self._uncaptured(plan)):
                        runner.execute(plan).sample()

        reasons = {}
        try:
            with runner.backend.activate():
                runner.backend.warm_up(dry_run)
        except KernelFailure as failure:
            reasons = failure.reasons
        return union_of_ranks(runner, reasons)

    def _time_options(self, name: str, entry: _TileEntry) -> dict[str, dict[str, float]]:
        """Milliseconds by option and step. Options take turns, so that a drifting clock rate favours none."""
        times: dict[str, dict[str, float]] = {option: {} for option in entry.options}
        for plan in entry.plans:
            graphs = {option: self._capture({name: option}, plan) for option in entry.options}
            first_runs = {option: self._time({name: option}, graphs[option], plan, 1) for option in entry.options}
            seconds = min(first_runs.values())
            repeats = max(round(_ROUND_SECONDS / seconds), 1)
            # The requests are in their rows now.
            again = replace(plan, new_requests=[])
            runs = {option: [first] for option, first in first_runs.items()}
            for _ in range(min(_ROUNDS, round(_MOST_SECONDS / seconds))):
                for option in entry.options:
                    runs[option].append(self._time({name: option}, graphs[option], again, repeats))
            for option in entry.options:
                times[option][_describe(plan)] = round(1000 * min(runs[option]), 4)
        return times

    def _time(self, choices: dict[str, str], graphs: Graphs, plan: Plan, repeats: int) -> float:
        """Seconds for one step."""
        runner = self._runner
        with self._trying(choices, graphs):
            runner.synchronize()
            started = perf_counter()
            for _ in range(repeats):
                runner.execute(plan).sample()
            runner.synchronize()
            seconds = (perf_counter() - started) / repeats
        return max(of_every_rank(runner, seconds))

    def _keep_right(self, winners: dict[str, str], entries: dict[str, _TileEntry]) -> dict[str, str]:
        """Check the winners together, and only if that fails, add them one at a time."""
        if not winners or not self._find_faults(winners, self._plans):
            return winners
        kept: dict[str, str] = {}
        for name, option in winners.items():
            if faults := self._find_faults(kept | {name: option}, entries[name].plans):
                for op, fault in faults.items():
                    _say(self._runner, f"{name}: {option} is dropped, since with it the kernel of {op} {fault}")
            else:
                kept[name] = option
        return kept

    def _find_faults(self, choices: dict[str, str], plans: list[Plan]) -> dict[str, str]:
        check = KernelCheck(self._runner)
        with self._trying(choices, graphs={}):
            check.run(plans)
        return union_of_ranks(self._runner, check.faults)

    def _capture(self, choices: dict[str, str], plan: Plan) -> Graphs:
        backend = self._runner.backend
        with self._trying(choices, graphs={}), backend.activate():
            work = self._uncaptured(plan)
            return backend.capture(work) if work else {}

    def _uncaptured(self, plan: Plan) -> dict[object, Work]:
        """What the graphs of this step would hold, to be run eagerly."""
        runner = self._runner
        if runner.options.enforce_eager:
            return {}
        keys = [runner.buckets.fit_forward(plan.batch_size, plan.drafting), runner.buckets.fit_sampling(plan)]
        with runner.backend.activate():
            return runner.graph_work(key for key in keys if key)

    @contextmanager
    def _trying(self, choices: Mapping[str, str], graphs: Graphs) -> Iterator[None]:
        runner = self._runner
        runner.backend.tile_choices = choices
        runner.graphs = graphs
        try:
            yield
        finally:
            runner.backend.tile_choices = {}
            runner.graphs = {}


def _count_pages(runner: "Runner", context_tokens: int) -> int:
    """Half as many again as the context takes, within half of the cache that the engine would get."""
    wanted = 3 * -(-context_tokens // runner.rows.page_size) // 2 + 1
    available = runner.options.num_gpu_blocks_override
    if not available:
        with runner.backend.activate():
            profile = CacheProfile(runner)
            room_bytes = runner.backend.platform.count_cache_pages(profile) * profile.page_bytes
        available = max(room_bytes // runner.kv_cache.layout.attention_page_bytes // 2, 1)
    return min(of_every_rank(runner, min(wanted, available)))


def _describe(plan: Plan) -> str:
    return f"{len(plan.rows)} x {plan.counts[0]} new after {plan.starts[0]} cached"


def _say(runner: "Runner", line: str) -> None:
    """Ranks are processes of their own, in which the log shows only warnings."""
    if runner.mesh.world.rank == 0:
        print(line, file=sys.stderr, flush=True)
