"""RMSNorm and RoPE of one row, as parts of other kernels."""

from headrace.backends.cpu.kernels.language import called, inlined
from headrace.backends.cpu.kernels.pointers import present
from headrace.backends.cpu.kernels.vectors import fma, full, load, square_root, store, sum_of
from headrace.backends.cpu.target import LANES


@called
def norm_factor(x, width, norm):
    """The inverse of the row's RMS, or 1 if there is no norm."""
    if not (present(norm.weight) or present(norm.float_weight)):
        return 1.0
    return 1 / square_root(mean_square(x, width) + norm.eps)


@inlined
def mean_square(x, width):
    return sum_of_squares(x, width) / width


@inlined
def sum_of_squares(x, width):
    squares = full(0.0)
    for column in range(0, width, LANES):
        values = load(x + column, width - column)
        squares = fma(values, values, squares)
    return sum_of(squares)


@inlined
def load_normed(x, column, count, factor, norm):
    values = load(x + column, count)
    if present(norm.weight):
        values = values * factor * load(norm.weight + column, count)
    elif present(norm.float_weight):
        values = values * factor * load(norm.float_weight + column, count)
    if present(norm.bias):
        values += load(norm.bias + column, count)
    return values


@called
def write_normed(out, x, width, norm):
    factor = norm_factor(x, width, norm)
    for column in range(0, width, LANES):
        store(out + column, load_normed(x, column, width - column, factor, norm), width - column)


@called
def write_rotated(out, head, rope, token):
    """RoPE, which pairs column i with i + half. `out` may be `head`."""
    half = rope.width // 2
    angles = rope.table + rope.positions[token] * rope.width
    for column in range(0, half, LANES):
        count = half - column
        first = load(head + column, count)
        second = load(head + half + column, count)
        cos = load(angles + column, count)
        sin = load(angles + half + column, count)
        store(out + column, first * cos - second * sin, count)
        store(out + half + column, second * cos + first * sin, count)


@inlined
def write_rotated_head(out, head, width, rope, token):
    """The same for a head whose columns past RoPE's stay as they are. Up to a vector after it may be set to 0."""
    write_rotated(out, head, rope, token)
    for column in range(rope.width, width, LANES):
        store(out + column, load(head + column, width - column))
