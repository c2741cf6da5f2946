"""One layer of experts against transformers', in each stored layout. Its ranks' outputs are summed here."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support.gpt_oss import MXFP4, as_mxfp4
from transformers import GptOssConfig, MixtralConfig, Qwen3NextConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextSparseMoeBlock

from headrace import ops
from headrace.backends import Backend, Place
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.layers.expert_layouts import INTERLEAVED, NUMBERED
from headrace.layers.experts import Experts
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.models.sources import open_weights
from headrace.parallel.unconnected import unconnected_mesh
from headrace.parallel_config import ParallelConfig
from headrace.quantization import choose_format

HIDDEN = 64
EXPERTS = 5
GATING = ops.Gating(top_k=2, renormalize=True)
SIZES = {"hidden_size": HIDDEN, "num_experts_per_tok": 2, "experts_implementation": "eager"}
LAYOUTS = [ParallelConfig(), ParallelConfig(tp=3), ParallelConfig(tp=2, expert_parallel=True)]
NO_STEP = SimpleNamespace(peer_tokens=0)  # The layer and the references read nothing else of a step.


def randomized(block):
    torch.manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.normal_(0, 0.2)
    return block


def save(folder, tensors, quantization_config=None):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"], 1)
    config = sizes | {"model_type": "llama", "num_attention_heads": 1, "quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"mlp.{name}": tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def one_by_one(tensors, gate, up, down):
    """The same tensors, with three for each expert in place of the two stacks."""
    tensors = dict(tensors)
    gates, ups = tensors.pop("experts.gate_up_proj").chunk(2, dim=1)
    for name, stack in (gate, gates), (up, ups), (down, tensors.pop("experts.down_proj")):
        tensors |= {f"experts.{expert}.{name}.weight": matrix for expert, matrix in enumerate(stack)}
    return tensors


def ranks_weights(folder, layout, **options):
    checkpoint = Checkpoint(EngineConfig(model=str(folder), **options))
    backend = Backend(Place(torch.device("cpu")), torch.float32)
    reader = choose_format(checkpoint)(open_weights(checkpoint, backend.device), backend)
    for rank in range(layout.world_size):
        mesh = unconnected_mesh(layout, rank)
        yield Weights(format=reader, backend=backend, mesh=mesh, fp8_cache=False, on_layer_loaded=None, prefix="mlp.")


def error_of(layers, block, layout):
    """Of the sum of the ranks' outputs, relative to transformers' output."""
    x = torch.randn(9, HIDDEN)
    norm = ops.Norm(torch.ones(HIDDEN), 1e-6)
    total = torch.zeros_like(x)
    for rank, layer in enumerate(layers):
        residual = Residual(x, [norm, norm], scale=1.0, tp=unconnected_mesh(layout, rank).tp)
        layer(residual, NO_STEP)
        total += residual.total - x
    with torch.no_grad():
        expected = block(ops.rms_norm(x, norm)[None])[0].reshape(x.shape)
    return (total - expected).norm() / expected.norm()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_mixtrals_names(tmp_path, layout):
    block = randomized(MixtralSparseMoeBlock(MixtralConfig(**SIZES, num_local_experts=EXPERTS, intermediate_size=20)))
    save(tmp_path, one_by_one(block.state_dict(), "w1", "w3", "w2"))
    router = block.gate.weight.data
    layers = [Experts(each, router, GATING, width=20, layout=NUMBERED) for each in ranks_weights(tmp_path, layout)]
    assert error_of(layers, block, layout) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("shared_width, shared, is_fused", [(20, 1, True), (40, 2, False), (28, 0, True)])
def test_a_gated_shared_expert_joins_the_others_if_its_width_allows(tmp_path, layout, shared_width, shared, is_fused):
    config = Qwen3NextConfig(
        **SIZES, num_experts=EXPERTS, moe_intermediate_size=20, shared_expert_intermediate_size=shared_width
    )
    block = randomized(Qwen3NextSparseMoeBlock(config))
    tensors = block.state_dict()
    save(tmp_path, tensors if is_fused else one_by_one(tensors, "gate_proj", "up_proj", "down_proj"))
    layers = [
        Experts(weights, block.gate.weight.data, GATING, width=20, gated_shared_width=shared_width)
        for weights in ranks_weights(tmp_path, layout)
    ]
    assert layers[0].gating.shared == shared
    assert error_of(layers, block, layout) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("quantized", [("experts.",), ("experts.", "shared_expert.down_proj")])
def test_a_gated_shared_expert_that_alone_is_not_all_quantized(tmp_path, layout, quantized):
    config = Qwen3NextConfig(**SIZES, num_experts=EXPERTS, moe_intermediate_size=20, shared_expert_intermediate_size=20)
    block = randomized(Qwen3NextSparseMoeBlock(config))
    for stack in [*block.experts.state_dict().values(), block.shared_expert.down_proj.weight.data]:
        stack.copy_(stack.to(ops.FP8))
    tensors = one_by_one(block.state_dict(), "gate_proj", "up_proj", "down_proj")
    for name in [name for name in tensors if name.startswith(quantized)]:
        tensors |= {name: (2 * tensors[name]).to(ops.FP8), f"{name}_scale_inv": torch.tensor(0.5)}
    save(tmp_path, tensors, {"quant_method": "fp8"})
    layers = [
        Experts(weights, block.gate.weight.data, GATING, width=20, gated_shared_width=20)
        for weights in ranks_weights(tmp_path, layout)
    ]
    assert layers[0].weights.down.values.dtype == ops.FP8
    assert error_of(layers, block, layout) < 1e-5


def test_experts_without_a_width_are_refused(tmp_path):
    save(tmp_path, {"gate.weight": torch.zeros(EXPERTS, HIDDEN)})
    (weights,) = ranks_weights(tmp_path, ParallelConfig())
    with pytest.raises(UserError, match="moe_intermediate_size"):
        Experts(weights, torch.zeros(EXPERTS, HIDDEN), GATING, width=0)


def gpt_oss_block(width):
    config = GptOssConfig(**SIZES, num_local_experts=EXPERTS, intermediate_size=width, swiglu_limit=1.5)
    return randomized(GptOssMLP(config))


def gpt_oss_layers(folder, block, layout, **options):
    return [
        Experts(
            weights,
            block.router.weight.data,
            GATING._replace(logit_bias=block.router.bias.data),
            width=block.experts.intermediate_size,
            layout=INTERLEAVED,
            activation=ops.Activation(slope=1.702, limit=1.5, up_offset=1.0),
        )
        for weights in ranks_weights(folder, layout, **options)
    ]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("quantization, tolerance", [(None, 1e-5), ("int8", 0.02), ("fp8", 0.1)])
def test_transposed_and_interleaved_experts_with_biases(tmp_path, layout, quantization, tolerance):
    block = gpt_oss_block(width=88)
    save(tmp_path, block.state_dict())
    layers = gpt_oss_layers(tmp_path, block, layout, quantization=quantization)
    assert isinstance(layers[0].weights.gate_up, ops.Quantized) == bool(quantization)
    assert error_of(layers, block, layout) < tolerance


@pytest.mark.parametrize(
    "layout, width",
    [*((layout, 160) for layout in LAYOUTS), (ParallelConfig(tp=4), 2880), (ParallelConfig(tp=8), 2880)],
    ids=str,
)
def test_mxfp4_stays_packed_and_is_cut_between_its_blocks(tmp_path, layout, width):
    block = gpt_oss_block(width)
    save(tmp_path, as_mxfp4(block), MXFP4)
    layers = gpt_oss_layers(tmp_path, block, layout)
    downs = [layer.weights.down for layer in layers]
    assert all(down.is_fp4 and down.group == 32 and down.order is None for down in downs)
    assert sum(down.values.nbytes for down in downs) == EXPERTS * HIDDEN * width // 2
    assert error_of(layers, block, layout) < 1e-5


@pytest.mark.parametrize("quantization", [None, "mxfp4", "int8"])
def test_mxfp4_with_fewer_blocks_than_ranks_under_each_option(tmp_path, quantization):
    layout = ParallelConfig(tp=3)
    block = gpt_oss_block(width=64)
    save(tmp_path, as_mxfp4(block), MXFP4)
    assert error_of(gpt_oss_layers(tmp_path, block, layout, quantization=quantization), block, layout) < 1e-5
