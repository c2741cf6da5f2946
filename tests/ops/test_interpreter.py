"""The strict interpreter catches a planted fault of each kind, and passes the same kernel without it."""

import pytest
import torch
import triton
import triton.language as tl
from support.interpreter import KernelFault
from support.steps import assert_close

from headrace.backends.triton.launch import launch, wait_for_inputs

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs no interpreter")

PROGRAMS = 8


def run(function, programs=1, **arguments):
    # Declared here, since Triton picks the interpreter as a kernel is declared.
    launch(triton.jit(function), (programs,), **arguments)


def _sum_of_parts(x, weight, parts, arrivals, out, FAULT: tl.constexpr, PDL: tl.constexpr):
    """The dot product of 8 rows of 12 values, each with `weight`. The last program to finish adds them up."""
    program = tl.program_id(0)
    lane = tl.arange(0, 16)
    weights = tl.load(weight + lane, lane < 12, other=0.0)
    if FAULT == "early load":
        tl.load(x)
    if FAULT == "early store":
        tl.store(weight, 0.0)
    if FAULT == "early exit":
        return
    wait_for_inputs(PDL)
    if FAULT == "misaligned":
        tl.load((x.to(tl.pointer_type(tl.int8)) + 1).to(x.dtype))
    live = lane < (13 if FAULT == "long mask" else 12)
    values = tl.load(x + program * 12 + lane, live, other=None if FAULT == "no other" else 0.0)
    if FAULT == "one address":
        tl.store(parts + program + 0 * lane, values)
    if FAULT == "stored twice":
        tl.store(parts + program, 0.0)
    if FAULT == "read back":
        tl.store(x + program * 12 + lane, values, live)
    if FAULT != "part left out" or program > 0:
        tl.store(parts + (0 if FAULT == "one part" else program), tl.sum(values * weights))
    if FAULT != "no barrier":
        tl.debug_barrier()
    order: tl.constexpr = "relaxed" if FAULT == "relaxed" else "acq_rel"
    is_last = tl.atomic_add(arrivals, 1, sem=order, scope="cta" if FAULT == "narrow scope" else "gpu") == 7
    if is_last:
        tl.store(arrivals, 0)
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))


def sum_of_parts(fault):
    x = torch.randn(PROGRAMS, 12)
    weight = torch.randn(12)
    out = torch.empty(1)
    arrivals = torch.zeros(1, dtype=torch.int32)
    parts = x.new_empty(PROGRAMS)
    run(_sum_of_parts, PROGRAMS, x=x, weight=weight, parts=parts, arrivals=arrivals, out=out, FAULT=fault)
    return out, (x @ weight).sum(0, keepdim=True)


def test_the_kernel_without_a_fault_passes():
    assert_close(*sum_of_parts(None))


@pytest.mark.parametrize(
    "fault, message",
    [
        ("early load", "load before the wait"),
        ("early store", "store before the wait"),
        ("early exit", "ends before the wait"),
        ("long mask", "load out of bounds"),
        ("misaligned", "misaligned load"),
        ("one address", "race between the lanes"),
        ("stored twice", "race within a program: store .* store"),
        ("read back", "race within a program: load .* store"),
        ("no barrier", "race .*: store .* load"),
        ("relaxed", "race between programs"),
        ("narrow scope", "race between programs"),
        ("one part", "race between programs: store .* store"),
    ],
)
def test_a_fault_that_leaves_the_answer_to_chance_is_raised(fault, message):
    with pytest.raises(KernelFault, match=message):
        sum_of_parts(fault)


@pytest.mark.parametrize("fault", ["no other", "part left out"])
def test_an_undefined_value_poisons_the_answer(fault):
    out, _ = sum_of_parts(fault)
    assert out.isnan()


def _note_arrival(arrivals, order, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    tl.store(order + tl.atomic_add(arrivals, 1), tl.program_id(0))


def test_programs_run_in_shuffled_order():
    order = torch.empty(PROGRAMS, dtype=torch.int32)
    run(_note_arrival, PROGRAMS, arrivals=torch.zeros(1, dtype=torch.int32), order=order)
    assert order.tolist() != sorted(order.tolist()) == list(range(PROGRAMS))


def _round_and_square(x, rounded, squares, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    lane = tl.arange(0, 4096)
    narrow = tl.load(x + lane).to(rounded.dtype.element_ty)
    tl.store(rounded + lane, narrow)
    narrow = narrow.to(tl.bfloat16)
    tl.store(squares + lane, narrow * narrow)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_floats_round_as_torch_does(dtype):
    x = (torch.randn(4096) * torch.logspace(-4, 2, 4096)).clamp(-448, 448)
    x[:1024] = torch.arange(-512, 512) * 0.75  # Many of these are ties.
    rounded = torch.empty(4096, dtype=dtype)
    squares = torch.empty(4096, dtype=torch.bfloat16)
    run(_round_and_square, x=x, rounded=rounded, squares=squares)
    assert torch.equal(rounded.float(), x.to(dtype).float())
    assert torch.equal(squares, x.to(dtype).bfloat16().square())


def _square_matrix(x, out, PRECISION: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at), input_precision=PRECISION))


def test_a_product_of_fp32_that_is_left_to_tf32_misses_the_tolerance():
    x = torch.randn(16, 16)
    out = torch.empty(16, 16)
    run(_square_matrix, x=x, out=out, PRECISION="ieee")
    assert_close(out, x @ x)
    run(_square_matrix, x=x, out=out, PRECISION=None)
    with pytest.raises(AssertionError):
        assert_close(out, x @ x)


def test_a_small_row_is_held_to_its_own_size():
    expected = (torch.randn(2, 128) * torch.tensor([[1.0], [0.03]])).bfloat16()
    with pytest.raises(AssertionError):
        assert_close(expected * torch.tensor([[1.0], [1.05]]).bfloat16(), expected)
