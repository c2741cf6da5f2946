"""One entry point per op, which runs either its PyTorch definition or its Triton kernel.

The kernel of `ops.<file>.<name>` is `ops.kernels.<file>.<name>`, with the same arguments. It is
imported on first use, so that the definitions run where Triton is not installed.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, update_wrapper
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_use_kernels = ContextVar("use_kernels", default=False)


@contextmanager
def using_kernels(enabled: bool = True) -> Iterator[None]:
    token = _use_kernels.set(enabled)
    try:
        yield
    finally:
        _use_kernels.reset(token)


def kernels_in_use() -> bool:
    return _use_kernels.get()


class Op(Generic[P, R]):
    def __init__(self, definition: Callable[P, R]) -> None:
        self.definition = definition
        update_wrapper(self, definition)

    @cached_property
    def kernel(self) -> Callable[P, R]:
        package, _, file = self.definition.__module__.rpartition(".")
        return getattr(importlib.import_module(f"{package}.kernels.{file}"), self.definition.__name__)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.kernel if _use_kernels.get() else self.definition)(*args, **kwargs)
