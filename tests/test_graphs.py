"""Steps replayed from graphs that were really recorded, on Triton's interpreter."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support import mtp, recorded_rank, tiny_models
from support.interpreter import strict_interpreter
from support.layouts import options_of
from support.recorded import Graph, HostAccess, record_graphs
from support.reference import assert_matches, greedy, load, poison_cache, random_prompts, tokens_of

from headrace.backends import Place, cuda_graphs
from headrace.runner import Runner
from headrace.workers import supervisor_thread

SMALL = {
    "block_size": 4,
    "max_num_batched_tokens": 8,
    "max_num_seqs": 2,
    "max_model_len": 16,
    "num_gpu_blocks_override": 12,
}


@pytest.fixture
def interpreted():
    if torch.cuda.is_available():
        pytest.skip("tests/gpu has the real graphs")
    with strict_interpreter():
        yield


@pytest.fixture
def replayed(interpreted, tmp_path, monkeypatch):
    """Makes ranks record their graphs. Gives a function that lists the kinds that each rank has replayed."""
    logs = tmp_path / "logs"
    logs.mkdir()
    monkeypatch.setenv("RECORDED_LOG", str(logs))
    monkeypatch.setattr(supervisor_thread, "RANK_MAIN", recorded_rank.RANK_MAIN)
    return lambda: sorted(log.read_text().split() for log in logs.iterdir())


@pytest.mark.slow
def test_one_rank_replays_every_step_and_a_buffer_that_moves_is_noticed(interpreted, tmp_path, monkeypatch):
    model = tiny_models.save("qwen3-moe", tmp_path, num_hidden_layers=1, mlp_only_layers=[])
    with load(tmp_path, **SMALL) as llm:
        runner = llm.engine.ranks.runner
        runner.capture(record_graphs)
        for eager in ("_run_batch", "_run_sampler"):
            monkeypatch.delattr(Runner, eager)
        llm.engine.max_in_flight = 2
        poison_cache(llm)
        assert_matches(model, llm.generate(random_prompts(3, 7), greedy(3, logprobs=1)))

        runner._sampled = torch.zeros_like(runner._sampled)  # The graphs still write to the old one.
        with pytest.raises(AssertionError):
            assert_matches(model, llm.generate(random_prompts(3), greedy(1, logprobs=1)))


@pytest.mark.slow
def test_replicas_that_share_experts_replay_steps_in_which_only_one_drafts(replayed, tmp_path):
    model, _ = mtp.save("deepseek-v3", tmp_path, num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=6)
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    params = [greedy(4, logprobs=1), greedy(2, logprobs=1)]  # The second has no room for a draft.
    with load(tmp_path, speculative_config=drafts, **SMALL, **options_of({"dp": 2, "ep": True})) as llm:
        assert_matches(model, llm.generate(random_prompts(3, 2), params))
        assert llm.engine.stats.drafts > 0
    first, second = replayed()
    assert first[:2] == ["plain", "drafting"] and second[:2] == ["plain", "serving"]
    assert len(first) == len(second)


@pytest.mark.slow
def test_context_ranks_replay_decodes_but_not_beside_prompt_logprobs(replayed, tmp_path):
    model = tiny_models.save("llama", tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    params = [greedy(3, logprobs=1), greedy(1, logprobs=1, prompt_logprobs=1)]
    with load(tmp_path, **SMALL, **options_of({"tp": 2, "dcp": 2})) as llm:
        # The second prompt's last chunk shares a step with the first one's decode.
        outputs = llm.generate(random_prompts(4, 7), params)
    assert_matches(model, outputs)
    assert list(map(len, tokens_of(outputs))) == [3, 1]
    assert replayed() == [["plain"], ["plain"]]


@pytest.mark.parametrize(
    "access", [int, bool, torch.nonzero, lambda x: x.tolist(), lambda x: x[x > 0], lambda x: x + torch.tensor([1])]
)
def test_a_capture_can_neither_read_nor_upload(access):
    x = torch.ones(1)
    with pytest.raises(HostAccess), torch.inference_mode():
        Graph(lambda: access(x))


def test_a_replay_has_the_captures_scalars_and_a_spoiled_pool():
    x = torch.ones(2)
    out = torch.zeros(2, 2)
    state = SimpleNamespace(factor=2)

    def work():
        out[0].copy_(x * state.factor)
        out[1].copy_(x.new_empty(2))

    graph = Graph(work)
    assert not out.any()
    state.factor = 100
    x.fill_(3)
    graph.replay()
    assert out[0].tolist() == [6, 6] and out[1].isnan().all()


@pytest.mark.parametrize("fault", [RuntimeError("a host read"), KeyboardInterrupt()])
def test_a_cuda_capture_that_raises_is_ended_and_its_own_error_is_reported(monkeypatch, fault):
    cuda = Mock(stream=lambda _: nullcontext())
    end = cuda.CUDAGraph().capture_end
    end.side_effect = RuntimeError("the capture was invalidated")
    monkeypatch.setattr(cuda_graphs, "torch", SimpleNamespace(cuda=cuda))
    work = Mock(side_effect=[None, fault])  # It runs once before its capture.
    with pytest.raises(type(fault), match=str(fault) or None):
        cuda_graphs.capture_cuda_graphs({"step": work}, Place(torch.device("cuda", 0)))
    end.assert_called_once()
