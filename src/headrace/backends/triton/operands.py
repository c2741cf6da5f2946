"""Matrices, quantized or not, in the form in which the product kernels take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.backends.triton.launch import hardware
from headrace.backends.triton.widening import code_bits, run_columns
from headrace.ops.quantized import FP8, WHOLE_ROW, Matrix, Quantized

_CODES = {torch.uint8: "int4", torch.int8: "int8", FP8: "fp8"}


class Operand(NamedTuple):
    """A matrix as a kernel takes it, whether or not it is quantized."""

    values: Tensor
    scales: Tensor | None = None
    group: int = WHOLE_ROW
    zeros: Tensor | None = None
    code: str | None = None  # Only weights that `widening` reads have one, and their values are bytes.

    @property
    def columns(self) -> int:
        """Those that are stored."""
        if self.code is None:
            return self.values.shape[-1]
        return self.values.shape[-1] * 8 // code_bits(self.code)

    @property
    def takes_8_bit_inputs(self) -> bool:
        """Whether a large step quantizes the tokens that meet this weight."""
        return self.scales is not None and self.code is None

    @property
    def run(self) -> int:
        """The columns that a thread takes at once in a product with one token."""
        return 1 if self.code is None else run_columns(self.code, self.group)

    @property
    def has_whole_runs(self) -> bool:
        """If not, even one token takes the kernels for several."""
        return self.columns % self.run == 0

    def as_weight(self) -> dict[str, Any]:
        """The arguments of a kernel that reads this as its weight."""
        return {
            "weight": self.values,
            "scales": self.scales,
            "zeros": self.zeros,
            "K": self.columns,
            "GROUP": self.group,
            "CODE": self.code,
        }


def as_operand(matrix: Matrix) -> Operand:
    if not isinstance(matrix, Quantized):
        assert isinstance(matrix, Tensor), "this back end packs no weights"
        return Operand(matrix)
    lacks_hardware = matrix.values.dtype == FP8 and not hardware().has_fp8
    if matrix.is_weights_only or lacks_hardware:
        return as_widened(matrix)
    return Operand(matrix.values, matrix.scales, matrix.group)


def as_inputs(activations: Quantized) -> Operand:
    """Activations go to the tensor cores as they are, whatever their groups."""
    return Operand(activations.values, activations.scales, activations.group)


def as_widened(matrix: Quantized) -> Operand:
    return Operand(
        values=matrix.values.view(torch.uint8),
        scales=matrix.scales,
        group=matrix.group if matrix.group < matrix.stored_columns else WHOLE_ROW,
        zeros=matrix.zeros,
        code="fp4" if matrix.is_fp4 else _CODES[matrix.values.dtype],
    )
