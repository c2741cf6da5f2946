"""Gated DeltaNet's kernels against its reference."""

from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from support import exhaustive
from support.steps import DEVICE, assert_close, randn
from support.tuning_candidates import results_of_every_candidate

from headrace import ops
from headrace.backends.triton.backend import KERNELS

SMALL = ops.DeltaNetShape(group=2, key_dim=16, value_dim=32, taps=4)
ODD = ops.DeltaNetShape(group=3, key_dim=20, value_dim=12, taps=3)
PUBLISHED = ops.DeltaNetShape(group=1, key_dim=128, value_dim=128, taps=4)
SLOTS = 16
FILLED_SLOTS = 6  # The others hold NaN.


class Request(NamedTuple):
    tokens: int
    source: int
    saves: dict[int, int]  # slots, by the token's place in the request


MIXED = [
    Request(1, source=0, saves={0: 0}),
    Request(1, source=-1, saves={0: 6}),
    Request(1, source=1, saves={0: 7}),  # shares its source with the next
    Request(2, source=1, saves={0: 8, 1: 9}),
    Request(70, source=2, saves={0: 10, 20: 11, 63: 12, 69: 2}),
    Request(5, source=-1, saves={4: 13}),
]
# Two runs of three. In the first, the very first token overwrites the history that the others still need.
DRAFTS = [
    Request(1, source=source, saves={0: slot}) for source, slot in [(0, 0), (5, 6), (5, 7), (1, 8), (5, 9), (5, 1)]
]


def step_of(requests, *, run=1, padded=False):
    """Padded, it is what a graph sees."""

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)

    counts = [request.tokens for request in requests]
    decodes = counts.count(1)
    shape = ops.StepShape(tokens=sum(counts), decodes=decodes, prefills=len(counts) - decodes)
    if padded:
        shape = ops.StepShape(shape.tokens + 3, shape.decodes + 3, shape.prefills and shape.prefills + 2)
    no_requests = [0] * (shape.requests - len(counts))
    saves = [request.saves.get(token, -1) for request in requests for token in range(request.tokens)]
    query_starts = ints(accumulate([0, *counts, *no_requests]))
    unused = ints([0] * shape.tokens)
    step = ops.Step(
        shape,
        tokens=unused,
        positions=unused,
        slots=unused,
        query_starts=query_starts,
        last_tokens=query_starts[1:] - 1,
        lengths=ints(counts + no_requests),
        page_table=unused[None],
        starts=[],
        counts=[],
    )
    step.states = ops.StateSlots(
        sources=ints([request.source for request in requests] + [-1] * len(no_requests)),
        saves=ints(saves + [-1] * (shape.tokens - len(saves))),
        run=run,
    )
    return step


class Case:
    """Random inputs and weights, with decays slow enough that a state's error lasts."""

    def __init__(self, shape, step, dtype, *, key_heads=2, interleaved=False):
        tokens = step.shape.tokens
        self.shape = shape
        self.step = step
        self.real_tokens = int(step.query_starts[-1])
        qkvz = randn(tokens, key_heads * (shape.channels + shape.group * shape.value_dim), dtype=dtype)
        ba = randn(tokens, key_heads * 2 * shape.group, dtype=dtype)
        qkvz[self.real_tokens :] = torch.nan
        ba[self.real_tokens :] = torch.nan
        self.inputs = ops.DeltaNetInputs.split(qkvz, ba, shape, interleaved=interleaved)
        self.weights = ops.DeltaNetWeights(
            conv=randn(key_heads, shape.taps, shape.channels, scale=0.5),
            decay_rates=randn(key_heads, shape.group).exp() / 50,
            dt_bias=randn(key_heads, shape.group),
            norm=ops.Norm(1 + randn(shape.value_dim, scale=0.2), 1e-6),
        )
        self.memory = torch.full((SLOTS, key_heads, 3, shape.row_width), torch.nan, device=DEVICE)
        self.memory[:FILLED_SLOTS, :, 1] = randn(FILLED_SLOTS, key_heads, shape.row_width, scale=0.3)

    def run(self, op):
        """The outputs, and the memory of three layers, of which the op was given the middle one."""
        memory = self.memory.clone()
        out = op(self.inputs, memory[:, :, 1:2], self.weights, self.step)
        return out[: self.real_tokens], memory

    def check(self, out, memory):
        expected, expected_memory = self.run(ops.gated_delta_net.reference)
        assert_close(out, expected)
        assert torch.equal(memory.isnan(), expected_memory.isnan())
        is_saved = torch.isin(torch.arange(SLOTS, device=DEVICE), self.step.states.saves)
        assert torch.equal(memory[~is_saved].nan_to_num(), self.memory[~is_saved].nan_to_num())
        rows, expected_rows = (each[is_saved, :, 1] for each in (memory, expected_memory))
        end = self.shape.history_start
        assert_close(rows[..., :end].to(out.dtype), expected_rows[..., :end].to(out.dtype))
        assert torch.equal(rows[..., end:], expected_rows[..., end:])


def test_decodes_and_prefills_in_a_padded_step_save_at_any_token(kernels):
    case = Case(SMALL, step_of(MIXED, padded=True), kernels.dtype)
    case.check(*case.run(kernels.gated_delta_net))


def test_a_run_of_drafts_is_one_sequence(kernels):
    case = Case(SMALL, step_of(DRAFTS, run=3, padded=True), kernels.dtype, interleaved=True)
    case.check(*case.run(kernels.gated_delta_net))


@pytest.mark.parametrize("shape", [ODD, PUBLISHED], ids=["odd", "published"])
def test_other_sizes_and_interleaved_projections(kernels_in, shape):
    kernels = kernels_in(torch.bfloat16)
    step = step_of([Request(1, source=0, saves={0: 0}), Request(19, source=1, saves={0: 1, 18: 6})])
    case = Case(shape, step, kernels.dtype, interleaved=True)
    case.check(*case.run(kernels.gated_delta_net))


def test_a_later_layer_of_the_step_reuses_what_the_first_derived(kernels_in):
    kernels = kernels_in(torch.float32)
    case = Case(ODD, step_of([MIXED[0], MIXED[3]]), kernels.dtype, key_heads=1)
    case.run(kernels.gated_delta_net)
    case.check(*case.run(kernels.gated_delta_net))


@pytest.mark.parametrize("b", [0.0, 8.0])
def test_a_key_that_repeats_and_never_decays(kernels_in, b):
    kernels = kernels_in(torch.bfloat16)
    case = Case(SMALL, step_of([Request(128, source=-1, saves={127: 0})]), kernels.dtype, key_heads=1)
    for part in (case.inputs.q, case.inputs.k, case.inputs.v):
        part[1:] = part[0].clone()
    case.inputs.b.fill_(b)
    case.inputs.a.fill_(-30)
    case.check(*case.run(kernels.gated_delta_net))


def test_tokens_that_wipe_the_state_leave_later_decays_precise(kernels):
    step = step_of([Request(1, source=0, saves={0: 0}), Request(40, source=1, saves={9: 6, 39: 1})])
    case = Case(SMALL, step, kernels.dtype, key_heads=1)
    case.weights.decay_rates.fill_(50)
    case.inputs.a.fill_(-7)
    case.inputs.a[:16:3] = 2000
    case.check(*case.run(kernels.gated_delta_net))


@pytest.mark.parametrize("tokens", [exhaustive(600)])
def test_a_save_far_into_a_long_prefill(kernels_in, tokens):
    kernels = kernels_in(torch.float32)
    step = step_of([Request(tokens, source=0, saves={299: 6, tokens - 1: 0})])
    case = Case(SMALL, step, kernels.dtype, key_heads=1)
    case.check(*case.run(kernels.gated_delta_net))


def test_every_tile_that_tuning_may_choose():
    case = Case(SMALL._replace(group=1, value_dim=40), step_of([MIXED[4]]), torch.bfloat16, key_heads=1)
    for result in results_of_every_candidate(lambda: case.run(KERNELS["gated_delta_net"])):
        case.check(*result)


def test_the_reference_resumes_from_a_saved_state_as_if_it_had_not_stopped():
    whole = Case(SMALL, step_of([Request(9, source=-1, saves={1: 0, 8: 1})]), torch.float32)
    expected, memory = whole.run(ops.gated_delta_net.reference)
    rest = ops.DeltaNetInputs(*(part[2:] for part in whole.inputs))
    step = step_of([Request(7, source=0, saves={6: 2})])
    assert_close(ops.gated_delta_net.reference(rest, memory[:, :, 1:2], whole.weights, step), expected[2:])
    assert_close(memory[2, :, 1], memory[1, :, 1])
