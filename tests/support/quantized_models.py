"""Quantizes a checkpoint with each format's own tools, and gives transformers' model of the dequantized weights."""

import json
import re
import shutil
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support.tiny_models import as_trained

FORMATS = ["fp8-block", "fp8-block-ue8m0", "FP8_DYNAMIC", "W8A8"]  # The last two are compressed-tensors' presets.
# What published checkpoints quantize: every linear layer but the routers, the head and the indexer's head weights.
LINEAR = re.compile(r"(?<!weights)(_proj|_proj_with_mqa|_linear|\.wk|\.wq_b)\.weight$")


def quantize(source, folder, name, block=128, skip="^$"):
    """Writes to `folder`, and returns the dequantized tensors. Those that match `skip` stay as they are."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
    plain = {key: tensor for file in source.glob("*.safetensors") for key, tensor in load_file(file).items()}
    chosen = {key: tensor for key, tensor in plain.items() if LINEAR.search(key) and not re.search(skip, key)}
    write = _write_blocks if name.startswith("fp8-block") else _write_compressed
    stored, restored = write(chosen, folder, name, block)
    save_file(plain | stored, folder / "model.safetensors", {"format": "pt"})
    return plain | restored


def reference_model(source, folder, tensors):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return as_trained(transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"))


def _write_blocks(tensors, folder, name, block):
    scale_fmt = "ue8m0" if name.endswith("ue8m0") else "float"
    config = transformers.FineGrainedFP8Config(weight_block_size=(block, block), scale_fmt=scale_fmt)
    quantizer, stored, restored = SimpleNamespace(quantization_config=config), {}, {}
    for key, tensor in tensors.items():
        # transformers takes only whole blocks. DeepSeek's last ones are short, which zeros leave as they are.
        rows, columns = tensor.shape[-2:]
        whole = torch.nn.functional.pad(tensor, (0, -columns % block, 0, -rows % block))
        values, scales = Fp8Quantize(quantizer).convert({key: whole}).values()
        wide = Fp8Dequantize(quantizer)._dequantize_one(values, scales, tensor.dtype)
        stored[key], restored[key] = (each[..., :rows, :columns].contiguous() for each in (values, wide))
        stored[f"{key}_scale_inv"] = scales
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(settings))
    return stored, restored


@torch.no_grad()
def _write_compressed(tensors, folder, preset, _):
    """The library takes only `Linear` modules, so each tensor becomes one, with stacked experts row after row."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in tensors))
    for layer, tensor in zip(layers, tensors.values()):
        layer.weight.data = tensor.flatten(0, -2)
    apply_quantization_config(layers, QuantizationConfig(config_groups={preset: ["Linear"]}))
    for layer in layers:
        extremes = layer.weight.aminmax(dim=1, keepdim=True)
        layer.weight_scale.copy_(calculate_qparams(*extremes, layer.quantization_scheme.weights)[0])
    compressor, stored = ModelCompressor.from_pretrained_model(layers), {}
    compressor.compress_model(layers)
    compressor.update_config(folder)
    for layer, (key, tensor) in zip(layers, tensors.items()):
        stored[key] = layer.weight.data.view(tensor.shape)
        stored[f"{key}_scale"] = layer.weight_scale.data.view(*tensor.shape[:-1], 1)
    compressor.decompress_model(layers)
    return stored, {key: layer.weight.data.view(tensor.shape) for layer, (key, tensor) in zip(layers, tensors.items())}
