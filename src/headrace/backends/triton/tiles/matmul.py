"""Tile sizes for the matrix products, and the rules that choose among them."""

from typing import NamedTuple

from headrace.backends.triton.launch import cdiv, hardware, padded
from headrace.backends.triton.tiles.shared_memory import stages_that_fit
from headrace.backends.triton.tiles.tunable import Tunable
from headrace.ops.quantized import NARROWEST_GROUP

# Up to here a product waits on its weights, so quantizing the activations would gain nothing.
FEW_TOKENS = 32


class MatmulTile(NamedTuple):
    """One program's part of a product. In a table, `block_k` and `num_stages` are upper limits."""

    tokens: int
    rows: int  # of the weight
    block_k: int
    num_warps: int = 4
    num_stages: int = 4
    weights_first: bool = False  # whether they are the tensor cores' first operand
    splits: int = 1  # of K, among programs
    prefetch_bytes: int = 0  # of each row, while the kernel before still runs
    is_one_wave: bool = False  # whether the programs are so few that all run at once, with any number of registers


class GemvTile(NamedTuple):
    """The limits of a program's part of one token's product."""

    block_k: int
    block_bytes: int  # of weights, over all its rows


GEMV = Tunable(
    "gemv",
    GemvTile(block_k=1024, block_bytes=8192),
    candidates=[GemvTile(1024, 4096), GemvTile(1024, 16_384), GemvTile(2048, 16_384)],
)

# A few tokens wait on the weights, so a tile is only as tall as still gives nearly every SM a program.
LINEAR_TALL = Tunable(
    "linear_tall",
    MatmulTile(tokens=64, rows=64, block_k=128),
    candidates=[
        MatmulTile(tokens=64, rows=64, block_k=128, weights_first=True),
        MatmulTile(tokens=64, rows=64, block_k=128, num_stages=6),
    ],
)
LINEAR_SHORT = (
    MatmulTile(tokens=64, rows=32, block_k=256),
    MatmulTile(tokens=64, rows=16, block_k=256),
)
# 8-bit weights that are widened need more stages to keep as many bytes in flight.
LINEAR_WIDENING = Tunable(
    "linear_widening",
    MatmulTile(tokens=64, rows=64, block_k=128, num_stages=6, weights_first=True),
    candidates=[
        MatmulTile(tokens=64, rows=64, block_k=256, weights_first=True),
        MatmulTile(tokens=64, rows=128, block_k=128, num_warps=8, weights_first=True),
        MatmulTile(tokens=64, rows=64, block_k=128, num_stages=8),
    ],
)
LINEAR_PREFETCH_BYTES = Tunable("linear_prefetch_bytes", 1024, candidates=[0, 2048])
# Split-K keeps the tile tall, so that fewer programs read each token, but it takes a second launch.
LINEAR_PREFERS_SPLITS = Tunable("linear_prefers_splits", False, candidates=[True])
LINEAR_WIDENING_PREFERS_SPLITS = Tunable("linear_widening_prefers_splits", True, candidates=[False])
MIN_SPLIT_K = 4096  # A shallower product is not worth that launch,
MIN_SPLIT_DEPTH = 1024  # and a shallower split would hardly fill its pipeline.

# With 8-bit inputs. A sum for each group of scales takes registers, and so do a residual and int32 sums.
_SQUARE_8_BIT = MatmulTile(tokens=128, rows=128, block_k=128, num_warps=8)
LINEAR_8_BIT = Tunable(
    "linear_8_bit",
    MatmulTile(tokens=128, rows=256, block_k=128, num_warps=8),
    families={"ada": _SQUARE_8_BIT},
)
LINEAR_8_BIT_FEW_REGISTERS = _SQUARE_8_BIT
LINEAR_8_BIT_GROUPED = Tunable(
    "linear_8_bit_grouped",
    MatmulTile(tokens=64, rows=128, block_k=128),
    candidates=[_SQUARE_8_BIT],
)
LINEAR_8_BIT_SMALL = MatmulTile(tokens=64, rows=64, block_k=128)  # if a larger tile would leave SMs idle

# A tile holds most experts' whole share of the tokens, until the work is bound by arithmetic.
FEW_ROUTES = 12  # for each expert, on average
SOME_ROUTES = 56
EXPERTS_FEW_ROUTES = Tunable(
    "experts_few_routes",
    MatmulTile(tokens=16, rows=64, block_k=128),
    candidates=[
        MatmulTile(tokens=16, rows=128, block_k=128),
        MatmulTile(tokens=16, rows=64, block_k=128, weights_first=True),
    ],
)
EXPERTS_WIDENING = Tunable(
    "experts_widening",
    MatmulTile(tokens=16, rows=64, block_k=128, weights_first=True),
    candidates=[
        MatmulTile(tokens=16, rows=128, block_k=128, weights_first=True),
        MatmulTile(tokens=16, rows=64, block_k=128),
    ],
)
EXPERTS_SOME_ROUTES = Tunable(
    "experts_some_routes",
    MatmulTile(tokens=64, rows=128, block_k=64),
    candidates=[MatmulTile(tokens=64, rows=128, block_k=128, num_stages=3)],
)
EXPERTS_MANY_ROUTES = Tunable(
    "experts_many_routes",
    MatmulTile(tokens=128, rows=256, block_k=64, num_warps=8),
    families={"ada": MatmulTile(tokens=128, rows=128, block_k=64, num_warps=8, num_stages=3)},
)
EXPERTS_FP32 = MatmulTile(tokens=16, rows=64, block_k=64)
EXPERTS_8_BIT_FEW_ROUTES = MatmulTile(tokens=16, rows=128, block_k=128)
EXPERTS_8_BIT_SOME_ROUTES = MatmulTile(tokens=64, rows=128, block_k=128)
EXPERTS_8_BIT_MANY_ROUTES = _SQUARE_8_BIT
# Its rows are of all the token's experts.
EXPERTS_GEMV_DOWN = Tunable(
    "experts_gemv_down",
    MatmulTile(tokens=1, rows=2, block_k=256, num_stages=1),
    candidates=[MatmulTile(tokens=1, rows=4, block_k=256, num_stages=1)],
)
EXPERTS_GEMV_DOWN_GROUPED = MatmulTile(tokens=1, rows=4, block_k=256, num_stages=1)

# For weights that `widening` reads. With one token, a thread takes a run from each of a program's rows. More rows
# share the work on the token, and fewer warps have less to add up between them.
WIDENED_GEMV_ROWS = Tunable("widened_gemv_rows", 8, candidates=[4, 16])
WIDENED_GEMV_WARPS_PER_SM = Tunable("widened_gemv_warps_per_sm", 8, candidates=[4, 16])
WIDENED_GEMV_DOWN_ROWS = Tunable("widened_gemv_down_rows", 4, candidates=[2, 8])
WIDENED_FEW_TOKENS = Tunable(
    "widened_few_tokens",
    MatmulTile(tokens=FEW_TOKENS, rows=32, block_k=256),
    candidates=[
        MatmulTile(tokens=FEW_TOKENS, rows=64, block_k=128),
        MatmulTile(tokens=FEW_TOKENS, rows=64, block_k=256),
    ],
)
WIDENED_SOME_TOKENS = MatmulTile(tokens=64, rows=64, block_k=128)
# A weight is widened again for each tile of tokens, so this one is long in tokens.
WIDENED_MANY_TOKENS = Tunable(
    "widened_many_tokens",
    MatmulTile(tokens=128, rows=128, block_k=64, num_warps=8, num_stages=3),
    candidates=[MatmulTile(tokens=256, rows=128, block_k=64, num_warps=8, num_stages=3)],
)
WIDENED_FP32 = MatmulTile(tokens=16, rows=64, block_k=64)
WARP = 32  # threads

# MLA's matrix for each head. A few tokens wait on the weights, which small tiles spread over every SM.
HEAD_LINEAR_FEW_TOKENS = MatmulTile(tokens=16, rows=32, block_k=128)
HEAD_LINEAR = MatmulTile(tokens=64, rows=128, block_k=64)


def prefers_cublas(tokens: int, weight_bytes: int) -> bool:
    """Every program of ours reads all the tokens, so past a few dozen cuBLAS wins, unless launches dominate."""
    is_small = weight_bytes <= 2**24
    return tokens > (64 if is_small else 32)


def gemv_tile(rows: int, k: int, weight_itemsize: int) -> MatmulTile:
    """For one token: many small programs, so that enough loads are in flight to fill the memory bus."""
    limits = GEMV.get()
    block_k = min(padded(k), limits.block_k)
    most_rows = limits.block_bytes // min(weight_itemsize, 2) // block_k
    num_sms = hardware().num_sms
    tile_rows = min(padded(rows // (8 * num_sms), least=2), most_rows)
    is_one_wave = cdiv(rows, tile_rows) <= 2 * num_sms
    return MatmulTile(tokens=1, rows=tile_rows, block_k=block_k, num_stages=1, is_one_wave=is_one_wave)


def linear_tile(*, tokens: int, rows: int, k: int, group: int, itemsize: int, weight_itemsize: int) -> MatmulTile:
    """For a few tokens that are not quantized."""
    if weight_itemsize == 1:
        tall = LINEAR_WIDENING.get()
        prefers_splits = LINEAR_WIDENING_PREFERS_SPLITS.get()
        short = [tile._replace(num_stages=2 * tile.num_stages) for tile in LINEAR_SHORT]
    else:
        tall = LINEAR_TALL.get()
        prefers_splits = LINEAR_PREFERS_SPLITS.get()
        short = list(LINEAR_SHORT)
    max_block_k = min(padded(k), group)
    if itemsize == 4:
        max_block_k = min(max_block_k, 64)
    if padded(tokens) >= tall.tokens:
        max_block_k = min(max_block_k, 128)

    for tile in tall, *short:
        tile = tile._replace(tokens=min(tile.tokens, padded(tokens)))
        tile = _fit(tile, max_block_k, itemsize=itemsize, weight_itemsize=weight_itemsize)
        row_tiles = cdiv(rows, tile.rows)
        splits = _splits_to_fill(row_tiles, k=k, block_k=tile.block_k)
        if _fills_sms(row_tiles * splits) and (splits == 1 or prefers_splits):
            break
    return tile._replace(splits=splits, prefetch_bytes=LINEAR_PREFETCH_BYTES.get())


def _fills_sms(programs: int) -> bool:
    return programs >= 0.95 * hardware().num_sms


def _splits_to_fill(row_tiles: int, *, k: int, block_k: int) -> int:
    """The fewest equal splits of K that give nearly every SM a program, or else the most that there can be."""
    if k < MIN_SPLIT_K:
        return 1
    possible = [1] + [splits for splits in range(2, k // MIN_SPLIT_DEPTH + 1) if k % (splits * block_k) == 0]
    return next((splits for splits in possible if _fills_sms(row_tiles * splits)), possible[-1])


def linear_8_bit_tile(*, tokens: int, rows: int, k: int, group: int, few_registers: bool) -> MatmulTile:
    if group < k:
        tile = LINEAR_8_BIT_GROUPED.get()
    elif few_registers:
        tile = LINEAR_8_BIT_FEW_REGISTERS
    else:
        tile = LINEAR_8_BIT.get()
    if cdiv(tokens, tile.tokens) * cdiv(rows, tile.rows) < 0.7 * hardware().num_sms:
        tile = LINEAR_8_BIT_SMALL
    max_block_k = min(padded(k, least=NARROWEST_GROUP), group)
    return _fit(tile, max_block_k, itemsize=1, weight_itemsize=1)


def experts_tile(routes_per_expert: float, *, group: int, itemsize: int, weight_itemsize: int) -> MatmulTile:
    """For tokens that are not quantized. If the weights are, the step has only a few."""
    if itemsize == 4:
        tile = EXPERTS_FP32
    elif weight_itemsize == 1:
        tile = EXPERTS_WIDENING.get()
    elif routes_per_expert <= FEW_ROUTES:
        tile = EXPERTS_FEW_ROUTES.get()
    elif routes_per_expert <= SOME_ROUTES:
        tile = EXPERTS_SOME_ROUTES.get()
    else:
        tile = EXPERTS_MANY_ROUTES.get()
    return _fit(tile, group, itemsize=itemsize, weight_itemsize=weight_itemsize)


def experts_8_bit_tile(routes_per_expert: float, *, k: int, group: int, out_group: int | None) -> MatmulTile:
    """`group` is the input's. With an `out_group` the SwiGLU's output is quantized, a group to each tile."""
    if routes_per_expert <= FEW_ROUTES:
        tile = EXPERTS_8_BIT_FEW_ROUTES
    elif routes_per_expert <= SOME_ROUTES or group < k:  # A sum for each group needs registers of its own.
        tile = EXPERTS_8_BIT_SOME_ROUTES
    else:
        tile = EXPERTS_8_BIT_MANY_ROUTES
    if out_group:
        tile = tile._replace(rows=2 * out_group)  # gate and up
    if tile.rows > 128:
        tile = tile._replace(num_warps=8)
    return _fit(tile, group, itemsize=1, weight_itemsize=1)


def experts_gemv_down_tile(k: int, group: int) -> MatmulTile:
    tile = EXPERTS_GEMV_DOWN_GROUPED if group < k else EXPERTS_GEMV_DOWN.get()
    return tile._replace(block_k=min(tile.block_k, padded(k), group))


def widened_gemv_tile(rows: int, k: int, *, run: int) -> MatmulTile:
    """For one token. A program has as few warps as still keep enough loads in flight."""
    num_sms = hardware().num_sms
    tile_rows = min(WIDENED_GEMV_ROWS.get(), padded(rows // (2 * num_sms), least=2))
    wanted_warps = cdiv(WIDENED_GEMV_WARPS_PER_SM.get() * num_sms, cdiv(rows, tile_rows))
    warps = min(padded(wanted_warps, least=1), padded(cdiv(k, WARP * run), least=1), 4)
    return MatmulTile(tokens=1, rows=tile_rows, block_k=warps * WARP * run, num_warps=warps, num_stages=1)


def widened_gemv_down_tile(k: int, *, run: int, routes: int) -> MatmulTile:
    """Each of the token's routes gets up to a warp."""
    threads = min(padded(k // run, least=1), WARP)
    warps = min(cdiv(threads * routes, WARP), 16)
    return MatmulTile(tokens=1, rows=WIDENED_GEMV_DOWN_ROWS.get(), block_k=threads * run, num_warps=warps, num_stages=1)


def widened_linear_tile(*, tokens: int, rows: int, k: int, itemsize: int) -> MatmulTile:
    tile = _widened_tile(tokens, k=k, itemsize=itemsize, is_large=_fills_sms(cdiv(tokens, 128) * cdiv(rows, 128)))
    if tokens > FEW_TOKENS:
        return tile
    splits = _splits_to_fill(cdiv(rows, tile.rows), k=k, block_k=tile.block_k)
    return tile._replace(splits=splits, prefetch_bytes=LINEAR_PREFETCH_BYTES.get())


def widened_experts_tile(routes_per_expert: float, *, k: int, itemsize: int) -> MatmulTile:
    if routes_per_expert <= FEW_ROUTES:
        tokens = 16
    elif routes_per_expert <= SOME_ROUTES:
        tokens = 64
    else:
        tokens = 128
    return _widened_tile(tokens, k=k, itemsize=itemsize, is_large=True)


def _widened_tile(tokens: int, *, k: int, itemsize: int, is_large: bool) -> MatmulTile:
    """`is_large` says that the largest tile would leave no SM idle."""
    if itemsize == 4:
        tile = WIDENED_FP32
    elif tokens <= FEW_TOKENS:
        tile = WIDENED_FEW_TOKENS.get()._replace(tokens=padded(tokens))
    elif tokens <= WIDENED_SOME_TOKENS.tokens or not is_large:
        tile = WIDENED_SOME_TOKENS
    else:
        tile = WIDENED_MANY_TOKENS.get()
    # A weight is counted at the tokens' size, which leaves room for its scales and for the widened tile.
    return _fit(tile, padded(k, least=NARROWEST_GROUP), itemsize=itemsize, weight_itemsize=itemsize)


def head_linear_tile(*, tokens: int, rows: int, k: int, itemsize: int) -> MatmulTile:
    if tokens <= FEW_TOKENS:
        tile = HEAD_LINEAR_FEW_TOKENS
    else:
        tile = HEAD_LINEAR._replace(rows=min(HEAD_LINEAR.rows, padded(rows)))
    return _fit(tile, padded(k), itemsize=itemsize, weight_itemsize=itemsize)


def _fit(tile: MatmulTile, max_block_k: int, *, itemsize: int, weight_itemsize: int) -> MatmulTile:
    """Cut a table's tile down to a product's depth or group of scales, and to the shared memory."""
    block_k = min(tile.block_k, max_block_k)
    stage_bytes = (tile.tokens * itemsize + tile.rows * weight_itemsize) * block_k
    return tile._replace(block_k=block_k, num_stages=stages_that_fit(tile.num_stages, stage_bytes))
