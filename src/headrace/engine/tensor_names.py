"""Turns a trainer's named tensors into a checkpoint's, and refuses those that the model has no place for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.control import ControlResult
from headrace.errors import UserError
from headrace.models.names import is_outside_text_model, text_model_name

TIED_NAMES = ("model.embed_tokens.weight", "lm_head.weight")
# What DDP, FSDP, activation checkpointing and torch.compile add to names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
# transformers holds a layer's experts in two tensors, and saves them under other names.
_JOINED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>gate_up_proj|down_proj)")
_MATRICES = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_MIXTRAL_MATRICES = {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}
_GRANITE_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


class TensorNames:
    def __init__(self, ranks: list[ControlResult], num_layers: int) -> None:
        self.shapes = {name: shape for rank in ranks for name, shape in rank.shapes.items()}
        self.is_tied = all(rank.is_tied for rank in ranks)
        self._num_layers = num_layers
        self._has_mixtral_names = any(".block_sparse_moe.gate." in name for name in self.shapes)

    def translate(self, item: Any) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's tensors that one of a trainer's pairs stands for. An unused one stands for none."""
        given, whole = _checked_pair(item)
        for name, tensor in self._as_saved(text_model_name(_unwrapped(given)), whole):
            if self._is_unused(name):
                continue
            for own_name in self.own_names(name):
                self.check_shape(own_name, tensor.shape)
                yield own_name, tensor

    def own_names(self, name: str) -> list[str]:
        """Either name of a tied pair stands for whichever of them the model reads."""
        if self.is_tied and name in TIED_NAMES:
            return [each for each in TIED_NAMES if each in self.shapes]
        return [name]

    def check_shape(self, name: str, shape: Sequence[int]) -> None:
        if name not in self.shapes:
            raise UserError(f"the model has no tensor {name}; use the names in its checkpoint")
        if tuple(shape) != self.shapes[name]:
            raise UserError(
                f"the tensor {name} has shape {list(shape)}, and the model's has {list(self.shapes[name])}; "
                "send whole tensors, not shards"
            )

    def _as_saved(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for held, saved in _GRANITE_NAMES.items():
            name = name.replace(held, saved)
        matrices_in = _MATRICES
        if self._has_mixtral_names:
            name = name.replace(".mlp.", ".block_sparse_moe.")
            matrices_in = _MIXTRAL_MATRICES
        joined = _JOINED_EXPERTS.fullmatch(name)
        if not joined or tensor.ndim != 3 or name in self.shapes:
            yield name, tensor
            return
        matrices = matrices_in[joined["matrix"]]
        for number, expert in enumerate(tensor):
            for matrix, rows in zip(matrices, expert.chunk(len(matrices))):
                yield f"{joined['experts']}.{number}.{matrix}.weight", rows

    def _is_unused(self, name: str) -> bool:
        if name in self.shapes:
            return False
        layer = _LAYER.match(name)
        is_in_predictor = layer is not None and int(layer[1]) == self._num_layers
        return is_in_predictor or is_outside_text_model(name) or name.endswith(".inv_freq")


def check_tied(one: Tensor, other: Tensor) -> None:
    is_same = one.device == other.device and one.data_ptr() == other.data_ptr()
    if not is_same and not torch.equal(one, other.to(one)):
        raise UserError(f"{' and '.join(TIED_NAMES)} differ, and the loaded model ties them")


def _checked_pair(item: Any) -> tuple[str, Tensor]:
    match item:
        case (str(name), Tensor() as tensor):
            if tensor.is_meta or hasattr(tensor, "full_tensor"):
                raise UserError(f"the tensor {name} is sharded or has no data; gather it first, as full_tensor() does")
            return name, tensor.detach()
    raise UserError(f"weights are pairs of a name and a tensor, not {type(item).__name__}")


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)
