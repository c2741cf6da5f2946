"""Rows and steps for testing ops without an engine."""

import random
from array import array

import torch

from headrace import ops
from headrace.backends.triton.backend import KERNELS
from headrace.messages import NewRequest, Plan, Sampling
from headrace.runner.request_table import add_request, pack_batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.bfloat16, torch.float32]
# A reference rounds after each of its steps, where a kernel keeps fp32.
_TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def assert_close(actual, expected):
    """Each row's error is small beside that row's own size. A long context's output is far smaller than 1."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    tolerance = _TOLERANCES[expected.dtype]
    error = torch.where(actual == expected, 0, actual.double() - expected.double()).abs()
    size = expected.double().nan_to_num(posinf=0, neginf=0).abs()
    assert (_row_rms(error) <= tolerance * _row_rms(size)).all(), (_row_rms(error) / _row_rms(size)).max()
    assert (error <= 3 * tolerance * (size + _row_rms(size))).all()


def _row_rms(x):
    return x.norm(dim=-1, keepdim=True) / max(x.shape[-1], 1) ** 0.5


def assert_accurate(actual, exact):
    """Against an fp32 result: the error is a few roundings of `actual`'s dtype, relative to the values' size."""
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[actual.dtype]
    error = (actual.float() - exact).abs()
    size = exact.square().mean().sqrt()
    assert error.square().mean().sqrt() <= tolerance * size
    assert (error <= 10 * tolerance * (size + exact.abs())).all()


def rope_table(positions, width):
    angles = torch.arange(positions, device=DEVICE)[:, None] * torch.rand(width // 2, device=DEVICE)
    return torch.cat([angles.cos(), angles.sin()], 1)


class Batch:
    """Requests given as (cached tokens, new tokens), on shuffled rows and pages."""

    def __init__(self, requests, page_size=4, vocab=50, samplings=None, first_page=0, device=DEVICE):
        rng = random.Random(0)
        requests = sorted(requests, key=lambda request: (request[1] > 1, request[1] > 1 and request[0] == 0))
        starts, counts = map(list, zip(*requests))
        self.lengths = [start + count for start, count in requests]
        sizes = [-(-length // page_size) for length in self.lengths]
        self.num_pages = first_page + sum(sizes) + 2
        free = rng.sample(range(first_page, self.num_pages), sum(sizes))
        self.pages = [[free.pop() for _ in range(size)] for size in sizes]
        self.rows = ops.RequestTable(len(requests) + 3, max(self.lengths) + 8, page_size, vocab, device)
        row_ids = rng.sample(range(len(requests) + 3), len(requests))
        self.tokens = [rng.choices(range(vocab), k=length) for length in self.lengths]
        for index, (row, tokens, pages) in enumerate(zip(row_ids, self.tokens, self.pages)):
            sampling = samplings[index] if samplings else Sampling()
            # The last page reaches the row with the step, as it does when a sequence grows.
            add_request(
                self.rows,
                NewRequest(row, array("i", tokens).tobytes(), len(tokens) // 2, pages[:-1], sampling, frozenset({2})),
            )
        decodes = counts.count(1)
        self.plan = Plan(row_ids, starts, counts, [pages[-1] for pages in self.pages], decodes, sum(counts))
        self.shape = ops.StepShape(sum(counts), decodes, len(counts) - decodes)
        self.buffer = torch.zeros(1 + 4 * len(self.rows.tokens), dtype=torch.int32, device=device)
        pack_batch(self.plan, self.buffer)

    def step(self):
        return ops.build_step.reference(self.rows, self.buffer, self.shape, self.plan)

    def kernel_step(self, padded=False, kernels=None):
        """Padded, it is what a graph sees: larger bounds, and no plan."""
        build_step = kernels.build_step if kernels else KERNELS["build_step"]
        tokens, decodes, prompts = self.shape
        if not padded:
            return build_step(self.rows, self.buffer, self.shape, self.plan)
        shape = ops.StepShape(tokens + 3, decodes + 3, prompts and prompts + 2)
        return build_step(self.rows, self.buffer, shape, Plan())

    def cache(self, heads, width, dtype):
        """The middle layer of three: random where tokens are cached, and NaN everywhere else."""
        size = self.rows.page_size
        memory = torch.full((self.num_pages, heads, 3, size, width), torch.nan, dtype=dtype, device=self.buffer.device)
        cache = memory[:, :, 1]
        generator = torch.Generator().manual_seed(0)
        for pages, start in zip(self.pages, self.plan.starts):
            positions = torch.arange(start)
            values = torch.randn(start, heads, width, generator=generator).to(cache)
            cache[torch.tensor(pages)[positions // size], :, positions % size] = values
        return cache


def assert_same_cache(actual, expected):
    assert torch.equal(actual._base.isnan(), expected._base.isnan())
    assert_close(actual.nan_to_num(), expected.nan_to_num())
