"""Replays graphs beside the same steps run eagerly."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from headrace.backends import Graphs
from headrace.messages import Plan
from headrace.runner.self_check.rounding import relative_errors
from headrace.runner.synthetic import run_step

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

# Both runs launch the same kernels, and usually agree to the bit. But a collective may sum in another order, and a
# whole model magnifies that. A graph that reads or writes the wrong memory is off by 100% or more.
_TOLERANCE = 0.25


def find_graph_fault(runner: "Runner", plans: Iterable[Plan]) -> str | None:
    """What is wrong with the runner's graphs, or None. All the plans run, so that ranks stay in step."""
    graphs = runner.graphs
    with runner.backend.activate():
        uncaptured = runner.graph_work(runner.buckets.keys())
    faults = []
    for plan in plans:
        # The graph goes first. Otherwise one that wrote nothing would leave the right values in place.
        logits, tokens = _run(runner, plan, graphs)
        eager_logits, eager_tokens = _run(runner, plan, uncaptured)
        runner.graphs = graphs
        error = float(relative_errors(logits, eager_logits).median())
        is_redrawn = (logits == eager_logits).all(1) & (tokens != eager_tokens)
        step = f"a step of {plan.num_tokens} tokens"
        if error > _TOLERANCE:
            faults.append(f"the logits of {step} are off by {error:.0%}")
        elif is_redrawn.float().mean() > _TOLERANCE:
            faults.append(f"{step} draws other tokens from the same logits")
    return next(iter(faults), None)


def _run(runner: "Runner", plan: Plan, graphs: Graphs) -> tuple[Tensor, Tensor]:
    runner.graphs = graphs
    tokens = run_step(runner, plan).tokens
    return runner.latest_logits(len(tokens)).clone(), torch.tensor(tokens, device=runner.device)
