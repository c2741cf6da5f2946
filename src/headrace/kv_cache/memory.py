"""The cache's memory: [page, head, the fields of every layer], so one head of one page is one run of bytes."""

from torch import Tensor

from headrace.backends import Backend
from headrace.cache_groups import Group
from headrace.kv_cache.field import CacheField
from headrace.kv_cache.layout import CacheLayout


class KVCache:
    """One rank's memory for each group. It starts with one page in each, which is enough for the profile run."""

    def __init__(self, layout: CacheLayout, backend: Backend) -> None:
        self.layout = layout
        self._backend = backend
        self.shrink()

    @property
    def page_format(self) -> str:
        """What two instances' pages must have in common. The pool's keys cover this text, so it must not change."""
        labels = {"full": "", "window": f"window {self.layout.window} ", "state": "state "}
        parts = [f"{labels[group]}{cache.dtype} {cache[0, 0].nbytes}" for group, cache in sorted(self.tensors.items())]
        return " ".join([str(self._backend.dtype), *parts])

    def allocate(self, sizes: dict[Group, int]) -> None:
        """Replace the memory with so many pages for each group that the model has."""
        layout = self.layout
        self.sizes = {group: sizes[group] for group in layout.fields}
        self.bounded_groups = layout.bounded_groups(self.sizes)
        self.tensors = {
            group: allocate_cache(fields, self._backend, num_pages=sizes[group], page_size=layout.page_sizes[group])
            for group, fields in layout.fields.items()
        }

    def shrink(self) -> None:
        self.allocate(dict.fromkeys(self.layout.fields, 1))


def allocate_cache(fields: list[CacheField], backend: Backend, *, num_pages: int, page_size: int) -> Tensor:
    """Give each field its view. Nothing is written, so on a CPU a page takes memory only once it is used."""
    ((heads, dtype),) = {(field.heads, field.dtype or backend.dtype) for field in fields}
    sizes = [page_size * field.width for field in fields]
    memory = backend.new_cache((num_pages, heads, sum(sizes)), dtype)
    for field, part in zip(fields, memory.split(sizes, 2)):
        # Spelled out, since `view` may give a dimension of size 1 any stride.
        strides = (*memory.stride()[:2], field.width, 1)
        field.pages = part.as_strided((num_pages, heads, page_size, field.width), strides)
    return memory
