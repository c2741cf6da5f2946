import pytest
import torch
from support.reference import assert_matches, greedy, load, poison_cache, random_prompts
from support.tiny_models import FAMILIES

from headrace import ops
from headrace.backends import Place, create_backend
from headrace.backends.cpu.launcher import Launcher, NotRecordable
from headrace.backends.cpu.recording import record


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
    "glue",
    [
        lambda x: x.mul_(2),
        lambda x: x + 1,
        lambda x: x.T.reshape(-1, 4),
        lambda x: x.T.contiguous().view(3, 4),
        lambda x: x[x.argmax(1) % 3],
        lambda x: x[:, :2].copy_(x[:, 2:]).repeat(1, 2),
        lambda x: torch.where(x > 0, x, 5.0).topk(4).values,
        lambda x: torch.cat([x[:1], torch.tensor([[1.0, 2, 3, 4]]), x.new_zeros(1, 4)]),
    ],
)
def test_pytorch_ops_between_kernels_are_repeated_on_new_values(backend, glue):
    norm = ops.Norm(torch.randn(4), 1e-6)
    x = torch.randn(3, 4)
    out = torch.zeros(3, 4)

    def work():
        out.copy_(ops.rms_norm(glue(ops.rms_norm(x, norm)).contiguous(), norm))

    replay = record(backend.launcher, backend.kernels, work)
    assert not out.any()
    for _ in range(2):
        x.normal_()
        replay()
        replayed = out.clone()
        work()
        assert torch.equal(replayed, out)


@pytest.mark.parametrize(
    "unrepeatable",
    [
        lambda x: float(x[0, 0]),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.equal(x, x),
        lambda x: ops.linear(x, x),
        lambda x: ops.quantize(x, ops.FP8, 4),
    ],
)
def test_recording_refuses_reads_by_the_host_and_references(backend, unrepeatable):
    x = torch.randn(3, 4)
    with pytest.raises(NotRecordable):
        record(backend.launcher, backend.kernels, lambda: unrepeatable(x))
    assert backend.launcher.tape is None


@pytest.fixture
def eager_launches(monkeypatch):
    """The kernels that Python has launched, outside any recording."""
    launched = []
    launch = Launcher.launch

    def watch(self, arguments, *rest, **options):
        if self.tape is None:
            launched.append(type(arguments).__name__)
        launch(self, arguments, *rest, **options)

    monkeypatch.setattr(Launcher, "launch", watch)
    return launched


NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("drafts", [None, NGRAMS])
def test_every_familys_steps_replay_with_no_python_between_launches(tiny, eager_launches, family, drafts):
    folder, model = tiny(family)
    with load(folder, max_num_batched_tokens=35, speculative_config=drafts) as llm:
        poison_cache(llm)
        assert_matches(model, llm.generate(random_prompts(50, 1, 4, 33), greedy(9, logprobs=1)))
        eager_launches.clear()
        llm.generate(random_prompts(50, 1, 4, 33, seed=1), greedy(9))
        assert {len(replay.calls) for replay in llm.engine.ranks.runner.graphs.replays.values()} == {1}
    assert set(eager_launches) <= {"RebaseEntries"}  # It mends the batch buffer before a step.


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3.2"])
def test_steps_replay_with_an_fp8_cache(tiny, eager_launches, family):
    with load(tiny(family)[0], max_num_batched_tokens=35, kv_cache_dtype="fp8") as llm:
        llm.generate(random_prompts(50, 1), greedy(9))
        assert llm.engine.ranks.runner.graphs.replays and not eager_launches


def test_steps_with_a_reference_op_run_eagerly(tiny):
    with load(tiny("deepseek-v3")[0], quantization="fp8") as llm:
        llm.generate(random_prompts(9, 1), greedy(4))
        recorded = {type(key).__name__ for key in llm.engine.ranks.runner.graphs.replays}
    assert recorded == {"SamplingKey"}
