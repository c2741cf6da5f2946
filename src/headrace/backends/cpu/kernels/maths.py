"""Elementary functions of vectors."""

import math

from headrace.backends.cpu.kernels.language import inlined
from headrace.backends.cpu.kernels.vectors import (
    absolute,
    bits_of,
    fma,
    from_bits,
    maximum,
    to_floats,
    where,
)

LN_2 = math.log(2)
LOG2_E = 1 / LN_2
_EXP2_SERIES = tuple(LN_2**power / math.factorial(power) for power in range(6))
_ROUNDING = 1.5 * 2**23 + 127  # Adding it leaves the nearest integer, as a biased exponent, in the lowest bits.
_ROOT_HALF_BITS = 0x3F3504F3


@inlined
def exp2(x):
    """For x up to 127, within 3e-6 of its size. It is exactly 1 at 0, exactly 0 from -127 down, and keeps NaN."""
    x = maximum(-127.0, x)
    shifted = x + _ROUNDING
    fraction = x - (shifted - _ROUNDING)
    series = fma(fraction, _EXP2_SERIES[5], _EXP2_SERIES[4])
    series = fma(fraction, series, _EXP2_SERIES[3])
    series = fma(fraction, series, _EXP2_SERIES[2])
    series = fma(fraction, series, _EXP2_SERIES[1])
    series = fma(fraction, series, _EXP2_SERIES[0])
    return series * from_bits(bits_of(shifted) << 23)


@inlined
def log(x):
    """For positive, normal x. It is split into a power of two and a mantissa near 1, which takes atanh's series."""
    bits = bits_of(x) + ((127 << 23) - _ROOT_HALF_BITS)
    exponent = to_floats((bits >> 23) - 127)
    mantissa = from_bits((bits & 0x7FFFFF) + _ROOT_HALF_BITS)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(square, 2 / 9, 2 / 7)
    series = fma(square, series, 2 / 5)
    series = fma(square, series, 2 / 3)
    series = fma(square, series, 2.0)
    return fma(exponent, LN_2, series * ratio)


@inlined
def log1p(x):
    """The last factor undoes the rounding of 1 + x."""
    rounded = x + 1.0
    return where(rounded == 1.0, x, log(rounded) * (x / (rounded - 1.0)))


@inlined
def softplus(x):
    return maximum(0.0, x) + log1p(exp2(absolute(x) * -LOG2_E))


@inlined
def sigmoid(x):
    return 1.0 / _one_plus_exp_of_minus(x)


@inlined
def silu(x):
    return x / _one_plus_exp_of_minus(x)


@inlined
def _one_plus_exp_of_minus(x):
    return 1.0 + exp2(maximum(-88.0, x) * -LOG2_E)
