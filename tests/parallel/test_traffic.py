"""The collectives and bytes of one more layer are those that docs/scaling.md states.

One rank runs alone on PyTorch's fake process group, and every call to a collective is recorded.
"""

from collections import Counter
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from support import tiny_models
from support.layouts import name_of, options_of
from torch.testing._internal.distributed.fake_pg import FakeStore

from headrace import ops
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.messages import NewRequest, Plan, Sampling
from headrace.parallel import ExpertExchange, Group, Mesh, experts, mesh, tensor
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner

# The small models' sizes, in bytes of fp32.
HIDDEN, HEAD, LATENT, ROPE, INDEX_KEY, TOP_K, ROUTES = 4 * 72, 4 * 12, 4 * 40, 4 * 12, 4 * 20, 10, 4
HEADS, PAGE, DECODES, CONTEXT, NEW = 6, 4, 3, 16, 8


def traffic(monkeypatch, folder, layout, plan, **settings):
    """(collective, bytes that this rank puts in) -> calls"""
    calls = Counter()

    def recorder(name):
        def record(*tensors, async_op=False, **_):
            calls[name, tensors[-1].nbytes] += 1
            if len(tensors) == 2:  # as if every peer had sent what this rank did
                out, x = (each.view(-1) for each in tensors)
                out.copy_(x.repeat(-(-len(out) // len(x)))[: len(out)])
            return type("Work", (), {"wait": lambda: None})

        return record

    for owner, name in (
        (dist, "all_reduce"),
        (dist, "all_to_all_single"),
        (mesh, "_all_gather"),
        (mesh, "_reduce_scatter"),
    ):
        monkeypatch.setattr(owner, name, recorder(name.strip("_").removesuffix("_single")))
    settings |= {"device": "cpu", "skip_tokenizer_init": True, "block_size": PAGE, "num_gpu_blocks_override": 64}
    options = EngineConfig(model=str(folder), **settings, **options_of(layout))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ParallelConfig.of(options).world_size)
    try:
        runner = Runner(Checkpoint(options), Mesh.connect(ParallelConfig.of(options)))
        runner.start()
        runner.execute(plan).sample()
    finally:
        dist.destroy_process_group()
    return calls


def plan_of(requests, start, count):
    pages = -(-(start + count) // PAGE)
    new_requests = [
        NewRequest(row, bytes(4 * (start + count)), start + count, list(range(pages)), Sampling(), frozenset())
        for row in range(requests)
    ]
    decodes = requests * (count == 1)
    return Plan(
        list(range(requests)),
        [start] * requests,
        [count] * requests,
        [pages - 1] * requests,
        decodes,
        requests * count,
        new_requests,
    )


def per_layer(monkeypatch, tmp_path, family, layout, plan, **settings):
    totals = []
    for layers in (2, 3):
        one_kv_head = {"num_key_value_heads": 1} if family == "llama" else {}
        tiny_models.save(family, tmp_path / str(layers), num_hidden_layers=layers, **one_kv_head)
        totals.append(traffic(monkeypatch, tmp_path / str(layers), layout, plan, **settings))
    return sorted((totals[1] - totals[0]).elements())


SUMS = [("all_reduce", HIDDEN)] * 2
MLA_DECODE = [("all_gather", HEADS // 2 * (LATENT + ROPE)), ("all_to_all", HEADS * (LATENT + 4))]


@pytest.mark.parametrize(
    "family, layout, per_token",
    [
        ("llama", {"tp": 2}, SUMS),
        ("llama", {"dp": 2}, []),
        ("deepseek-v3", {"tp": 2, "ep": True}, SUMS),
        ("deepseek-v3", {"dp": 2, "ep": True}, [("all_gather", HIDDEN + 8 * ROUTES), ("reduce_scatter", 2 * HIDDEN)]),
        ("llama", {"tp": 2, "dcp": 2}, [*SUMS, ("all_gather", HEADS // 2 * HEAD), ("all_to_all", HEADS * (HEAD + 4))]),
        ("llama", {"pcp": 2}, [("all_gather", HEADS * (HEAD + 4))]),
        ("deepseek-v3", {"tp": 2, "dcp": 2}, SUMS + MLA_DECODE),
        ("deepseek-v3.2", {"tp": 2, "dcp": 2}, [*SUMS, *MLA_DECODE, ("all_gather", 8 * TOP_K)]),
    ],
    ids=lambda value: "" if isinstance(value, list) else name_of(value),
)
def test_decode(monkeypatch, tmp_path, family, layout, per_token):
    calls = per_layer(monkeypatch, tmp_path, family, layout, plan_of(DECODES, CONTEXT, 1))
    assert calls == sorted((name, DECODES * size) for name, size in per_token)


@pytest.mark.parametrize(
    "family, layout, context, expected",
    [
        ("llama", {"tp": 2, "dcp": 2}, 0, [("all_reduce", NEW * HIDDEN)] * 2),
        ("llama", {"tp": 2, "dcp": 2}, CONTEXT, [("all_reduce", NEW * HIDDEN)] * 2 + [("all_gather", CONTEXT * HEAD)]),
        ("llama", {"pcp": 2}, 0, [("all_gather", NEW // 2 * 2 * HEAD)]),
        (
            "deepseek-v3.2",
            {"pcp": 2},
            CONTEXT,
            [("all_gather", n // 2 * row) for n in (NEW, CONTEXT) for row in (LATENT + ROPE, INDEX_KEY)],
        ),
    ],
    ids=lambda value: "" if isinstance(value, list) else name_of(value),
)
def test_prompt(monkeypatch, tmp_path, family, layout, context, expected):
    assert per_layer(monkeypatch, tmp_path, family, layout, plan_of(1, context, NEW)) == sorted(expected)


def test_a_prompt_sends_each_token_at_most_once_to_each_expert_rank(monkeypatch, tmp_path):
    """A prompt this short would replay a graph, whose exchange has a fixed shape."""
    layout = {"dp": 2, "ep": True}
    calls = per_layer(monkeypatch, tmp_path, "deepseek-v3", layout, plan_of(1, 0, NEW), enforce_eager=True)
    (counts, combined, dispatched), names = [size for _, size in calls], {name for name, _ in calls}
    assert names == {"all_to_all"} and counts == 2 * 8
    assert NEW <= dispatched / (HIDDEN + 8 * ROUTES) == combined / HIDDEN <= 2 * NEW


def test_a_large_step_reduces_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(tensor, "OVERLAP_TOKENS", 2)
    assert per_layer(monkeypatch, tmp_path, "llama", {"tp": 2}, plan_of(1, 0, NEW)) == [("all_reduce", 2 * HIDDEN)] * 8


def test_received_tokens_run_in_slabs_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(7, 6)
    routes = ops.Routes(torch.rand(7, 4).argsort(1)[:, :2].int(), torch.rand(7, 2))
    weights = ops.ExpertWeights(torch.randn(2, 10, 6), torch.randn(2, 6, 5))
    own_routes = routes._replace(experts=routes.experts.where(routes.experts < 2, -1))
    expected = ops.run_experts(x, None, weights, own_routes, 1, None)

    pair = Group(rank=0, size=2)
    exchange = ExpertExchange(Mesh(world=pair, expert=pair), experts=4, shared=0, device=x.device)
    monkeypatch.setattr(Group, "all_gather", lambda _, packed: packed.repeat(2, 1))
    monkeypatch.setattr(Group, "reduce_scatter", lambda _, outputs: outputs[7:])
    monkeypatch.setattr(experts, "SLAB_TOKENS", 5)
    run_experts = Mock(wraps=ops.run_experts)
    monkeypatch.setattr(ops, "run_experts", run_experts)
    torch.testing.assert_close(exchange.dispatch_ffn_combine(x, routes, weights, scale=1, peer_tokens=7), expected)
    assert [len(call.args[0]) for call in run_experts.call_args_list] == [5, 5, 4]
