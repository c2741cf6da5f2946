"""The end of a sublayer under tensor parallelism. Both ops return the normalised sum, and the sum."""

import torch
from torch import Tensor

from headrace import ops
from headrace.parallel.mesh import Group

OVERLAP_TOKENS = 1024  # A larger step is cut into pieces at least this large, up to four.


def matmul_allreduce_add_rmsnorm(
    x: Tensor, weight: ops.Matrix, bias: Tensor | None, scale: float, residual: Tensor, norm: ops.Norm, group: Group
) -> tuple[Tensor, Tensor]:
    """Each piece's reduction runs beside the next piece's matmul. Only one rank may hold the bias."""
    partial, count = torch.empty_like(residual), min(len(x) // OVERLAP_TOKENS, 4)
    if count < 2:
        return allreduce_add_rmsnorm(ops.linear(x, weight, bias, scale=scale, out=partial), residual, norm, group)
    pieces = zip(x.tensor_split(count), partial.tensor_split(count))
    waits = [group.start_all_reduce(ops.linear(piece, weight, bias, scale=scale, out=out)) for piece, out in pieces]
    for wait in waits:
        wait()
    return ops.add_rms_norm(partial, residual, norm)


def allreduce_add_rmsnorm(partial: Tensor, residual: Tensor, norm: ops.Norm, group: Group) -> tuple[Tensor, Tensor]:
    return ops.add_rms_norm(group.all_reduce(partial), residual, norm)
