"""In 12 bits every weight keeps its value, and every product its bits."""

import pytest
import torch
from support.backends import cpu_kernels, cpu_targets
from support.reference import greedy, load, random_prompts

from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.target import Target, pick_isa
from headrace.backends.cpu.twelve_bits import BITS_VARIABLE
from headrace.backends.cpu.weights import PanelMatrix

TARGETS = [name for name in cpu_targets() if Target.parse(name).reads_twelve_bits]
OWN_TARGET = Target(pick_isa(), torch.bfloat16)
EVERY_VALUE = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name != OWN_TARGET.name)) for name in TARGETS])
def kernels(request):
    torch.manual_seed(0)
    return cpu_kernels(request.param)


def bits(tensor):
    return tensor.view(torch.int16)


def normal(*shape):
    return (torch.randn(shape) * 0.02).bfloat16()


def sprinkled(weight, values):
    """With these values in random places, and in the first and the last."""
    places = torch.randperm(weight.numel())[: len(values)]
    places[:2] = torch.tensor([0, weight.numel() - 1])
    weight.view(-1)[places] = torch.as_tensor(values, dtype=weight.dtype)
    return weight


WEIGHTS = {
    "normal": lambda: normal(192, 520),
    "zeros": lambda: torch.zeros(192, 520, dtype=torch.bfloat16),
    "pruned": lambda: normal(192, 520) * (torch.rand(192, 520) < 0.5),
    "subnormal": lambda: sprinkled(normal(192, 520), [1e-39, -1e-40, 9e-41, 0.0, -0.0] * 20),
    "all subnormal": lambda: (torch.randn(192, 520) * 1e-39).bfloat16(),
    "infinite": lambda: sprinkled(normal(192, 520), [torch.inf, -torch.inf, 3e38, -3e38, torch.nan]),
    "heavy tails": lambda: (torch.distributions.StudentT(2).sample((192, 520)) * 0.02).bfloat16(),
    "small rows": lambda: normal(192, 520) * torch.where(torch.arange(192) % 64 == 9, 2.0**-4, 1).bfloat16()[:, None],
    "an awkward shape": lambda: sprinkled(normal(130, 301), [50.0, 1e-12, -7e4]),
}


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("gated", [False, True])
def test_weights_and_products_keep_every_bit(kernels, kind, gated):
    weight = WEIGHTS[kind]()
    coded = kernels.pack(weight, gated)
    plain = PanelMatrix.pack(weight, Arena(), gated=gated)
    assert coded.coding and coded.strips.nbytes == plain.strips.nbytes * 3 // 4
    assert torch.equal(bits(coded.unpack()), bits(weight))
    x = torch.randn(125, weight.shape[1]).bfloat16()
    expected = kernels.linear(x, plain, gated=gated).nan_to_num(nan=0.5)
    for tokens in (1, 2, 3, 4, 5, 11, 125):
        actual = kernels.linear(x[:tokens], coded, gated=gated).nan_to_num(nan=0.5)
        assert torch.equal(bits(actual), bits(expected[:tokens]))


def test_every_value_survives_as_an_outlier_and_in_a_table(kernels):
    rare = sprinkled(normal(64, 2**14), EVERY_VALUE[::31])
    common = EVERY_VALUE.view(16 * 64, 64)  # Each panel has 16 high bytes.
    for weight in (rare, common):
        coded = kernels.pack(weight)
        rows = kernels.take_rows(coded, torch.arange(len(weight), dtype=torch.int32))
        assert coded.coding and torch.equal(bits(rows), bits(weight))


def test_parts_of_a_stack_and_of_a_matrix_keep_their_outliers(kernels):
    stack = sprinkled(normal(3, 130, 72), [1e9] * 30)
    coded = kernels.pack(stack)
    assert coded.coding and torch.equal(coded.unpack(), stack)
    assert torch.equal(coded[2].unpack(), stack[2])
    assert torch.equal(coded[1][:70].unpack(), stack[1, :70])


def test_a_matrix_that_would_not_gain_stays_as_it_is(kernels):
    weight = (torch.randn(128, 256) * 2.0 ** torch.randint(-30, 30, (128, 256))).bfloat16()
    packed = kernels.pack(weight)
    assert packed.coding is None and torch.equal(packed.unpack(), weight)


@pytest.mark.skipif(not OWN_TARGET.reads_twelve_bits, reason="this machine keeps weights in 16 bits")
def test_it_is_the_default_and_changes_no_logprob(tiny, monkeypatch):
    def run():
        with load(tiny("deepseek-v3")[0], dtype="bfloat16") as llm:
            (output,) = llm.generate(random_prompts(30), greedy(logprobs=3))
            experts = llm.engine.ranks.runner.model.sublayers[-1].weights
        return output.outputs[0].logprobs, experts.gate_up.coding is not None

    logprobs, is_coded = run()
    assert is_coded
    monkeypatch.setenv(BITS_VARIABLE, "16")
    assert run() == (logprobs, False)
    monkeypatch.setenv(BITS_VARIABLE, "8")
    with pytest.raises(ValueError, match="HEADRACE_CPU_WEIGHT_BITS must be 12 or 16, not '8'"):
        run()
