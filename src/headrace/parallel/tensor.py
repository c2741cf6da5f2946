"""The end of a sublayer under tensor parallelism."""

from collections.abc import Callable

from torch import Tensor

from headrace.parallel.mesh import Group

OVERLAP_TOKENS = 1024  # A larger step is cut into pieces at least this large.
_MOST_PIECES = 4


def matmul_allreduce(matmul: Callable[..., Tensor], x: Tensor, *, width: int, group: Group) -> Tensor:
    """Sum `matmul(x)`, of [tokens, width], over the ranks. Each piece's reduction runs beside the next one's matmul."""
    pieces = min(len(x) // OVERLAP_TOKENS, _MOST_PIECES)
    if pieces < 2:
        return group.all_reduce(matmul(x))
    total = x.new_empty(len(x), width)
    waits = []
    for piece, out in zip(x.tensor_split(pieces), total.tensor_split(pieces)):
        waits.append(group.start_all_reduce(matmul(piece, out=out)))
    for wait in waits:
        wait()
    return total
