"""What only the CPU's Gated DeltaNet promises. `tests/ops` compares every back end's with the reference."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from support.backends import cpu_kernels, cpu_targets
from support.reference import load
from support.steps import assert_close

from headrace import ops
from headrace.backends.cpu.target import PLAIN, pick_isa

pytestmark = pytest.mark.slow

HEADS = 3
PUBLISHED = ops.DeltaNetShape(group=2, key_dim=128, value_dim=128, taps=4)
SMALL = ops.DeltaNetShape(group=3, key_dim=16, value_dim=48, taps=3)
OWN_FP32 = f"{pick_isa().name}-float32"


def random_layer(shape, tokens, dtype):
    torch.manual_seed(0)
    widths = [*shape.channel_widths, shape.group * shape.value_dim, shape.group, shape.group]
    inputs = ops.DeltaNetInputs(*torch.randn(tokens, HEADS, sum(widths)).to(dtype).split(widths, 2))
    weights = ops.DeltaNetWeights(
        conv=torch.randn(HEADS, shape.taps, shape.channels) / 2,
        decay_rates=torch.rand(HEADS, shape.group) / 4,
        dt_bias=torch.randn(HEADS, shape.group),
        norm=ops.Norm(torch.randn(shape.value_dim), 1e-6),
    )
    return inputs, weights


def step_of(counts, sources, slots, *, run=1):
    """Each request saves its last token's state in its slot."""
    starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
    saves = torch.full([sum(counts)], -1, dtype=torch.int32)
    saves[starts[1:] - 1] = torch.tensor(slots, dtype=torch.int32)
    decodes = counts.count(1)
    return SimpleNamespace(
        shape=ops.StepShape(tokens=sum(counts), decodes=decodes, prefills=len(counts) - decodes),
        query_starts=starts,
        states=ops.StateSlots(sources=torch.tensor(sources, dtype=torch.int32), saves=saves, run=run),
    )


def new_state(shape):
    return torch.full([3, HEADS, 1, shape.row_width], torch.nan)


@pytest.mark.parametrize("shape", [PUBLISHED, SMALL], ids=["published", "small"])
@pytest.mark.parametrize("target", cpu_targets())
def test_chunks_drafts_neighbours_and_threads_change_no_bit(target, shape):
    kernels = cpu_kernels(target)
    inputs, weights = random_layer(shape, 75, kernels.dtype)

    def run(kernel, state, tokens, step):
        return kernel(ops.DeltaNetInputs(*(each[tokens] for each in inputs)), state, weights, step)

    whole, exact, pieces = (new_state(shape) for _ in range(3))
    prefill = step_of([75], sources=[-1], slots=[0])
    out = run(kernels.gated_delta_net, whole, slice(None), prefill)
    assert_close(out, run(ops.gated_delta_net.reference, exact, slice(None), prefill))
    assert_close(whole[0], exact[0])

    alone = cpu_kernels(target, threads=1).gated_delta_net
    outs = [
        run(alone, pieces, slice(0, 1), step_of([1], sources=[-1], slots=[1])),
        run(alone, pieces, slice(1, 38), step_of([37], sources=[1], slots=[1])),
        run(alone, pieces, slice(38, 41), step_of([1, 1, 1], sources=[1, -1, -1], slots=[1, 0, 2], run=3)),
        run(alone, pieces, slice(40, 74), step_of([1, 33], sources=[-1, 2], slots=[1, 0]))[1:],
        run(alone, pieces, slice(74, 75), step_of([1], sources=[0], slots=[0])),
    ]
    assert torch.equal(torch.cat(outs), out)
    assert torch.equal(pieces[0], whole[0])


@pytest.mark.skipif(pick_isa() is PLAIN, reason="only x86 with AVX2 flushes denormals")
def test_a_state_that_is_no_longer_written_decays_to_zero_and_the_thread_keeps_its_denormals():
    inputs, weights = random_layer(SMALL, 400, torch.float32)
    inputs.k.zero_()
    inputs.a.zero_()
    weights.dt_bias.zero_()
    weights.decay_rates.fill_(0.5)  # Each token keeps 71%, which rounds the least denormal to itself.
    state = torch.ones(1, HEADS, 1, SMALL.row_width)
    cpu_kernels(OWN_FP32, threads=1).gated_delta_net(inputs, state, weights, step_of([400], sources=[0], slots=[0]))
    assert not state[..., : SMALL.history_start].view(torch.int32).bitwise_and(0x7FFFFFFF).any()
    assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) > 0


@pytest.mark.parametrize("family, is_loaded", [("qwen3", False), ("qwen3.5", True)])
def test_the_kernel_is_ready_at_start_only_for_a_model_that_needs_it(tiny, family, is_loaded):
    with load(tiny(family)[0]) as llm:
        libraries = llm.engine.ranks.runner.backend.launcher.wait_for_libraries()
        assert any(library.address("RunDeltaNet") for library in libraries) == is_loaded
