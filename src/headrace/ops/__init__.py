"""Every tensor computation, as a PyTorch definition here and a Triton kernel under `kernels/`."""

from headrace.ops.attention import GqaSpec, gqa_attention, gqa_decode_part, gqa_write
from headrace.ops.cache_rows import fp8_row_bytes
from headrace.ops.dispatch import kernels_in_use, using_kernels
from headrace.ops.drafts import accept_drafts, propose_ngrams, rebase_entries
from headrace.ops.experts import ExpertWeights, pack_experts, run_experts
from headrace.ops.indexer import IndexerSpec, index_preprocess, lightning_index
from headrace.ops.merge import merge_parts
from headrace.ops.mla_absorbed import Absorbed, absorbed_attention, choose_absorbed
from headrace.ops.mla_expanded import expanded_attention
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights, head_linear, mla_preprocess
from headrace.ops.norm import Norm, add_rms_norm, rms_norm
from headrace.ops.projection import linear, pack_weight, take_rows
from headrace.ops.quantised import (
    FP8,
    NARROWEST_GROUP,
    WHOLE_ROW,
    WIDEST_GROUP,
    Matrix,
    Quantised,
    dequantise,
    join_rows,
    map_rows,
    quantise,
)
from headrace.ops.routing import Gating, Routes, route
from headrace.ops.rows import Rows
from headrace.ops.sampling import sample
from headrace.ops.step import Step, StepShape, build_step, pack_batch
from headrace.ops.transpose import transpose_kv_cache_by_block

__all__ = [
    "FP8",
    "NARROWEST_GROUP",
    "WHOLE_ROW",
    "WIDEST_GROUP",
    "Absorbed",
    "ExpertWeights",
    "Gating",
    "GqaSpec",
    "IndexerSpec",
    "Matrix",
    "MlaQueries",
    "MlaWeights",
    "Norm",
    "Quantised",
    "Routes",
    "Rows",
    "Step",
    "StepShape",
    "absorbed_attention",
    "accept_drafts",
    "add_rms_norm",
    "build_step",
    "choose_absorbed",
    "dequantise",
    "expanded_attention",
    "fp8_row_bytes",
    "gqa_attention",
    "gqa_decode_part",
    "gqa_write",
    "head_linear",
    "index_preprocess",
    "join_rows",
    "kernels_in_use",
    "lightning_index",
    "linear",
    "map_rows",
    "merge_parts",
    "mla_preprocess",
    "pack_batch",
    "pack_experts",
    "pack_weight",
    "propose_ngrams",
    "quantise",
    "rebase_entries",
    "rms_norm",
    "route",
    "run_experts",
    "sample",
    "take_rows",
    "transpose_kv_cache_by_block",
    "using_kernels",
]
