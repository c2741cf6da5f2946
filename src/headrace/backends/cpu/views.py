"""Arguments that several kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Bytes, Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.ops.cache_rows import SCALE_BYTES

MAX_ROW = 2048  # values in a row of the cache, which kernels assemble on the stack


class Heads(NamedTuple):
    """A tensor of [tokens, heads, width], or of [tokens, width] as one head."""

    first: Elements
    token_stride: int
    head_stride: int
    heads: int
    width: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Heads":
        if tensor.dim() == 2:
            return cls(tensor, tensor.stride(0), 0, 1, tensor.shape[1])
        return cls(tensor, *tensor.stride()[:2], *tensor.shape[1:])


NO_HEADS = Heads(None, 0, 0, 0, 0)


class RmsNorm(NamedTuple):
    """Its weight is of the model's dtype, or else in fp32. With neither, there is no norm."""

    weight: Elements
    float_weight: Floats
    eps: float
    bias: Elements

    @classmethod
    def of(cls, norm: ops.Norm | None) -> "RmsNorm":
        if not norm:
            return NO_NORM
        if norm.weight.dtype is torch.float32:
            return cls(weight=None, float_weight=norm.weight, eps=norm.eps, bias=norm.bias)
        return cls(weight=norm.weight, float_weight=None, eps=norm.eps, bias=norm.bias)


NO_NORM = RmsNorm(weight=None, float_weight=None, eps=0.0, bias=None)


class Rope(NamedTuple):
    table: Floats
    width: int
    positions: Ints

    @classmethod
    def of(cls, table: Tensor, step: ops.Step) -> "Rope":
        return cls(table, table.shape[1], step.positions)


NO_ROPE = Rope(None, 0, None)


class Cache(NamedTuple):
    """A layer's pages. Strides are in bytes."""

    memory: Bytes
    page_stride: int
    head_stride: int
    row_stride: int
    page_size: int
    heads: int
    width: int  # the values in a row
    fp8_parts: int  # how many parts of a row are FP8, with a scale each; 0 in a plain cache
    part_width: int

    @classmethod
    def of(cls, launcher: Launcher, pages: Tensor, *, parts: int, part_width: int) -> "Cache | None":
        """None if kernels cannot read these pages. The parts are those that an FP8 cache would round."""
        _, heads, page_size, width = pages.shape
        row_stride = width * pages.itemsize
        if not pages.is_floating_point():
            fp8_width = parts * part_width
            width = fp8_width + (width - SCALE_BYTES - fp8_width) // launcher.target.dtype.itemsize
        elif launcher.reads(pages):
            parts = 0
        else:
            return None
        if width > MAX_ROW:
            return None
        assert pages.stride(2) == pages.shape[3] or page_size == 1
        return cls(
            memory=pages,
            page_stride=pages.stride(0) * pages.itemsize,
            head_stride=pages.stride(1) * pages.itemsize,
            row_stride=row_stride,
            page_size=page_size,
            heads=heads,
            width=width,
            fp8_parts=parts,
            part_width=part_width,
        )


class KeyTable(NamedTuple):
    """Says where each request's keys are. An entry is a page, or under sparse attention a single slot."""

    entries: Ints
    stride: int
    holds_slots: bool

    @classmethod
    def of_pages(cls, step: ops.Step) -> "KeyTable":
        return cls(step.page_table, step.page_table.stride(0), holds_slots=False)
