"""The rank grid, and every op that communicates. On one rank each is the plain op."""

from headrace.parallel.context import (
    absorbed_attention,
    gqa_attention,
    lightning_index,
    open_cache,
    share_new_rows,
)
from headrace.parallel.context_steps import PromptPieces, cut_prompts, localize_decodes
from headrace.parallel.experts import ExpertExchange
from headrace.parallel.mesh import Group, Mesh, Shard
from headrace.parallel.tensor import allreduce_add_rmsnorm, matmul_allreduce_add_rmsnorm

__all__ = [
    "ExpertExchange",
    "Group",
    "Mesh",
    "PromptPieces",
    "Shard",
    "absorbed_attention",
    "allreduce_add_rmsnorm",
    "cut_prompts",
    "gqa_attention",
    "lightning_index",
    "localize_decodes",
    "matmul_allreduce_add_rmsnorm",
    "open_cache",
    "share_new_rows",
]
