"""Writes random weights beside a config.json, so that every engine can load the same model.

    python benchmarks/random_checkpoint.py FOLDER

Weights are bf16. If the config says MXFP4, the experts are packed as gpt-oss's are.
"""

import sys
from pathlib import Path

import torch
import transformers

STANDARD_DEVIATION = 0.02
# A token must outweigh what attention adds to all its neighbours, or they would choose the same experts.
EMBEDDING_DEVIATION = 1.0
# By the end of the name. A state then keeps about 98% at each token. Any other vector is a norm's weight.
CONSTANTS = {"dt_bias": -4.0, "A_log": 0.0, "bias": 0.0, "sinks": 0.0}
ZERO_CENTRED_NORMS = {"Qwen3NextRMSNorm"}
MXFP4_BLOCK = 32
MXFP4_SCALE = 120  # 2^-7, which gives random codes about the standard deviation of the other weights


def pack_experts(model):
    """Replaces each matrix of [experts, inputs, outputs] with its blocks and scales."""
    for layer in model.model.layers:
        experts = layer.mlp.experts
        for name in ("gate_up_proj", "down_proj"):
            count, inputs, outputs = getattr(experts, name).shape
            delattr(experts, name)
            blocks = (count, outputs, inputs // MXFP4_BLOCK)
            experts.register_buffer(f"{name}_blocks", torch.empty(*blocks, MXFP4_BLOCK // 2, dtype=torch.uint8))
            experts.register_buffer(f"{name}_scales", torch.empty(blocks, dtype=torch.uint8))


def fill(model, name, tensor):
    owner = model.get_submodule(name.rpartition(".")[0])
    constants = [value for ending, value in CONSTANTS.items() if name.endswith(ending)]
    if name.endswith("_blocks"):
        tensor.view(torch.int64).random_(-(2**63), None)
    elif name.endswith("_scales"):
        tensor.fill_(MXFP4_SCALE)
    elif constants:
        tensor.fill_(constants[0])
    elif type(owner).__name__ in ZERO_CENTRED_NORMS:
        tensor.fill_(0)
    elif tensor.ndim == 1:
        tensor.fill_(1)
    else:
        deviation = EMBEDDING_DEVIATION if owner is model.get_input_embeddings() else STANDARD_DEVIATION
        # Drawn in fp32, since PyTorch's bf16 generator gives too few small values.
        for rows in tensor.flatten(0, -2).split(256):
            rows.copy_(torch.randn(rows.shape) * deviation)


def main(folder):
    config_file = Path(folder, "config.json")
    config_text = config_file.read_text()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
            pack_experts(model)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        fill(model, name, tensor)
    model.save_pretrained(folder)
    config_file.write_text(config_text)  # transformers has rewritten it in a form that older engines cannot read.


if __name__ == "__main__":
    main(sys.argv[1])
