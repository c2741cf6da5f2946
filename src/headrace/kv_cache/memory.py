"""The cache's memory: [page, head, the fields of every layer], so one head of one page is one run of bytes."""

from torch import Tensor

from headrace.backends import Backend
from headrace.kv_cache.field import CacheField


def allocate_cache(fields: list[CacheField], backend: Backend, *, num_pages: int, page_size: int) -> Tensor:
    """Give each field its view. Nothing is written, so on a CPU a page takes memory only once it is used."""
    ((heads, dtype),) = {(field.heads, field.dtype or backend.dtype) for field in fields}
    sizes = [page_size * field.width for field in fields]
    memory = backend.new_cache((num_pages, heads, sum(sizes)), dtype)
    for field, part in zip(fields, memory.split(sizes, 2)):
        # Spelled out, since `view` may give a dimension of size 1 any stride.
        shape, strides = (num_pages, heads, page_size, field.width), (*memory.stride()[:2], field.width, 1)
        field.pages = part.as_strided(shape, strides)
    return memory
