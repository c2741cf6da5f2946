"""The interface of a weight matrix that a back end has laid out for its own kernels."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class PackedMatrix(ABC):
    """A [rows, columns] matrix in a back end's own layout. References read it through `unpack`."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The rows and columns of the matrix, without any padding that the layout adds."""

    @abstractmethod
    def __getitem__(self, rows: slice) -> "PackedMatrix":
        """The leading rows, as in `matrix[:count]`, without a copy."""

    @abstractmethod
    def unpack(self) -> Tensor:
        """The matrix as an ordinary row-major tensor."""

    def __len__(self) -> int:
        return self.shape[0]
