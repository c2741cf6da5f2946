"""QK-norm over all heads together, as in MiniMax-M2. Tensor ranks sum their mean squares between the two ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.dispatch import Op

MEAN_SQUARES_WIDTH = 4  # The queries', the keys' and two zeros, since the fast all-reduce takes multiples of 16 bytes.


class JointNorm(NamedTuple):
    """One RMSNorm of a token's queries, and one of its keys.

    Every rank has equally many heads, and every KV head has equally many copies. So the mean of the ranks' means is
    the mean over the whole model's heads.
    """

    weight: Tensor  # [q | k], for this rank's heads
    q_width: int
    eps: float
    ranks: int

    @property
    def k_width(self) -> int:
        return len(self.weight) - self.q_width


@Op
def qk_mean_squares(qkv: Tensor, norm: JointNorm) -> Tensor:
    """For each token of [tokens, q | k | v], the mean square of this rank's queries and that of its keys, in fp32."""
    q, k, _ = _split(qkv, norm)
    out = qkv.new_zeros(len(qkv), MEAN_SQUARES_WIDTH, dtype=torch.float32)
    out[:, 0] = q.float().square().mean(1)
    out[:, 1] = k.float().square().mean(1)
    return out


@Op
def joint_qk_norm(qkv: Tensor, mean_squares: Tensor, norm: JointNorm) -> Tensor:
    """A copy of `qkv` with its queries and keys normalized, given the sum of every rank's `qk_mean_squares`."""
    q, k, v = _split(qkv, norm)
    q_factor, k_factor = torch.rsqrt(mean_squares[:, :2] / norm.ranks + norm.eps).chunk(2, dim=1)
    normed = torch.cat([q * q_factor, k * k_factor], dim=1) * norm.weight
    return torch.cat([normed.to(qkv.dtype), v], dim=1)


def _split(qkv: Tensor, norm: JointNorm) -> tuple[Tensor, ...]:
    return qkv.tensor_split([norm.q_width, len(norm.weight)], dim=1)
