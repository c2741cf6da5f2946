"""The interface of a weight matrix that a back end has laid out for its own kernels."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from headrace.ops.quantized import Quantized


class PackedMatrix(ABC):
    """A [rows, columns] matrix, or a stack of them, in a back end's own layout. References call `unpack`."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The shape, without any padding that the layout adds."""

    @abstractmethod
    def __getitem__(self, index: int | slice) -> "PackedMatrix":
        """One matrix of a stack, or the leading rows of a matrix, without a copy."""

    @abstractmethod
    def unpack(self) -> "Tensor | Quantized":
        """The matrix as it was before it was packed."""

    def __len__(self) -> int:
        return self.shape[0]
