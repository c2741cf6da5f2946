"""The first start's check finds kernels and graphs that are wrong, and lets those be that only round differently."""

import re

import pytest
import torch
from support import exhaustive, mtp, planted, tiny_models
from support.interpreter import strict_interpreter
from support.planted import planting
from support.reference import assert_matches, greedy, load, random_prompts
from support.steps import Batch

from headrace import ops
from headrace.backends.base import KernelFailure
from headrace.backends.cpu.backend import CpuBackend
from headrace.runner.graphs import ForwardKey, SamplingKey
from headrace.runner.self_check.calls import Call
from headrace.runner.self_check.choices import JUDGES
from headrace.runner.self_check.kernels import KernelCheck
from headrace.runner.self_check.rounding import TOLERANCE, compare
from headrace.workers import supervisor_thread

SMALL = {"self_check": True, "block_size": 4, "max_model_len": 40, "max_num_seqs": 8, "num_gpu_blocks_override": 40}

ONE_SMALL_LAYER = {
    "num_hidden_layers": 1,
    "mlp_only_layers": [],
    "first_k_dense_replace": 0,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "hidden_size": 24,
    "index_topk": 4,
}


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """A function that lists the files of verdicts. There are none at first."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: list(tmp_path.glob("cache/headrace/self-check/*"))


def blamed(log):
    return re.findall(r"The kernel of (\w+)", log)


def assert_answers_right(llm, model):
    assert_matches(model, llm.generate(random_prompts(19, 3), greedy(4, logprobs=2)))


def one_column_off_in_large_steps(kernel, x, *args, **kwargs):
    out = kernel(x, *args, **kwargs)
    if len(x) > 16:
        out[-1, 5] += out[-1].abs().max()
    return out


def writes_a_stray_row(kernel, qkv, cache, spec, step):
    out = kernel(qkv, cache, spec, step)
    cache[0, 0, 0] = 1
    return out


def saves_half_a_matrix(kernel, inputs, state, weights, step):
    out = kernel(inputs, state, weights, step)
    state[step.states.saves.max(), 0, 0, :256] /= 2
    return out


def sees_one_key_less(kernel, qkv, cache, spec, step):
    """Only in the layers with a window."""
    return kernel(qkv, cache, spec._replace(window=max(spec.window - 1, 0)), step)


def takes_the_mean_twice(kernel, qkv, mean_squares, norm):
    return kernel(qkv, mean_squares, norm._replace(ranks=2))


def ignores_the_bias(kernel, x, norm, router, gating, step):
    return kernel(x, norm, router, gating._replace(bias=None), step)


def scores_with_one_head(kernel, queries, inputs, *rest):
    inputs = inputs.clone()
    inputs[:, queries.shape[2] + 1 :] = 0
    return kernel(queries, inputs, *rest)


def always_greedy(kernel, logits, rows, batch, all_argmax, *rest):
    return kernel(logits, rows, batch, True, *rest)


def late_positions(kernel, *args):
    step = kernel(*args)
    step.positions = step.positions + 1
    return step


def raises(kernel, *args):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(
    "family, op, wrapper",
    [
        ("qwen3", "linear", one_column_off_in_large_steps),
        ("qwen3", "gqa_attention", planted.wrong_scale),
        ("qwen3", "gqa_attention", writes_a_stray_row),
        ("gpt-oss", "gqa_attention", sees_one_key_less),
        ("minimax-m2", "joint_qk_norm", takes_the_mean_twice),
        ("qwen3", "sample", always_greedy),
        ("qwen3", "build_step", late_positions),
        ("qwen3.5", "gated_delta_net", saves_half_a_matrix),
        ("deepseek-v3.2", "route", ignores_the_bias),
        ("deepseek-v3.2", "lightning_index", scores_with_one_head),
        ("deepseek-v3.2", "absorbed_attention", raises),
    ],
)
def test_a_wrong_kernel_is_named_and_replaced(tiny, caplog, family, op, wrapper):
    folder, model = tiny(family)
    with planting(**{op: wrapper}), load(folder, **SMALL) as llm:
        assert blamed(caplog.text) == [op]
        assert llm.engine.ranks.runner.options.enforce_eager == (op != "linear")
        assert_answers_right(llm, model)


@pytest.mark.slow
def test_the_verdict_is_kept_until_something_that_it_depends_on_changes(tiny, caplog, monkeypatch, verdicts):
    folder, model = tiny("qwen3")
    checks = []
    run = KernelCheck.run
    monkeypatch.setattr(KernelCheck, "run", lambda *args: checks.append(run(*args)))

    def checks_at_start(**options):
        checks.clear()
        caplog.clear()
        with planting(gqa_attention=planted.wrong_scale), load(folder, **SMALL | options) as llm:
            assert blamed(caplog.text) == ["gqa_attention"]
            assert_answers_right(llm, model)
        return bool(checks)

    assert checks_at_start()
    assert not checks_at_start()
    (verdict,) = verdicts()
    assert str(verdict) in caplog.text
    verdict.write_text('{"faults": 3')
    assert checks_at_start()
    assert checks_at_start(block_size=8)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert checks_at_start()


def test_a_kernel_that_does_not_compile_is_replaced_but_not_for_good(tiny, caplog, monkeypatch):
    folder, model = tiny("qwen3")
    warm_up = CpuBackend.warm_up

    def failing(*args):
        warm_up(*args)
        raise KernelFailure({"gqa_attention": ValueError("at 3:4\nptxas gave up")})

    with monkeypatch.context() as patch, planting(gqa_attention=raises):
        patch.setattr(CpuBackend, "warm_up", failing)
        with load(folder, **SMALL) as llm:
            assert "The kernel of gqa_attention does not compile: ValueError: ptxas gave up" in caplog.text
            assert_answers_right(llm, model)
    caplog.clear()
    with planting(gqa_attention=planted.wrong_scale), load(folder, **SMALL):
        assert "gqa_attention disagrees" in caplog.text  # Now that it compiles, it is checked.


def test_after_a_kernel_takes_the_device_down_the_next_start_does_without_it(tiny, caplog, monkeypatch):
    folder, model = tiny("qwen3")
    with monkeypatch.context() as patch:

        def crashes(*_):
            patch.setattr("headrace.runner.Runner.synchronize", raises)
            raises(None)

        with planting(gqa_attention=crashes):
            with pytest.raises(RuntimeError, match="out of resource"):
                load(folder, **SMALL)
            assert "Start again" in caplog.text
            patch.undo()
            with load(folder, **SMALL) as llm:
                assert_answers_right(llm, model)


@pytest.mark.parametrize("kind", [ForwardKey, SamplingKey])
def test_graphs_that_do_nothing_are_dropped_now_and_at_later_starts(tiny, caplog, monkeypatch, kind):
    folder, model = tiny("qwen3")
    captures = []

    def capture(backend, work):
        captures.append(work)
        return work | {key: lambda: None for key in work if isinstance(key, kind)}

    monkeypatch.setattr(CpuBackend, "capture", capture)
    for _ in range(2):
        caplog.clear()
        with load(folder, **SMALL) as llm:
            assert "Graphs disagree" in caplog.text and not blamed(caplog.text)
            assert_answers_right(llm, model)
    assert len(captures) == 1


@pytest.mark.slow
def test_all_ranks_act_on_what_one_finds(tiny, capfd, monkeypatch, verdicts):
    folder, model = tiny("qwen3")
    monkeypatch.setattr(supervisor_thread, "RANK_MAIN", planted.RANK_MAIN)
    with load(folder, tensor_parallel_size=2, **SMALL) as llm:
        assert_answers_right(llm, model)
    log = capfd.readouterr().err  # Only rank 0 writes, and its own kernels are right.
    assert blamed(log) == ["gqa_attention"] and "Every step runs eagerly" in log
    assert len(verdicts()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, options",
    [
        ("qwen3-moe", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
        ("deepseek-v3.2", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("deepseek-v3", {"quantization": "int4"}),
        exhaustive("gpt-oss", {"hf_overrides": {"sliding_window": 3}, "kv_cache_dtype": "fp8"}),
    ],
)
def test_our_triton_kernels_pass_in_bf16(tmp_path, caplog, verdicts, family, options):
    tiny_models.save(family, tmp_path, **ONE_SMALL_LAYER)
    options = SMALL | options | {"max_num_seqs": 2, "max_model_len": 8, "dtype": "bfloat16"}
    with strict_interpreter(), load(tmp_path, enforce_eager=True, **options) as llm:
        assert "Triton" in llm.engine.describe()
    assert verdicts() and not caplog.records


@pytest.mark.slow
def test_the_cpus_kernels_and_recorded_steps_pass_in_bf16_with_drafts(tmp_path, caplog, verdicts):
    mtp.save("deepseek-v3.2", tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    with load(tmp_path, dtype="bfloat16", speculative_config=drafts, **SMALL):
        (verdict,) = verdicts()
    assert '"graphs_checked":true' in verdict.read_text() and not caplog.records


def test_weights_that_overflow_are_no_fault_of_the_kernels(tmp_path, caplog):
    model = tiny_models.save("deepseek-v3.2", tmp_path)
    model.model.layers[0].mlp.down_proj.weight.data[0] = torch.inf
    model.save_pretrained(tmp_path)
    with load(tmp_path, **SMALL):
        assert not caplog.records


@pytest.mark.parametrize("stage", ["run_reference", "outputs"])
def test_a_reference_that_runs_out_of_memory_stops_neither_the_start_nor_the_check(tiny, caplog, monkeypatch, stage):
    folder, model = tiny("qwen3")
    method = getattr(Call, stage)

    def no_room_for_the_head(call, *args, **kwargs):
        if call.op is ops.linear and call["weight"].shape[0] == model.config.vocab_size:
            raise torch.OutOfMemoryError
        return method(call, *args, **kwargs)

    monkeypatch.setattr(Call, stage, no_room_for_the_head)
    with planting(gqa_attention=planted.wrong_scale), load(folder, **SMALL) as llm:
        assert caplog.text.count("calls of linear go unchecked") == 1
        assert blamed(caplog.text) == ["gqa_attention"]
        assert_answers_right(llm, model)


def judged(op, arguments, **kernels_arguments):
    """The fault of a kernel that is the reference on slightly other arguments, and the two runs."""
    before = Call.bind(op, (), arguments)
    actual = before.run_reference(**kernels_arguments)
    expected = before.run_reference()
    return JUDGES[op.name](before, actual, expected), actual, expected


@pytest.mark.parametrize(
    "gating",
    [
        ops.Gating(4),
        ops.Gating(4, sigmoid=True, renormalize=True, groups=8, top_groups=3),
        ops.Gating(4, renormalize=True, shared=1, gates_shared=True, logit_bias=torch.linspace(-2, 2, 64)),
    ],
)
def test_near_ties_between_experts_are_no_fault(gating):
    torch.manual_seed(0)
    x = torch.randn(4000, 64)
    arguments = {"x": x, "norm": None, "router": torch.randn(64, 64) / 8, "gating": gating, "step": None}
    fault, actual, expected = judged(ops.route, arguments, x=x.bfloat16().float())
    assert fault is None
    assert (actual.result.experts.sort().values != expected.result.experts.sort().values).any()
    assert judged(ops.route, arguments, x=x + 0.1 * torch.randn_like(x))[0]


@pytest.mark.slow
def test_near_ties_between_keys_are_no_fault(tiny, caplog):
    torch.manual_seed(0)
    other_choices = []

    def rounds_its_queries(kernel, queries, *rest):
        chosen = kernel(queries * (1 + 0.01 * torch.randn_like(queries)), *rest)
        other_choices.append(not torch.equal(chosen, kernel(queries, *rest)))
        return chosen

    folder, _ = tiny("deepseek-v3.2")
    with planting(lightning_index=rounds_its_queries), load(folder, enforce_eager=True, **SMALL):
        assert any(other_choices) and not caplog.records


def test_near_ties_between_tokens_are_no_fault():
    batch = Batch([(3, 1)], vocab=4, device=torch.device("cpu"))
    logits = torch.tensor([[0.0, 1.0, 1.001, 0.5]])
    out = torch.zeros(1, dtype=torch.int32)
    arguments = {"logits": logits, "rows": batch.rows, "batch": batch.buffer, "all_argmax": False, "out": out}
    fault, actual, expected = judged(ops.sample, arguments, logits=logits.bfloat16())
    assert (fault, actual["out"].item(), expected["out"].item()) == (None, 1, 2)
    assert judged(ops.sample, arguments, logits=logits.roll(1))[0]


def test_an_error_is_excused_only_as_far_as_rounding_explains_it():
    """8-bit inputs put a product off by more than the tolerance, which a kernel for plain weights may not be."""
    torch.manual_seed(0)
    x = torch.randn(40, 128)
    weight = ops.quantize(torch.randn(32, 128), ops.FP8, ops.WHOLE_ROW)
    rounded_x = ops.dequantize(ops.quantize(x, ops.FP8, ops.WHOLE_ROW), x.dtype)

    def fault_of(weight, kernels_x):
        before = Call.bind(ops.linear, (x, weight), {})
        fault, error = compare(before, before.run_reference(x=kernels_x), before.run_reference())
        assert error > TOLERANCE
        return fault

    assert fault_of(weight, rounded_x) is None
    assert fault_of(weight, 1.3 * rounded_x)
    assert fault_of(ops.dequantize(weight, x.dtype), 1.06 * x)
