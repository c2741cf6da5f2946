"""Which prefills leave their graph, in which MLA is always absorbed, for an eager step that can expand it."""

import pytest
from support.reference import load

from headrace.backends.cuda_graphs import CUDA_GRAPH_SIZES
from headrace.messages import Plan
from headrace.parallel_config import ParallelConfig
from headrace.runner.graphs import Buckets, covering


def size_of(cached, new):
    return Plan(rows=[0], starts=[cached], counts=[new], num_tokens=new).batch_size


def has_graph(size, dense_mla_heads):
    buckets = Buckets(
        CUDA_GRAPH_SIZES,
        max_seqs=8,
        max_tokens=1024,
        max_drafting_seqs=0,
        draft_width=1,
        parallel_config=ParallelConfig(),
        dense_mla_heads=dense_mla_heads,
    )
    return buckets.fit_forward(size, drafting=False) is not None


@pytest.mark.parametrize(
    "cached, new, dense_mla_heads, expected",
    [
        (0, 1024, 16, True),
        (8000, 1024, 16, False),
        (2000, 512, 16, True),
        (2000, 512, 128, False),
        (160_000, 128, 128, True),  # Absorption is the cheaper form for so few queries.
        (160_000, 1024, 0, True),  # Other attention does the same work in a graph as outside one.
    ],
)
def test_only_prefills_that_expansion_would_speed_up_run_eagerly(cached, new, dense_mla_heads, expected):
    assert has_graph(size_of(cached, new), dense_mla_heads) == expected


def test_replicas_leave_their_graphs_together():
    assert not has_graph(covering(size_of(0, 16), [size_of(8000, 1024)]), dense_mla_heads=16)


@pytest.mark.slow
@pytest.mark.parametrize("family, expected", [("deepseek-v3", False), ("deepseek-v3.2", True), ("qwen3", True)])
def test_the_limit_is_for_dense_mla_alone(tiny, family, expected):
    with load(tiny(family)[0]) as llm:
        size = size_of(0, 16)
        size.excess_pairs = 2**30
        assert (llm.engine.ranks.runner.buckets.fit_forward(size, drafting=False) is not None) == expected
