"""Every tensor computation, as a signature and a plain PyTorch reference. Back ends supply the kernels."""

from headrace.ops.activation import GEGLU, SWIGLU, Activation
from headrace.ops.attention import GqaSpec, gqa_attention, gqa_decode_part, gqa_write
from headrace.ops.cache_rows import fp8_row_bytes
from headrace.ops.communication import communicate
from headrace.ops.context import WHOLE_CONTEXT, Context
from headrace.ops.delta_net import DeltaNetInputs, DeltaNetShape, DeltaNetWeights, gated_delta_net
from headrace.ops.dispatch import NO_KERNELS, KernelTable, using_kernels
from headrace.ops.drafts import accept_drafts, propose_ngrams, rebase_entries
from headrace.ops.experts import ExpertWeights, run_experts
from headrace.ops.indexer import IndexerSpec, index_preprocess, lightning_index
from headrace.ops.joint_norm import JointNorm, joint_qk_norm, qk_mean_squares
from headrace.ops.logprobs import Logprobs, token_logprobs
from headrace.ops.merge import merge_parts
from headrace.ops.mla_absorbed import Absorbed, absorbed_attention, choose_absorbed
from headrace.ops.mla_expanded import expanded_attention
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights, head_linear, mla_preprocess
from headrace.ops.norm import Norm, add_rms_norm, rms_norm
from headrace.ops.projection import linear, take_rows
from headrace.ops.quantized import (
    FP4_VALUES,
    FP8,
    INT4_ZERO,
    NARROWEST_GROUP,
    WEIGHT_GROUP,
    WHOLE_ROW,
    WIDEST_GROUP,
    Matrix,
    Quantized,
    dequantize,
    join_rows,
    map_rows,
    pack_codes,
    quantize,
    quantize_weights,
    unpack_codes,
)
from headrace.ops.request_table import RequestTable
from headrace.ops.routing import Gating, Routes, route, split_router
from headrace.ops.sampling import sample
from headrace.ops.step import StateSlots, Step, StepShape, build_step
from headrace.ops.transpose import transpose_kv_cache_by_block

__all__ = [
    "FP4_VALUES",
    "FP8",
    "GEGLU",
    "INT4_ZERO",
    "NARROWEST_GROUP",
    "NO_KERNELS",
    "SWIGLU",
    "WEIGHT_GROUP",
    "WHOLE_CONTEXT",
    "WHOLE_ROW",
    "WIDEST_GROUP",
    "Absorbed",
    "Activation",
    "Context",
    "DeltaNetInputs",
    "DeltaNetShape",
    "DeltaNetWeights",
    "ExpertWeights",
    "Gating",
    "GqaSpec",
    "IndexerSpec",
    "JointNorm",
    "KernelTable",
    "Logprobs",
    "Matrix",
    "MlaQueries",
    "MlaWeights",
    "Norm",
    "Quantized",
    "RequestTable",
    "Routes",
    "StateSlots",
    "Step",
    "StepShape",
    "absorbed_attention",
    "accept_drafts",
    "add_rms_norm",
    "build_step",
    "choose_absorbed",
    "communicate",
    "dequantize",
    "expanded_attention",
    "fp8_row_bytes",
    "gated_delta_net",
    "gqa_attention",
    "gqa_decode_part",
    "gqa_write",
    "head_linear",
    "index_preprocess",
    "join_rows",
    "joint_qk_norm",
    "lightning_index",
    "linear",
    "map_rows",
    "merge_parts",
    "mla_preprocess",
    "pack_codes",
    "propose_ngrams",
    "qk_mean_squares",
    "quantize",
    "quantize_weights",
    "rebase_entries",
    "rms_norm",
    "route",
    "run_experts",
    "sample",
    "split_router",
    "take_rows",
    "token_logprobs",
    "transpose_kv_cache_by_block",
    "unpack_codes",
    "using_kernels",
]
