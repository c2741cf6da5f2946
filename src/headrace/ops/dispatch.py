"""One entry point for each op, which runs the active back end's kernel, or else the op's reference."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import update_wrapper
from types import MappingProxyType
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# From an op's name to a function with the same arguments.
KernelTable = Mapping[str, Callable[..., Any]]
NO_KERNELS: KernelTable = MappingProxyType({})

_active_kernels = ContextVar("active_kernels", default=NO_KERNELS)


@contextmanager
def using_kernels(kernels: KernelTable | None = None) -> Iterator[None]:
    """Run ops with these kernels. A host engine, which has no back end, passes none and gets Triton's."""
    if kernels is None:
        kernels = pkgutil.resolve_name("headrace.backends.triton.backend:KERNELS")
    token = _active_kernels.set(kernels)
    try:
        yield
    finally:
        _active_kernels.reset(token)


class Op(Generic[P, R]):
    """Decorates an op's reference: plain PyTorch, which runs on any device and which kernels are tested against."""

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference = reference
        self.name = reference.__name__
        update_wrapper(self, reference)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return _active_kernels.get().get(self.name, self.reference)(*args, **kwargs)
