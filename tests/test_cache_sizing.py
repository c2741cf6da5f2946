"""Sizing the cache. For a GPU the profile run is real, on a CPU, and only the two memory readings are made up."""

import pytest
from support import mtp
from support.reference import assert_matches, greedy, load, random_prompts

from headrace.backends import Backend, cgroups
from headrace.backends.cuda_graphs import CUDA_GRAPH_SIZES
from headrace.backends.platform import CudaPlatform
from headrace.runner.cache_allocation import release_cache_and_graphs
from headrace.runner.profile import CacheProfile

MIB = 2**20


@pytest.fixture
def sized(tmp_path, monkeypatch):
    model, _ = mtp.save("deepseek-v3.2", tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    monkeypatch.setattr(Backend, "graph_sizes", CUDA_GRAPH_SIZES)
    llm = load(
        tmp_path,
        kernels="torch",
        max_num_seqs=5,
        max_num_batched_tokens=40,
        max_model_len=30,
        speculative_config=drafts,
    )
    monkeypatch.setattr(CudaPlatform, "peak_bytes", lambda self, run: run() or 100 * MIB)

    def pages(spare_bytes):
        monkeypatch.setattr(CudaPlatform, "spare_bytes", lambda self, utilization: spare_bytes)
        runner = llm.engine.ranks.runner
        gpu = CudaPlatform(runner.backend.place)
        return gpu.count_cache_pages(CacheProfile(runner)) * runner.cache[0].nbytes

    return model, llm, pages


def test_the_cache_gets_what_two_profile_runs_and_the_margin_leave(sized):
    model, llm, cache_bytes = sized
    assert 287 * MIB < cache_bytes(1000 * MIB) <= 288 * MIB
    assert_matches(model, llm.generate(random_prompts(20), greedy(logprobs=2)))


@pytest.mark.parametrize("driver_mib, cache_mib", [(400, 288), (600, 136)])
def test_the_cache_shrinks_if_the_graphs_leave_no_room_for_a_step(sized, monkeypatch, driver_mib, cache_mib):
    """The graphs' tensors take the 100 MiB that were measured, and the driver takes some more."""
    runner = sized[1].engine.ranks.runner
    release_cache_and_graphs(runner)
    captured_on = []

    def capture(work):
        captured_on.append(runner.cache.data_ptr())
        return {"a graph": None}

    def spare_bytes(self, utilization):
        graphs = (100 + driver_mib) * MIB if runner.graphs else 0
        return 1000 * MIB - graphs - runner.cache[1:].nbytes

    gpu = CudaPlatform(runner.backend.place)
    monkeypatch.setattr(CudaPlatform, "spare_bytes", spare_bytes)
    for name in ("count_cache_pages", "recount_cache_pages"):
        monkeypatch.setattr(runner.backend.platform, name, getattr(gpu, name))
    monkeypatch.setattr(runner.backend, "capture", capture)
    assert runner.start().num_pages == len(runner.cache)
    assert runner.cache.nbytes / MIB == pytest.approx(cache_mib, abs=1)
    assert captured_on[-1] == runner.cache.data_ptr()


def test_no_room_for_a_cache_is_refused_with_the_remedies(sized):
    with pytest.raises(ValueError, match="raise gpu_memory_utilization"):
        sized[2](700 * MIB)


@pytest.mark.parametrize(
    "membership, file",
    [("0::/pod/app", "pod/memory.max"), ("3:cpu:/\n4:memory:/pod/app", "memory/memory.limit_in_bytes")],
    ids=["v2", "v1"],
)
def test_a_cpus_cache_takes_at_most_a_quarter_of_a_containers_memory(tiny, tmp_path, monkeypatch, membership, file):
    for name, text in {"membership": membership, "pod/app/memory.max": "max", file: str(3000 * MIB)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    assert cgroups.memory_limit() == 3000 * MIB
    with load(tiny("llama")[0]) as llm:
        assert 0 < llm.engine.ranks.runner.cache.nbytes <= 750 * MIB
