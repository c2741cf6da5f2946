import pytest
import torch
from support.reference import assert_matches, greedy, load, poison_cache, random_prompts

from headrace import ops
from headrace.backends import Place, create_backend
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.recording import NotRecordable, record


@pytest.fixture
def backend():
    backend = create_backend(Place(torch.device("cpu")), torch.float32)
    with backend.activate():
        yield backend
    backend.close()


def test_a_replay_reads_new_inputs_and_recording_runs_nothing(backend):
    weight = torch.randn(40, 40)
    packed = backend.pack_weight(weight)
    x = torch.randn(3, 40)
    out = torch.zeros(120)

    def work():
        out.copy_(ops.linear(ops.linear(x, packed), packed).flatten())

    replay = record(backend.launcher, backend.kernels, work)
    assert not out.any()
    eager = ops.linear(x, packed)
    before = eager.clone()
    x.normal_()
    replay()
    torch.testing.assert_close(out, (x @ weight.T @ weight.T).flatten(), atol=1e-3, rtol=1e-4)
    assert torch.equal(eager, before)


@pytest.mark.parametrize(
    "skipped",
    [
        lambda x: x.mul_(2),
        lambda x: x + 1,
        lambda x: x.T.reshape(-1),
        lambda x: x.T.contiguous(),
        lambda x: x[torch.tensor([0])],
        lambda x: float(x[0, 0]),
        lambda x: x[:, :2].copy_(x[:, 2:]),
        lambda x: ops.linear(x, x),
        lambda x: ops.merge_parts(x, x),
    ],
)
def test_recording_refuses_what_a_replay_would_skip(backend, skipped):
    x = torch.randn(3, 4)
    before = x.clone()
    with pytest.raises(NotRecordable):
        record(backend.launcher, backend.kernels, lambda: skipped(x))
    assert torch.equal(x, before) and backend.launcher.tape is None


@pytest.mark.parametrize("family", ["llama", "llama3", "qwen3", "granite"])
@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}])
def test_a_dense_models_steps_replay_with_no_python_between_launches(tiny, monkeypatch, family, drafts):
    folder, model = tiny(family)
    with load(folder, max_num_batched_tokens=35, speculative_config=drafts) as llm:
        poison_cache(llm)
        assert_matches(model, llm.generate(random_prompts(50, 1, 4, 33), greedy(9, logprobs=1)))

        launched = []
        launch = Launcher.launch

        def watch(self, arguments, *rest, **options):
            if self.tape is None:
                launched.append(type(arguments).__name__)
            launch(self, arguments, *rest, **options)

        monkeypatch.setattr(Launcher, "launch", watch)
        llm.generate(random_prompts(50, 1, 4, 33, seed=1), greedy(9))
    assert set(launched) <= {"RebaseEntries"}  # It mends the batch buffer before a step.


def test_a_family_with_reference_ops_runs_eagerly(tiny):
    folder, model = tiny("deepseek-v3")
    with load(folder) as llm:
        assert_matches(model, llm.generate(random_prompts(9, 1), greedy(4, logprobs=1)))
        recorded = {type(key).__name__ for key in llm.engine.ranks.runner.graphs.replays}
    assert recorded == {"SamplingKey"}
