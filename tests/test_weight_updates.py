"""After an update, an engine is as one that was started on the new weights."""

import ctypes
import gc
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import mtp, quantized_models, tiny_models
from support.interpreter import strict_interpreter
from support.layouts import options_of
from support.recorded import record_graphs
from support.reference import assert_matches, greedy, load, random_prompts

from headrace.backends.cpu.memory import Arena
from headrace.backends.platform import Platform
from headrace.backends.regions import Regions
from headrace.errors import UserError
from headrace.runner import Runner
from headrace.workers import tensor_delivery

pytestmark = pytest.mark.slow

SMALL = {"block_size": 4, "num_gpu_blocks_override": 24, "max_model_len": 48}
Q = "model.layers.0.self_attn.q_proj.weight"


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def trained(tensors):
    generator = torch.Generator().manual_seed(1)
    return {name: each * (1 + 0.3 * torch.randn(each.shape, generator=generator)) for name, each in tensors.items()}


def save_like(original, tensors, folder):
    shutil.copytree(original, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def run(llm):
    return llm.generate(random_prompts(21), greedy(4, logprobs=3))[0]


def logprobs(llm):
    return run(llm).outputs[0].logprobs


def fresh(original, tensors, folder, **options):
    with load(save_like(original, tensors, folder), **SMALL | options) as llm:
        return logprobs(llm)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama3", {"quantization": "fp8"}),
        ("qwen3-moe", {"dtype": "bfloat16"}),
        ("qwen3", {"quantization": "int4"}),
        ("deepseek-v3.2", {}),
        ("gemma3", {}),
        ("gpt-oss", {}),
    ],
)
def test_part_of_the_tensors_and_then_the_rest_give_a_fresh_engines_logprobs(tiny, tmp_path, family, options):
    folder, _ = tiny(family)
    old = tensors_of(folder)
    new = trained(old)
    names = sorted(new)
    some = {name: new[name] for name in names[::2]}
    with load(folder, **SMALL | options) as llm:
        first = logprobs(llm)
        llm.update_weights(some)
        assert logprobs(llm) == fresh(folder, old | some, tmp_path / "some", **options) != first
        for name in names[1::2]:
            sent = new[name].clone()
            llm.update_weights([(name, sent)])
            sent.zero_()  # A trainer reuses its buffer.
        assert logprobs(llm) == fresh(folder, new, tmp_path / "all", **options)
        llm.update_weights(folder)
        assert logprobs(llm) == first


def test_a_quantized_checkpoint_takes_matrices_with_their_scales(tiny, tmp_path):
    plain, _ = tiny("qwen3")
    folders = [tmp_path / "old", tmp_path / "new"]
    for source, folder in zip([plain, save_like(plain, trained(tensors_of(plain)), tmp_path / "plain")], folders):
        quantized_models.quantize(source, folder, "fp8-block", block=32)
    old, new = map(tensors_of, folders)
    scales = f"{Q}_scale_inv"
    with load(folders[0], **SMALL) as llm:
        llm.update_weights({Q: new[Q]})
        with pytest.raises(UserError, match=f"without {scales}"):
            run(llm)
        llm.update_weights({scales: new[scales]})
        assert logprobs(llm) == fresh(folders[0], old | {Q: new[Q], scales: new[scales]}, tmp_path / "mixed")


@pytest.mark.parametrize("family", ["llama", "granite-moe", "deepseek-v2-lite", "gemma3", "minimax-m2"])
def test_a_trainers_state_replaces_dummy_weights_after_a_deep_sleep(tiny, family):
    folder, model = tiny(family)
    with load(folder, load_format="dummy", **SMALL) as llm:
        run(llm)
        llm.sleep(level=2)
        with pytest.raises(UserError, match="wake_up"):
            llm.update_weights(folder)
        assert not llm.wake_up(tags=["weights"])
        with pytest.raises(UserError, match="asleep"):
            run(llm)
        assert llm.wake_up(tags=["kv_cache"])
        with pytest.raises(UserError, match=r"discarded by sleep\(level=2\)"):
            run(llm)
        llm.update_weights((f"module.{name}", tensor) for name, tensor in model.state_dict().items())
        assert_matches(model, [run(llm)])


def test_a_bad_update_changes_nothing_and_a_broken_one_stops_the_engine_until_it_is_repeated(tiny, tmp_path):
    folder, _ = tiny("llama")
    old = tensors_of(folder)
    new = trained(old)

    def broken():
        yield from list(new.items())[:12]
        raise OSError("the trainer has gone")

    lacking = save_like(folder, {name: new[name] for name in new if name != Q}, tmp_path / "lacking")
    bad_updates = {
        "no tensor model.layers.9": new | {"model.layers.9.mlp.up_proj.weight": new[Q]},
        "not shards": new | {Q: new[Q][:36]},
        "ties them": new | {"lm_head.weight": old["model.embed_tokens.weight"]},
        "pairs of a name and a tensor": list(new.values()),
        "lacks the tensor": lacking,
        "another model": tiny("llama3")[0],
    }
    with load(folder, **SMALL) as llm:
        first = logprobs(llm)
        for cause, update in bad_updates.items():
            with pytest.raises(UserError, match=cause):
                llm.update_weights(update)
            assert logprobs(llm) == first
        with pytest.raises(OSError, match="has gone"):
            llm.update_weights(broken())
        with pytest.raises(UserError, match="an update that failed"):
            run(llm)
        llm.update_weights(old)
        assert logprobs(llm) == first
        llm.update_weights({Q: new[Q] * torch.nan})
        for _ in range(2):
            with pytest.raises(UserError, match="NaN"):
                run(llm)
        llm.update_weights({Q: old[Q]})
        assert logprobs(llm) == first


def test_a_mapping_that_fails_part_way_must_be_sent_again_to_its_end(tiny, tmp_path):
    folder, _ = tiny("llama")
    new = dict(sorted(trained(tensors_of(folder)).items()))
    norm = "model.norm.weight"  # It comes last.
    with load(folder, **SMALL) as llm:
        with pytest.raises(UserError, match="quantized"):
            llm.update_weights(new | {Q: new[Q].to(torch.int8)})
        llm.update_weights({name: each for name, each in new.items() if name != norm})
        with pytest.raises(UserError, match=norm):
            run(llm)
        llm.update_weights({norm: new[norm]})
        assert logprobs(llm) == fresh(folder, new, tmp_path / "new")


def test_only_pages_of_the_same_weights_hit_in_the_cache_and_the_pool(tiny, tmp_path):
    folder, _ = tiny("llama")
    new = trained(tensors_of(folder))
    other = save_like(folder, new, tmp_path / "other")
    options = SMALL | {"kv_pool": tmp_path / "pool", "kv_pool_timeout": 60}

    def hits(llm):
        return run(llm).num_cached_tokens

    with load(folder, **options) as llm, load(other, **options) as peer:
        assert [hits(llm), hits(llm), hits(peer)] == [0, 20, 0]
        llm.update_weights({Q: new[Q]})
        assert hits(llm) == 0
        llm.update_weights({Q: -new[Q]})
        assert hits(llm) == 0
        llm.reset_prefix_cache()  # This also waits for the saves.
        peer.update_weights(folder)
        assert hits(peer) == 20
        peer.update_weights({Q: -new[Q]})
        assert hits(peer) == 20
        llm.update_weights(other)
        assert hits(llm) == 20
        llm.reset_prefix_cache(reset_connector=True)
        assert hits(llm) == 0


def test_ranks_take_their_shards_of_tensors_files_and_pieces(tmp_path, monkeypatch):
    model, _ = mtp.save("deepseek-v3", tmp_path / "new")
    new = {name: each for file in (tmp_path / "new").glob("*.safetensors") for name, each in load_file(file).items()}
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    options = options_of({"tp": 2, "ep": True}) | SMALL
    with load(tmp_path / "new", speculative_config=drafts, **options) as llm:
        first = run(llm)
        assert_matches(model, [first])
        llm.update_weights(trained(new))
        assert logprobs(llm) != first.outputs[0].logprobs
        with pytest.raises(UserError, match="quantized"):  # The ranks find this, and outlive it.
            llm.update_weights({name: each.to(torch.int8) for name, each in new.items()})
        llm.update_weights(tmp_path / "new")
        assert logprobs(llm) == first.outputs[0].logprobs

        llm.sleep(level=2)
        llm.wake_up()
        monkeypatch.setattr(tensor_delivery, "_PIECE_BYTES", 50_000)
        llm.engine.ranks._is_one_machine = False
        llm.update_weights(new)
        llm.update_weights(list(new.items())[::3])
        assert logprobs(llm) == first.outputs[0].logprobs


def test_every_replica_takes_an_update_and_forgets_its_prefixes(tmp_path):
    model = tiny_models.save("qwen3-moe", tmp_path)
    prompts = random_prompts(21, 22)
    with load(tmp_path, **SMALL | options_of({"dp": 2, "ep": True})) as llm:
        llm.generate(prompts, greedy(2))
        model.load_state_dict(trained(model.state_dict()))
        pairs = list(model.state_dict().items())
        for half in (pairs[::2], pairs[1::2]):
            llm.update_weights(half)
            outputs = llm.generate(prompts, greedy(2, logprobs=3))
            assert [output.num_cached_tokens for output in outputs] == [0, 0]
        assert_matches(model, outputs)


class HostDriver:
    """Stands in for CUDA's virtual memory. What is unmapped is spoiled."""

    granularity = 4096

    def __init__(self):
        self.buffers = {}
        self.mapped = set()

    def reserve(self, size):
        buffer = ctypes.create_string_buffer(size)
        self.buffers[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def map(self, address, size):
        assert address not in self.mapped
        self.mapped.add(address)

    def unmap(self, address, size):
        self.mapped.remove(address)
        ctypes.memset(address, 0xFF, size)

    def free(self, address, size):
        assert address not in self.mapped
        del self.buffers[address]

    def bytes_of(self, region):
        memory = (ctypes.c_char * region.size).from_address(region.address)
        memory.region = region
        return torch.frombuffer(memory, dtype=torch.uint8)


def test_graphs_that_were_recorded_once_serve_after_sleep_and_updates(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("tests/gpu has the real graphs")
    driver = HostDriver()
    monkeypatch.setattr(Platform, "enable_sleep", lambda self: setattr(self, "regions", Regions(driver)))
    model = tiny_models.save("llama", tmp_path, num_hidden_layers=1)
    limits = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 8, "num_gpu_blocks_override": 2}
    with strict_interpreter(), load(tmp_path, enable_sleep_mode=True, **SMALL | limits) as llm:
        llm.engine.ranks.runner.capture(record_graphs)
        for name in ("_run_batch", "_run_sampler", "capture"):
            monkeypatch.delattr(Runner, name)

        def check():
            assert_matches(model, llm.generate(random_prompts(3), greedy(1, logprobs=2)))

        llm.sleep(level=1)
        assert driver.buffers and not driver.mapped
        llm.wake_up()
        model.state_dict()[Q].neg_()
        llm.update_weights({Q: model.state_dict()[Q]})
        check()
        llm.sleep(level=2)
        llm.wake_up()
        model.load_state_dict(trained(model.state_dict()))
        llm.update_weights(model.named_parameters())
        check()
    gc.collect()
    assert not driver.buffers


def test_a_cpu_gives_back_a_weight_whose_neighbour_lives_and_the_cache_when_it_sleeps():
    size = 2**26
    process = psutil.Process()
    arena = Arena()
    kept = arena.empty(2, size, dtype=torch.uint8).fill_(1)
    dropped = arena.empty(size, dtype=torch.uint8).fill_(1)
    before = process.memory_info().rss
    del dropped
    assert before - process.memory_info().rss > 0.9 * size
    assert kept.min() == 1
    Platform(SimpleNamespace()).sleep([kept], keep_values=False)
    assert before - process.memory_info().rss > 2.9 * size
