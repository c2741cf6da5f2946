"""Random experts in the form in which gpt-oss is published."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

MXFP4 = {"quant_method": "mxfp4"}


def as_mxfp4(model):
    """Gives a model's experts random MXFP4 weights, as transformers dequantizes them. Returns the stored tensors."""
    stored = {}
    for name, tensor in model.state_dict().items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensor.copy_(convert_moe_packed_tensors(blocks, scales))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored
