"""The k-th largest of a row of floats, exactly and without sorting."""

import triton
import triton.language as tl


@triton.jit
def _flip_negatives(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _to_key(value):
    """An integer that orders as the float does. Adding zero turns -0 into +0."""
    return _flip_negatives((value + 0.0).to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _from_key(key):
    return _flip_negatives(key.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def count_at_least(values, n, bound, BLOCK: tl.constexpr):
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        counts += ((at < n) & (tl.load(values + at, at < n) >= bound)).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _bound_maxima(values, n, least, most, BLOCK: tl.constexpr):
    """Find the maxima of BLOCK interleaved groups, which fit in registers. Returns a bound and the largest, as keys.

    At least `least` of the maxima reach the bound, and no more than `most` unless they tie.
    """
    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        maxima = tl.maximum(maxima, tl.load(values + at, at < n, other=-float("inf")))
    highest = _to_key(tl.max(maxima))

    low = _to_key(tl.full((), -float("inf"), tl.float32))
    high = highest
    while low < high:
        middle = (low + high + 1) >> 1
        count = tl.sum((maxima >= _from_key(middle)).to(tl.int32))
        low = tl.where(count >= least, middle, low)
        high = tl.where(count < least, middle - 1, tl.where(count <= most, middle, high))
    return low, highest


@triton.jit
def top_k_floor(values, n, k, BLOCK: tl.constexpr):
    """A bound that the k largest of n values reach, from one pass. If BLOCK is several times k, few others do."""
    low, _ = _bound_maxima(values, n, k, k + k // 4, BLOCK)
    return _from_key(low)


@triton.jit
def top_k_bound(values, n, k, BLOCK: tl.constexpr):
    """A bound that the k largest of n >= k values reach, and no others unless they tie with the k-th.

    It starts from a bound on the groups' maxima. Bisection from there reads memory usually once for a small k,
    and not at all if each group has only one value.
    """
    low, highest = _bound_maxima(values, n, k, k, BLOCK)
    high = tl.where(n <= BLOCK, low, highest)
    middle = low
    while low < high:
        count = count_at_least(values, n, _from_key(middle), BLOCK)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count == k, middle, tl.where(count > k, high, tl.maximum(middle - 1, low)))
        middle = (low + high + 1) >> 1
    return _from_key(low)
