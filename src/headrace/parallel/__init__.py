"""The rank grid, and every op that communicates. On one rank each is the plain op."""

from headrace.parallel.context import (
    absorbed_attention,
    gqa_attention,
    lightning_index,
    open_cache,
    share_new_rows,
)
from headrace.parallel.context_steps import PromptPieces, cut_prompts, localise_decodes
from headrace.parallel.experts import ExpertExchange
from headrace.parallel.grid import Grid, Group, Share
from headrace.parallel.tensor import allreduce_add_rmsnorm, matmul_allreduce_add_rmsnorm

__all__ = [
    "ExpertExchange",
    "Grid",
    "Group",
    "PromptPieces",
    "Share",
    "absorbed_attention",
    "allreduce_add_rmsnorm",
    "cut_prompts",
    "gqa_attention",
    "lightning_index",
    "localise_decodes",
    "matmul_allreduce_add_rmsnorm",
    "open_cache",
    "share_new_rows",
]
