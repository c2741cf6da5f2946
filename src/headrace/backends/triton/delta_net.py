"""Gated DeltaNet: a fused kernel for a step's decodes, and chunked ones for its prefills."""

from torch import Tensor

from headrace.backends.triton.delta_decode import decode
from headrace.backends.triton.delta_prefill import prefill
from headrace.ops.delta_net import DeltaNetInputs, DeltaNetWeights
from headrace.ops.step import Step


def gated_delta_net(inputs: DeltaNetInputs, state: Tensor, weights: DeltaNetWeights, step: Step) -> Tensor:
    tokens, key_heads, width = inputs.v.shape
    out = inputs.v.new_empty(tokens, key_heads * width)
    if step.shape.decodes:
        decode(inputs, state, weights, step, out=out)
    if step.shape.prefills:
        prefill(inputs, state, weights, step, out=out)
    return out
