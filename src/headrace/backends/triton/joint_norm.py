"""QK-norm over all heads together."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.ops.joint_norm import MEAN_SQUARES_WIDTH, JointNorm

_MEAN_SQUARES_WIDTH = tl.constexpr(MEAN_SQUARES_WIDTH)
_COLUMNS = 1024  # that one program normalizes


@triton.jit
def _mean_square(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    values = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)
    return tl.sum(values * values) / WIDTH


@triton.jit
def _qk_mean_squares(
    qkv, out,
    STRIDE: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr,
    Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each token."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    of_queries = _mean_square(qkv + token * STRIDE, Q_WIDTH, Q_BLOCK)
    of_keys = _mean_square(qkv + token * STRIDE + Q_WIDTH, K_WIDTH, K_BLOCK)
    part = tl.arange(0, _MEAN_SQUARES_WIDTH)
    mean_squares = tl.where(part == 0, of_queries, tl.where(part == 1, of_keys, 0.0))
    tl.store(out + token * _MEAN_SQUARES_WIDTH + part, mean_squares)


@triton.jit
def _joint_qk_norm(
    qkv, mean_squares, weight, out, eps,
    STRIDE: tl.constexpr, Q_WIDTH: tl.constexpr, QK_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    RANKS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each token and run of columns."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    norm_weight = tl.load(weight + column, column < QK_WIDTH, other=0.0).to(tl.float32)
    wait_for_inputs(PDL)
    x = tl.load(qkv + token * STRIDE + column, column < WIDTH, other=0.0).to(tl.float32)
    own_squares = mean_squares + token * _MEAN_SQUARES_WIDTH
    q_factor = tl.rsqrt(tl.load(own_squares) / RANKS + eps)
    k_factor = tl.rsqrt(tl.load(own_squares + 1) / RANKS + eps)
    normed = x * tl.where(column < Q_WIDTH, q_factor, k_factor) * norm_weight
    tl.store(out + token * WIDTH + column, tl.where(column < QK_WIDTH, normed, x), column < WIDTH)


def qk_mean_squares(qkv: Tensor, norm: JointNorm) -> Tensor:
    out = qkv.new_empty(len(qkv), MEAN_SQUARES_WIDTH, dtype=torch.float32)
    launch(
        _qk_mean_squares,
        (len(qkv),),
        qkv=qkv,
        out=out,
        STRIDE=qkv.stride(0),
        Q_WIDTH=norm.q_width,
        K_WIDTH=norm.k_width,
        Q_BLOCK=padded(norm.q_width),
        K_BLOCK=padded(norm.k_width),
    )
    return out


def joint_qk_norm(qkv: Tensor, mean_squares: Tensor, norm: JointNorm) -> Tensor:
    num_tokens, width = qkv.shape
    out = qkv.new_empty(qkv.shape)
    launch(
        _joint_qk_norm,
        (num_tokens, cdiv(width, _COLUMNS)),
        qkv=qkv,
        mean_squares=mean_squares,
        weight=norm.weight,
        out=out,
        eps=norm.eps,
        STRIDE=qkv.stride(0),
        Q_WIDTH=norm.q_width,
        QK_WIDTH=len(norm.weight),
        WIDTH=width,
        RANKS=norm.ranks,
        COLUMNS=_COLUMNS,
    )
    return out
