"""Launches QK-norm over all heads together."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.views import Heads
from headrace.ops.joint_norm import MEAN_SQUARES_WIDTH


class QkMeanSquares(NamedTuple):
    """An item is a token."""

    out: Floats
    qkv: Heads
    q_width: int
    k_width: int


class JointQkNorm(NamedTuple):
    """An item is a token."""

    out: Elements
    qkv: Heads
    mean_squares: Floats
    weight: Elements
    q_width: int
    k_width: int
    eps: float
    ranks: int


def qk_mean_squares(launcher: Launcher, qkv: Tensor, norm: ops.JointNorm) -> Tensor:
    if not launcher.reads(qkv):
        return launcher.fall_back(ops.qk_mean_squares, qkv, norm)
    out = launcher.empty(len(qkv), MEAN_SQUARES_WIDTH, dtype=torch.float32)
    launcher.launch(QkMeanSquares(out, qkv=Heads.of(qkv), q_width=norm.q_width, k_width=norm.k_width), len(qkv))
    return out


def joint_qk_norm(launcher: Launcher, qkv: Tensor, mean_squares: Tensor, norm: ops.JointNorm) -> Tensor:
    if not launcher.reads(qkv, norm.weight):
        return launcher.fall_back(ops.joint_qk_norm, qkv, mean_squares, norm)
    out = launcher.empty(*qkv.shape)
    arguments = JointQkNorm(
        out,
        qkv=Heads.of(qkv),
        mean_squares=mean_squares.contiguous(),
        weight=norm.weight,
        q_width=norm.q_width,
        k_width=norm.k_width,
        eps=norm.eps,
        ranks=norm.ranks,
    )
    launcher.launch(arguments, len(qkv))
    return out
