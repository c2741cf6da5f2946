"""The GPUs that the kernels are compiled for, and a model on tensors without data to launch them."""

from types import SimpleNamespace
from typing import NamedTuple

from triton.backends.compiler import GPUTarget

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig


class Card(NamedTuple):
    target: GPUTarget
    num_sms: int
    shared_bytes: int  # for one program

    def driver(self):
        """As much of Triton's driver as compiling needs."""
        properties = {"multiprocessor_count": self.num_sms, "max_shared_mem": self.shared_bytes}
        return SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: self.target,
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )


CARDS = {
    "H100": Card(GPUTarget("cuda", 90, 32), num_sms=132, shared_bytes=232_448),  # and the H200
    "A100": Card(GPUTarget("cuda", 80, 32), num_sms=108, shared_bytes=166_912),
    "L4": Card(GPUTarget("cuda", 89, 32), num_sms=58, shared_bytes=101_376),
    "B200": Card(GPUTarget("cuda", 100, 32), num_sms=148, shared_bytes=232_448),
    "MI300X": Card(GPUTarget("hip", "gfx942", 64), num_sms=304, shared_bytes=65_536),
}


def checkpoint_without_data(shape, config=None, **options):
    """`config` replaces fields of the model's config, and `options` are the engine's."""
    defaults = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 33_792, "device": "meta"}
    checkpoint = Checkpoint(EngineConfig.from_options(model=str(shape), **defaults | options))
    # Every kind of layer appears among the first two, and their strides differ only in value.
    checkpoint.config.num_hidden_layers = 2
    for name, value in (config or {}).items():
        setattr(checkpoint.config, name, value)
    return checkpoint
