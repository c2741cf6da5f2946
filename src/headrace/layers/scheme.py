"""How a model's linear layers are quantized, and where their scales are found."""

import math
from typing import NamedTuple

import torch

from headrace import ops
from headrace.errors import UserError


class Scheme(NamedTuple):
    dtype: torch.dtype
    block: tuple[int, int] = (1, ops.WHOLE_ROW)  # the rows and columns that share a scale in the checkpoint
    suffix: str | None = None  # added to a weight's name, it names the scales; without one, quantize at load
    head: bool = False  # whether to quantize the output head at load

    def group(self, name: str, offset: int) -> int:
        """The widest group that stays within the checkpoint's blocks, for columns cut at multiples of `offset`."""
        if self.block[1] == ops.WHOLE_ROW:
            return ops.WHOLE_ROW
        group = math.gcd(ops.WIDEST_GROUP, self.block[1], offset)
        if group < ops.NARROWEST_GROUP:
            raise UserError(
                f"the blocks of {name} cannot be cut at column {offset}, which is no multiple of "
                f"{ops.NARROWEST_GROUP}; choose another tensor_parallel_size, or for experts enable_expert_parallel"
            )
        return group
