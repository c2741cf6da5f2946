"""Writes the formats whose own tools are too heavy to depend on, one code at a time."""

import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from headrace import ops

GROUP = 64
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Rounded(NamedTuple):
    codes: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # [rows, groups]
    zeros: torch.Tensor
    g_idx: torch.Tensor  # each column's group

    @property
    def weight(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx].float()


def write(tensors, name):
    """The quantization_config, the tensors to store, and the weights that they stand for."""
    config, write_layer = WRITERS[name]
    stored = {}
    restored = {}
    for key, weight in tensors.items():
        parts, restored[key] = write_layer(key, weight)
        stored |= {key.removesuffix("weight") + word: part.contiguous() for word, part in parts.items()}
    return config, stored, restored


def round_groups(key, weight, *, bits=4, group=GROUP, symmetric=False, ordered=False):
    columns = weight.shape[1]
    g_idx = torch.arange(columns) // group
    if ordered:  # Layers with one input have one order.
        seed = zlib.crc32(f"{key.split('.')[:-2]} {columns}".encode())
        g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    groups = [weight[:, g_idx == index] for index in g_idx.unique()]
    low = torch.stack([each.amin(1) for each in groups], 1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in groups], 1).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 2**bits - 1)
    return Rounded(codes.long(), scales, zeros.long(), g_idx)


def _pack(codes, bits, places=None):
    """int32 words along the last dimension. `places` names the code at each place in a word, lowest first."""
    per_word = 32 // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % per_word))
    words = sum(codes[:, code::per_word] * 2 ** (bits * place) for place, code in enumerate(places or range(per_word)))
    return torch.from_numpy(words.numpy().astype(np.int32))


def gptq_layer(key, weight, *, bits=4, offset=1, **settings):
    rounded = round_groups(key, weight, bits=bits, **settings)
    parts = {
        "qweight": _pack(rounded.codes, bits).T,
        "qzeros": _pack(rounded.zeros.T - offset, bits),
        "scales": rounded.scales.T,
        "g_idx": rounded.g_idx.int(),
    }
    return parts, rounded.weight


def awq_layer(key, weight):
    rounded = round_groups(key, weight)
    places = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {
        "qweight": _pack(rounded.codes.T, 4, places),
        "qzeros": _pack(rounded.zeros.T, 4, places),
        "scales": rounded.scales.T,
    }
    return parts, rounded.weight


def _compressed_ordered_layer(key, weight):
    """compressed-tensors no longer writes an activation order by group, which published checkpoints have."""
    rounded = round_groups(key, weight, symmetric=True, ordered=True)
    parts = {
        "weight_packed": _pack(rounded.codes, 4),
        "weight_scale": rounded.scales,
        "weight_g_idx": rounded.g_idx.int(),
    }
    return parts, rounded.weight


def modelopt_nvfp4_layer(key, weight):
    global_scale = weight.abs().max() / (6 * 448)
    groups = weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2) / (6 * global_scale)).to(ops.FP8)
    steps = (scales.float() * global_scale)[..., None]
    sizes = ((groups / steps).abs()[..., None] - _E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1)
    parts = {
        "weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(0.01),
    }
    return parts, (_E2M1[sizes] * groups.sign() * steps).flatten(1)


def _fp8_tensor_layer(key, weight, *, word):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(ops.FP8)
    return {"weight": values, word: scale, "input_scale": torch.tensor(0.01)}, values.float() * scale


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
_STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
_ORDERED_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "actorder": "group"}
WRITERS = {
    "gptq": (_GPTQ | {"sym": True}, partial(gptq_layer, symmetric=True)),
    "gptq-ordered": (_GPTQ | {"desc_act": True}, partial(gptq_layer, ordered=True)),
    "gptq-8-ordered": (_GPTQ | {"bits": 8, "desc_act": True}, partial(gptq_layer, bits=8, ordered=True)),
    "gptq-v2-rows": (
        _GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1, "desc_act": True},
        partial(gptq_layer, offset=0, group=2**20),
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, awq_layer),
    "W4A16-ordered": (
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"weights": _ORDERED_WEIGHTS}},
        },
        _compressed_ordered_layer,
    ),
    "modelopt-nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4_layer),
    "modelopt-fp8": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        partial(_fp8_tensor_layer, word="weight_scale"),
    ),
    "fp8-static": (_STATIC_FP8, partial(_fp8_tensor_layer, word="weight_scale")),
    "fp8-static-inv": (_STATIC_FP8, partial(_fp8_tensor_layer, word="weight_scale_inv")),
}
