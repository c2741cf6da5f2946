"""Quantizes a checkpoint in each format, and gives transformers' model of the dequantized weights.

transformers and compressed-tensors write their own formats. The other writers are in `packed_formats`.
"""

import json
import re
import shutil
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support import packed_formats
from support.tiny_models import as_trained

FORMATS = ["fp8-block", "fp8-block-ue8m0", "FP8_DYNAMIC", "W8A8"]  # The last two are compressed-tensors' presets.
# compressed-tensors' other presets, each with changes to its weights' settings
PRESETS = {
    "FP8": {},
    "W4A16": {"group_size": 32},
    "W4A16_ASYM": {"group_size": 64},
    "W8A16": {"strategy": "channel", "group_size": None, "symmetric": False},
    "MXFP4A16": {},
    "NVFP4": {},
}
# What published checkpoints quantize: every linear layer but the routers, the head and the indexer's head weights.
LINEAR = re.compile(r"(?<!weights)(_proj|_proj_with_mqa|_proj_qkvz?|_proj_z|_linear|\.wk|\.wq_b|\.w[123])\.weight$")


def quantize(source, folder, name, block=128, skip="^$"):
    """Writes to `folder`, and returns the dequantized tensors. Those that match `skip` stay as they are."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
    plain = {key: tensor for file in source.glob("*.safetensors") for key, tensor in load_file(file).items()}
    chosen = {key: tensor for key, tensor in plain.items() if LINEAR.search(key) and not re.search(skip, key)}
    stored, restored = write(chosen, folder, name, block)
    others = {key: tensor for key, tensor in plain.items() if key not in chosen}
    save_file(others | stored, folder / "model.safetensors", {"format": "pt"})
    return plain | restored


def write(tensors, folder, name, block=128):
    """Adds the format to the folder's config.json, and returns the tensors to store and what they stand for."""
    if name in packed_formats.WRITERS:
        config, stored, restored = packed_formats.write(tensors, name)
        _declare(folder, config)
        return stored, restored
    writer = _write_blocks if name.startswith("fp8-block") else _write_compressed
    return writer(tensors, folder, name, block)


def _declare(folder, config):
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))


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
    _declare(folder, config.to_dict())
    return stored, restored


@torch.no_grad()
def _write_compressed(tensors, folder, preset, _):
    """The library takes only `Linear` modules, so each tensor becomes one, with stacked experts row after row."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if changes := PRESETS.get(preset):
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump(exclude_none=True) | changes)
    layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in tensors))
    for layer, tensor in zip(layers, tensors.values()):
        layer.weight.data = tensor.flatten(0, -2)
    apply_quantization_config(layers, QuantizationConfig(config_groups={"group_0": scheme}))
    rounded = [_calibrate(layer) for layer in layers]
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    compressor.update_config(folder)
    stored = {}
    for layer, (key, tensor) in zip(layers, tensors.items()):
        for word, part in layer.state_dict().items():
            if part.ndim == 2 and tensor.ndim == 3:
                part = part.unflatten(0, (len(tensor), -1))
            stored[key.removesuffix("weight") + word] = part
    compressor.decompress_model(layers)
    if preset != "NVFP4":  # The library decompresses that one only to bf16.
        rounded = [layer.weight.data for layer in layers]
    return stored, {
        key: weight.to(tensor.dtype).view(tensor.shape) for weight, (key, tensor) in zip(rounded, tensors.items())
    }


def _calibrate(layer):
    """Sets a layer's scales and zeros from its extremes, and returns its weight as those round it."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings = layer.quantization_scheme.weights
    global_scale = getattr(layer, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(*layer.weight.aminmax()))
    groups = layer.weight.reshape(*layer.weight_scale.shape, -1)
    scales, zeros = calculate_qparams(*groups.aminmax(dim=-1), settings, global_scale)
    layer.weight_scale.copy_(scales)
    if not settings.symmetric:
        layer.weight_zero_point.copy_(zeros)
    return fake_quantize(layer.weight, scales, zeros, settings, global_scale=global_scale)
