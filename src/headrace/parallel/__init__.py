"""The mesh of ranks, and every op that communicates."""

from headrace.parallel.context import ContextSplitter
from headrace.parallel.experts import ExpertExchange
from headrace.parallel.mesh import Group, Mesh, Shard
from headrace.parallel.tensor import matmul_allreduce

__all__ = ["ContextSplitter", "ExpertExchange", "Group", "Mesh", "Shard", "matmul_allreduce"]
