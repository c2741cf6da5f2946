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
def _count_at_least(values, n, bound, BLOCK: tl.constexpr):
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        counts += ((at < n) & (tl.load(values + at, at < n) >= bound)).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def top_k_bound(values, n, k, BLOCK: tl.constexpr):
    """A bound that the k largest of n > k values reach, and no others unless they tie with the k-th.

    The maxima of BLOCK interleaved groups fit in registers, and their k-th largest is a close lower
    bound. Bisection from there reads memory only a few times, and for a small k usually once.
    """
    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        maxima = tl.maximum(maxima, tl.load(values + at, at < n, other=-float("inf")))
    highest = _to_key(tl.max(maxima))

    # The k-th largest of the maxima.
    low = _to_key(tl.full((), -float("inf"), tl.float32))
    high = highest
    while low < high:
        middle = (low + high + 1) >> 1
        reached = tl.sum((maxima >= _from_key(middle)).to(tl.int32)) >= k
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle - 1)

    # From there, a bound on all the values. It is exact already if each group has only one.
    high = tl.where(n <= BLOCK, low, highest)
    middle = low
    while low < high:
        count = _count_at_least(values, n, _from_key(middle), BLOCK)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count == k, middle, tl.where(count > k, high, tl.maximum(middle - 1, low)))
        middle = (low + high + 1) >> 1
    return _from_key(low)
