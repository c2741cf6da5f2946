"""The launches in a layer on an H100. At small batches their number sets the speed."""

from pathlib import Path

import pytest
import triton
from support.cards import CARDS, checkpoint_without_data
from support.recorded import launching_with
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.backends.triton.launch import find_hardware
from headrace.messages import Plan
from headrace.parallel import Mesh
from headrace.runner import Runner

SHAPES = Path(__file__).parents[1] / "benchmarks/shapes"


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", CARDS["H100"].driver())
    find_hardware.cache_clear()
    yield
    find_hardware.cache_clear()


class Launches(TorchDispatchMode):
    """The names of our kernels, and of the PyTorch ops that launch one, in order."""

    def __init__(self):
        super().__init__()
        self.names = []

    def launch(self, real_launch, kernel, grid, /, **arguments):
        self.names.append(kernel.__name__)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name == "addmm" and kwargs["out"] is not args[0]:
            self.names.append("copy")  # PyTorch first copies the addend to the output.
        if not op.is_view and "empty" not in name and name != "_unsafe_view":
            self.names.append(name)
        return op(*args, **kwargs or {})


def launches_of_a_layer(shape, counts):
    """Of the second layer, since the first also plans the step's attention."""
    launches = Launches()
    runner = Runner(checkpoint_without_data(SHAPES / shape), Mesh())
    layer = []

    def watched(sublayer):
        def run(residual, step):
            launches.names.clear()
            with launches:
                sublayer(residual, step)
            layer.extend(launches.names)

        return run

    runner.model.sublayers[2:] = map(watched, runner.model.sublayers[2:])
    decodes = counts.count(1)
    plan = Plan(
        rows=list(range(len(counts))),
        starts=[4096 if count == 1 else 0 for count in counts],
        counts=counts,
        last_pages=[0] * len(counts),
        num_decodes=decodes,
        num_tokens=sum(counts),
    )
    with launching_with(launches.launch):
        runner.execute(plan)
    return " ".join(layer)


DECODE = [1]
BATCH = [1] * 16
PREFILL = [4096]

# A layer is its attention, and then its MLP or experts. Names without an underscore are PyTorch's, here cuBLAS.
GQA_DECODE = "_linear _gqa_attention _linear"
GQA_BATCH = f"_add_rms_norm {GQA_DECODE}"
GQA_PREFILL = "_add_rms_norm mm _rotate_and_cache _gqa_attention _merge_splits addmm"
MLA_ATTEND = "_absorbed_attention _merge_splits _head_linear _linear"
MLA_DECODE = f"_linear _absorb_rotate_and_cache {MLA_ATTEND}"
INDEXER = "_rotate_and_cache_index _index_scores _shortlist_keys _choose_slots"
SPARSE_MLA_DECODE = f"_linear _linear _absorb_rotate_and_cache {INDEXER} {MLA_ATTEND}"
EXPERTS_DECODE = "_linear _route _one_token_up _one_token_down"
GROUPED = "_grouped_matmul _grouped_matmul _combine"

LAYERS = [
    ("qwen3-8b", DECODE, GQA_DECODE, "_linear _linear"),
    ("qwen3-8b", BATCH, GQA_BATCH, "_add_rms_norm _linear _linear"),
    ("qwen3-8b", PREFILL, GQA_PREFILL, "_add_rms_norm linear _swiglu addmm"),
    ("qwen3-30b-a3b", DECODE, GQA_DECODE, EXPERTS_DECODE),
    ("qwen3-30b-a3b", BATCH, GQA_BATCH, f"_add_rms_norm _linear _route _group_routes {GROUPED}"),
    ("qwen3-30b-a3b", PREFILL, GQA_PREFILL, f"_add_rms_norm mm _route _count_routes _place_routes {GROUPED}"),
    ("deepseek-v2-lite", DECODE, MLA_DECODE, EXPERTS_DECODE),
    ("deepseek-v3.2-slice", DECODE, SPARSE_MLA_DECODE, EXPERTS_DECODE),
]


@pytest.mark.parametrize(
    "shape, counts, attention, mlp", LAYERS, ids=[f"{shape}-{sum(counts)}" for shape, counts, *_ in LAYERS]
)
def test_a_layer_takes_these_launches(shape, counts, attention, mlp):
    assert launches_of_a_layer(shape, counts) == f"{attention} {mlp}"
