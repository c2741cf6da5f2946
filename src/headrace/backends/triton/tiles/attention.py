"""Tile sizes for attention and the indexer, and the rules that choose among them.

Where a family has a smaller tile than the default, the default would spill registers on it, or not fit.
"""

from typing import NamedTuple

from headrace.backends.triton.launch import hardware, padded
from headrace.backends.triton.tiles.tunable import Tunable

_WARPGROUP_ROWS = 64  # of a product on the tensor cores of Hopper and Blackwell
_SCRATCH_BYTES = 2048  # of shared memory, for reductions and page numbers


class AttentionTile(NamedTuple):
    """One program's queries, and the keys of one turn of its loop."""

    rows: int  # queries, over tokens and the heads that share their keys
    keys: int
    num_warps: int
    buffers: int = 3  # the most tiles of keys in shared memory at once
    programs_per_sm: int = 1  # Split-KV cuts contexts until there are about this many,
    min_split_keys: int = 256  # but into splits no shorter than this.
    merges_apart: bool = False  # GQA's splits are merged in a launch of their own, as MLA's always are.
    transposed: bool = False  # Absorbed MLA's products have the keys as their rows.


WIDE_HEAD_BYTES = 256  # A head that is larger than this is "wide".
_GQA_DECODE = AttentionTile(rows=16, keys=64, num_warps=4, buffers=2, programs_per_sm=2)
GQA_DECODE = Tunable(
    "gqa_decode",
    _GQA_DECODE,
    candidates=[
        _GQA_DECODE._replace(keys=32, programs_per_sm=4),
        _GQA_DECODE._replace(buffers=3, min_split_keys=128),
        _GQA_DECODE._replace(min_split_keys=64, merges_apart=True),
    ],
)
GQA_DECODE_WIDE = _GQA_DECODE._replace(keys=32)

_GQA_PREFILL = AttentionTile(rows=128, keys=64, num_warps=8, min_split_keys=1024, merges_apart=True)
GQA_PREFILL = Tunable(
    "gqa_prefill",
    _GQA_PREFILL,
    families={"hopper": _GQA_PREFILL._replace(keys=128)},
    # Two of these fit on an SM, so one's softmax can run beside the other's products.
    candidates=[_GQA_PREFILL._replace(rows=64, num_warps=4, programs_per_sm=2)],
)
GQA_PREFILL_FP8 = Tunable(
    "gqa_prefill_fp8",
    _GQA_PREFILL,
    families={"ada": _GQA_PREFILL._replace(rows=64, keys=32, num_warps=4, programs_per_sm=2)},
)
GQA_PREFILL_SMALL = _GQA_PREFILL._replace(rows=32, keys=32)  # for wide heads that no larger tile has room for
GQA_PREFILL_256 = Tunable(
    "gqa_prefill_256",
    GQA_PREFILL_SMALL,
    families={"hopper": _GQA_PREFILL},
    candidates=[_GQA_PREFILL._replace(keys=32)],
)
GQA_PREFILL_256_FP8 = Tunable(
    "gqa_prefill_256_fp8",
    GQA_PREFILL_SMALL,
    families={"hopper": _GQA_PREFILL._replace(keys=16)},
)

SHORT_ROWS = 16
_MLA_SHORT = AttentionTile(rows=SHORT_ROWS, keys=32, num_warps=8, buffers=2, min_split_keys=64)
MLA_ABSORBED_SHORT = Tunable(
    "mla_absorbed_short",
    _MLA_SHORT,
    families={"hopper": _MLA_SHORT._replace(keys=64, num_warps=4, transposed=True)},
    candidates=[_MLA_SHORT._replace(keys=64, transposed=True)],
)
_MLA_TALL = AttentionTile(rows=64, keys=32, num_warps=8)
MLA_ABSORBED_TALL = Tunable(
    "mla_absorbed_tall",
    _MLA_TALL,
    families={"hopper": _MLA_TALL._replace(keys=64), "blackwell": _MLA_TALL._replace(buffers=4)},
)
MLA_ABSORBED_SHORT_FP8 = _MLA_SHORT
MLA_ABSORBED_TALL_FP8 = Tunable(
    "mla_absorbed_tall_fp8",
    _MLA_TALL,
    families={"blackwell": _MLA_SHORT},
)
MLA_ABSORBED_FP32 = _MLA_SHORT._replace(keys=16)

_MLA_EXPANDED = AttentionTile(rows=128, keys=64, num_warps=8, min_split_keys=1024)
_MLA_EXPANDED_HALF = _MLA_EXPANDED._replace(keys=32)
_MLA_EXPANDED_SMALL = _MLA_EXPANDED._replace(rows=32, keys=32, num_warps=4)
MLA_EXPANDED = Tunable(
    "mla_expanded",
    _MLA_EXPANDED,
    families={"ampere": _MLA_EXPANDED_HALF, "ada": _MLA_EXPANDED_HALF},
    candidates=[_MLA_EXPANDED_HALF._replace(rows=64, num_warps=4, programs_per_sm=2)],
)
MLA_EXPANDED_WIDE = Tunable(
    "mla_expanded_wide",
    _MLA_EXPANDED_HALF,
    families={
        "ampere": _MLA_EXPANDED_SMALL,
        "ada": _MLA_EXPANDED_SMALL,
        "blackwell": _MLA_EXPANDED_HALF._replace(rows=64),
    },
)
MLA_EXPANDED_FP32 = _MLA_EXPANDED._replace(rows=32, keys=32)

_INDEXER = AttentionTile(rows=128, keys=64, num_warps=4, programs_per_sm=2, min_split_keys=128)
INDEXER = Tunable(
    "indexer",
    _INDEXER,
    candidates=[
        _INDEXER._replace(rows=64, programs_per_sm=3),
        _INDEXER._replace(rows=256, keys=128, num_warps=8, programs_per_sm=1),
    ],
)
INDEXER_FP32 = _INDEXER._replace(rows=64, keys=32)


def num_stages(tile: AttentionTile, *, key_bytes: int, other_bytes: int) -> int:
    """The pipeline stages that give a tile as many of its buffers as fit in shared memory beside `other_bytes`."""
    card = hardware()
    free_bytes = card.shared_memory - other_bytes - _SCRATCH_BYTES
    buffers = min(tile.buffers, free_bytes // (tile.keys * key_bytes))
    has_warpgroups = card.family in ("hopper", "blackwell")
    reads_in_place = has_warpgroups and (tile.transposed or tile.rows >= _WARPGROUP_ROWS)
    if reads_in_place or card.family == "other":
        return max(buffers, 1)
    return max(buffers, 0) + 1  # The tile in use has moved to registers, and needs no buffer.


def gqa_tile(*, decode: bool, heads_per_kv_head: int, width: int, itemsize: int, is_fp8: bool) -> AttentionTile:
    """A tile holds at least the heads of one token that share their keys."""
    is_wide = width * itemsize > WIDE_HEAD_BYTES
    if decode:
        tile = GQA_DECODE_WIDE if is_wide else GQA_DECODE.get()
    elif width == 256 and itemsize == 2:
        tile = GQA_PREFILL_256_FP8.get() if is_fp8 else GQA_PREFILL_256.get()
    elif is_wide:
        tile = GQA_PREFILL_SMALL
    elif is_fp8:
        tile = GQA_PREFILL_FP8.get()
    else:
        tile = GQA_PREFILL.get()
    return tile._replace(rows=max(tile.rows, padded(heads_per_kv_head)))


def absorbed_tile(*, short: bool, row_bytes: int, itemsize: int, is_fp8: bool) -> AttentionTile:
    """The tall tile needs shared memory for its queries, and for twice as many keys."""
    if itemsize == 4:
        return MLA_ABSORBED_FP32
    if short or 3 * _MLA_TALL.rows * row_bytes > hardware().shared_memory:
        return MLA_ABSORBED_SHORT_FP8 if is_fp8 else MLA_ABSORBED_SHORT.get()
    return MLA_ABSORBED_TALL_FP8.get() if is_fp8 else MLA_ABSORBED_TALL.get()


def expanded_tile(*, value_width: int, itemsize: int) -> AttentionTile:
    if itemsize == 4:
        return MLA_EXPANDED_FP32
    if value_width * itemsize > WIDE_HEAD_BYTES:
        return MLA_EXPANDED_WIDE.get()
    return MLA_EXPANDED.get()


def indexer_tile(*, heads: int, itemsize: int) -> AttentionTile:
    """A tile holds all the heads of at least one token."""
    tile = INDEXER_FP32 if itemsize == 4 else INDEXER.get()
    return tile._replace(rows=max(tile.rows, padded(heads)))
