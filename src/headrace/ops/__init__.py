"""Every tensor computation, as a PyTorch definition here and a Triton kernel under `kernels/`."""

from headrace.ops.attention import GqaSpec, gqa_attention
from headrace.ops.dispatch import kernels_in_use, using_kernels
from headrace.ops.norm import Norm, add_rms_norm, rms_norm
from headrace.ops.projection import linear, pack_weight, take_rows
from headrace.ops.rows import Rows
from headrace.ops.sampling import sample
from headrace.ops.step import Step, StepShape, build_step, pack_batch

__all__ = [
    "GqaSpec",
    "Norm",
    "Rows",
    "Step",
    "StepShape",
    "add_rms_norm",
    "build_step",
    "gqa_attention",
    "kernels_in_use",
    "linear",
    "pack_batch",
    "pack_weight",
    "rms_norm",
    "sample",
    "take_rows",
    "using_kernels",
]
