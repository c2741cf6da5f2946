"""Tile sizes for attention and the indexer, and the rules that choose among them."""

from typing import NamedTuple

from headrace.backends.triton.launch import hardware, padded
from headrace.backends.triton.tiles.shared_memory import stages_that_fit
from headrace.backends.triton.tiles.tunable import Tunable


class AttentionTile(NamedTuple):
    """One program's queries, and the keys of one turn of its loop."""

    rows: int  # queries, over tokens and the heads that share their keys
    keys: int
    num_warps: int
    programs_per_sm: int = 1  # Split-KV cuts contexts until there are about this many,
    min_split_keys: int = 256  # but into splits no shorter than this.


WIDE_HEAD_BYTES = 256  # A head that is larger than this is "wide".
GQA_DECODE = Tunable(
    "gqa_decode",
    AttentionTile(rows=16, keys=64, num_warps=4, programs_per_sm=2),
    candidates=[AttentionTile(rows=16, keys=32, num_warps=4, programs_per_sm=4)],
)
GQA_DECODE_WIDE = AttentionTile(rows=16, keys=32, num_warps=4, programs_per_sm=2)
GQA_PREFILL = AttentionTile(rows=128, keys=64, num_warps=8, min_split_keys=1024)
GQA_PREFILL_WIDE = AttentionTile(rows=32, keys=32, num_warps=8, min_split_keys=1024)

MLA_ABSORBED_SHORT = AttentionTile(rows=16, keys=32, num_warps=8)
MLA_ABSORBED_TALL = AttentionTile(rows=64, keys=32, num_warps=8)
MLA_ABSORBED_FP32_KEYS = 16

MLA_EXPANDED = AttentionTile(rows=128, keys=64, num_warps=8)
MLA_EXPANDED_WIDE = AttentionTile(rows=128, keys=32, num_warps=8)
MLA_EXPANDED_FP32 = AttentionTile(rows=32, keys=32, num_warps=8)

# The indexer's rows are tokens, which a program scores one after another.
INDEXER = AttentionTile(rows=16, keys=128, num_warps=4, programs_per_sm=4, min_split_keys=128)
INDEXER_FP32 = INDEXER._replace(keys=32)


def paged_stages(tile_bytes: int, other_bytes: int) -> int:
    """`num_stages` for up to three key tiles in flight. Triton spends every other stage on the page table."""
    return 2 * stages_that_fit(3, tile_bytes, other_bytes) - 1


def gqa_tile(*, decode: bool, heads_per_kv_head: int, head_bytes: int) -> AttentionTile:
    """A tile holds at least the heads of one token that share their keys."""
    if head_bytes > WIDE_HEAD_BYTES:
        tile = GQA_DECODE_WIDE if decode else GQA_PREFILL_WIDE
    else:
        tile = GQA_DECODE.get() if decode else GQA_PREFILL
    return tile._replace(rows=max(tile.rows, padded(heads_per_kv_head)))


def absorbed_tile(*, short: bool, row_bytes: int, itemsize: int) -> AttentionTile:
    """The tall tile needs shared memory for its queries, and for twice as many keys."""
    tile = MLA_ABSORBED_TALL
    if short or 3 * tile.rows * row_bytes > hardware().shared_memory:
        tile = MLA_ABSORBED_SHORT
    if itemsize == 4:
        tile = tile._replace(keys=MLA_ABSORBED_FP32_KEYS)
    return tile


def expanded_tile(*, value_width: int, itemsize: int) -> AttentionTile:
    if itemsize == 4:
        return MLA_EXPANDED_FP32
    if value_width * itemsize > WIDE_HEAD_BYTES:
        return MLA_EXPANDED_WIDE
    return MLA_EXPANDED
