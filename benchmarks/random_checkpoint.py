"""Writes random bf16 weights beside a config.json, so that every engine can load the same model.

python benchmarks/random_checkpoint.py FOLDER
"""

import sys

import torch
import transformers

STANDARD_DEVIATION = 0.02

if __name__ == "__main__":
    folder = sys.argv[1]
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.fill_(1)
            continue
        # Drawn in fp32, since PyTorch's bf16 generator gives too few small values.
        for rows in tensor.flatten(0, -2).split(4096):
            rows.copy_(torch.randn(rows.shape) * STANDARD_DEVIATION)
    model.save_pretrained(folder)
