"""The mesh of ranks, and every op that communicates."""

from headrace.parallel.context import ContextSplitter
from headrace.parallel.experts import ExpertExchange
from headrace.parallel.mesh import Group, Mesh, Shard
from headrace.parallel.tensor import allreduce_add_rmsnorm, matmul_allreduce_add_rmsnorm

__all__ = [
    "ContextSplitter",
    "ExpertExchange",
    "Group",
    "Mesh",
    "Shard",
    "allreduce_add_rmsnorm",
    "matmul_allreduce_add_rmsnorm",
]
