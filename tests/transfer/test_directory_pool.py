import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file
from support import tiny_models
from support.namespaces import in_namespace
from support.pools import check_every_layout_hits_every_other, counter, fresh_prompt, hit, start
from support.reference import assert_idle, assert_matches, greedy, random_prompts
from support.servers import ONE_THREAD, Server, wait_until

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.transfer import fingerprint
from headrace.transfer.directory_store import DirectoryStore
from headrace.transfer.stored_format import TRAILER, is_sound, key_of, seal

pytestmark = pytest.mark.slow

PROMPT = random_prompts(40)[0]


def values_of(pool):
    """Most recently used first, which within a prompt is from its start."""
    return sorted(Path(pool, "v1/values").iterdir(), key=lambda file: -file.stat().st_mtime_ns)


@pytest.fixture
def filled(tiny, tmp_path):
    folder, model = tiny("llama")
    with start(folder, tmp_path / "pool") as llm:
        llm.generate(PROMPT, greedy(1))  # Closing finishes the save.
    return folder, model, tmp_path / "pool"


@pytest.mark.parametrize(
    "family, overrides, layouts",
    [
        ("qwen3", {"num_attention_heads": 4}, [{}, {"tp": 2}, {"tp": 4, "dcp": 2}, {"pcp": 2}]),
        ("glm-5", {}, [{}, {"tp": 2}, {"tp": 2, "dcp": 2, "pcp": 2}]),
    ],
)
def test_every_layout_hits_every_other(tmp_path, family, overrides, layouts):
    model = tiny_models.save(family, tmp_path, **overrides)
    check_every_layout_hits_every_other(tmp_path, model, tmp_path / "pool", layouts)


def test_a_draining_server_saves_and_another_process_hits(tiny, tmp_path):
    (folder, model), flags = tiny("deepseek-v3"), ("--skip-tokenizer-init", "--block-size=3", "--kv-pool", tmp_path)
    with Server(folder, *flags, keys=(), environment=ONE_THREAD | {"PYTHONHASHSEED": "1"}) as server:
        server.ready().json("/v1/completions", {"prompt": PROMPT["prompt_token_ids"], "max_tokens": 1})
        assert server.metric("headrace:pool_hit_tokens_total") == 0
        server.process.terminate()
        assert server.process.wait(120) == 0
    with start(folder, tmp_path) as llm:
        assert hit(llm, model, PROMPT) == 39


def test_a_script_that_never_closes_its_engine_keeps_its_saves(tiny, tmp_path):
    folder, model = tiny("llama")
    engine = f"LLM({str(folder)!r}, kv_pool={str(tmp_path)!r}, block_size=3, skip_tokenizer_init=True, device='cpu')"
    script = f"from headrace import *; {engine}.generate({PROMPT}, SamplingParams(max_tokens=1))"
    subprocess.run([sys.executable, "-c", script], env=ONE_THREAD, check=True)
    with start(folder, tmp_path) as llm:
        assert hit(llm, model, PROMPT) == 39


def test_output_is_saved_too_and_salts_hold(filled):
    folder, model, pool = filled
    with start(folder, pool) as llm:
        assert hit(llm, model, PROMPT | {"cache_salt": "a"}) == 0
        answer = llm.generate(PROMPT, greedy(9))[0].outputs[0].token_ids
    with start(folder, pool) as llm:
        assert [hit(llm, model, PROMPT | {"cache_salt": salt}) for salt in "ba"] == [0, 39]
        assert hit(llm, model, {"prompt_token_ids": PROMPT["prompt_token_ids"] + answer}) == 48


@pytest.mark.parametrize("change", ["weights", "rope", "dtype", "block_size", "nothing"])
def test_any_difference_is_a_miss_and_the_folders_name_is_none(filled, tmp_path, change):
    folder = shutil.copytree(filled[0], tmp_path / "model")
    if change == "weights":
        weights = load_file(filled[0] / "model.safetensors")
        weights["model.layers.0.self_attn.k_proj.weight"][0, 0] += 1
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if change == "rope":
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 2
        (folder / "config.json").write_text(json.dumps(config))
    options = {"dtype": {"dtype": "float16"}, "block_size": {"block_size": 6}}.get(change, {})
    with start(folder, filled[2], **options) as llm:
        assert llm.generate(PROMPT, greedy(1))[0].num_cached_tokens == (39 if change == "nothing" else 0)


def test_an_untouched_file_is_hashed_once_and_a_rewritten_one_again(tmp_path, monkeypatch):
    file, reads, digest = tmp_path / "weights", [], fingerprint.file_digest
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    monkeypatch.setattr(fingerprint, "file_digest", lambda *args: reads.append(1) or digest(*args))
    file.write_bytes(b"one")
    first, before = fingerprint._contents(file), file.stat()
    assert fingerprint._contents(file) == first and len(reads) == 1
    time.sleep(0.02)  # past the file system's clock tick
    file.write_bytes(b"two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint._contents(file) != first


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[5] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        flip_a_bit,
        lambda file: os.truncate(file, 100),
        lambda file: file.write_bytes(pickle.dumps(print)),
        lambda file: shutil.copy(values_of(file.parents[2])[0], file),
    ],
    ids=["evicted", "corrupt", "short", "pickle", "another key's"],
)
def test_one_bad_head_shortens_the_hit_and_is_then_replaced(filled, damage):
    folder, model, pool = filled
    damage(values_of(pool)[2 * 5 + 1])  # the second head of the sixth page
    for expected in (15, 39):
        with start(folder, pool) as llm:
            assert hit(llm, model, PROMPT) == expected


def test_ranks_keep_the_prefix_that_all_of_them_have(filled):
    folder, model, pool = filled
    flip_a_bit(values_of(pool)[2 * 7 + 1])
    with start(folder, pool, {"tp": 2}) as llm:
        assert hit(llm, model, PROMPT) == 21 and counter(llm, "failures") == 1


def test_a_page_evicted_between_lookup_and_read(filled, monkeypatch):
    folder, model, pool = filled
    victim, get = values_of(pool)[2 * 4], DirectoryStore.get
    monkeypatch.setattr(DirectoryStore, "get", lambda *args: victim.unlink(missing_ok=True) or get(*args))
    with start(folder, pool) as llm:
        assert hit(llm, model, PROMPT) == 12


def test_a_read_that_returns_after_its_deadline_touches_no_page(filled, monkeypatch):
    (folder, model, pool), thaw, returned, get = filled, threading.Event(), threading.Event(), DirectoryStore.get

    def frozen_get(*args):
        thaw.wait()
        try:
            return get(*args)
        finally:
            returned.set()

    monkeypatch.setattr(DirectoryStore, "get", frozen_get)
    with start(folder, pool, kv_pool_timeout=1, num_gpu_blocks_override=16, max_model_len=48) as llm:
        assert hit(llm, model, PROMPT) == 0 and counter(llm, "failures") == 1
        assert hit(llm, model, other := fresh_prompt()) == 0  # It takes over the pages that the read was for.
        thaw.set()
        returned.wait()
        time.sleep(0.2)
        assert hit(llm, model, other) == 39
        assert_idle(llm)


def test_a_load_slower_than_computing_is_cut_short(filled, monkeypatch):
    (folder, model, pool), get = filled, DirectoryStore.get
    monkeypatch.setattr("headrace.transfer.copy_queue._BATCH_UNITS", 2)
    monkeypatch.setattr(DirectoryStore, "get", lambda *args: time.sleep(0.4) or get(*args))
    with start(
        folder, pool, kv_pool_timeout=1, max_num_batched_tokens=512, max_model_len=512, num_gpu_blocks_override=200
    ) as llm:
        llm.generate(fresh_prompt(300), greedy(1))
        assert llm.engine.transfers.seconds_per_token > 0
        assert hit(llm, model, PROMPT) < 39


def test_time_in_the_queue_counts_against_a_slow_pool(tiny, tmp_path, monkeypatch):
    folder, model = tiny("llama")
    holds = DirectoryStore.holds
    lookups = []

    def slow_holds(store, keys):
        if len(keys) == 2 * 3:  # A prompt's save has one page more than its load.
            lookups.append(keys)
            time.sleep(0.4)
        return holds(store, keys)

    monkeypatch.setattr(DirectoryStore, "holds", slow_holds)
    with start(folder, tmp_path, kv_pool_timeout=1, num_gpu_blocks_override=200) as llm:
        assert_matches(model, llm.generate([fresh_prompt(12) for _ in range(32)], greedy(1, logprobs=1)))
    assert 0 < len(lookups) <= 3


def test_a_queue_of_loads_that_beat_computing_may_take_longer_than_the_timeout(tiny, tmp_path, monkeypatch):
    folder, get = tiny("llama")[0], DirectoryStore.get
    prompts = [fresh_prompt(10) for _ in range(12)]
    with start(folder, tmp_path, kv_pool_timeout=2, num_gpu_blocks_override=200) as llm:
        llm.generate(prompts, greedy(1))
        llm.engine.reset()
        llm.engine.transfers.seconds_per_token = 1.0
        monkeypatch.setattr(DirectoryStore, "get", lambda *args: time.sleep(0.25) or get(*args))
        assert [output.num_cached_tokens for output in llm.generate(prompts, greedy(1))] == [9] * 12


def test_pages_stay_pinned_while_a_slow_save_reads_them(tiny, tmp_path, monkeypatch):
    (folder, model), holds, prompts = tiny("llama"), DirectoryStore.holds, [fresh_prompt() for _ in range(6)]
    with monkeypatch.context() as patch:
        patch.setattr(DirectoryStore, "holds", lambda *args: time.sleep(0.05) or holds(*args))
        with start(folder, tmp_path) as llm:
            assert_matches(model, llm.generate(prompts, greedy(20, logprobs=1)))
            assert llm.engine.stats.preemptions > 0
    with start(folder, tmp_path) as llm:
        assert sum(hit(llm, model, prompt) for prompt in prompts) >= 39


def test_it_is_private_and_evicts_the_ends_of_old_prefixes(tiny, tmp_path):
    folder, model = tiny("llama")
    with start(folder, tmp_path / "pool", kv_pool_size="64K") as llm:
        prompts = [fresh_prompt() for _ in range(4)]
        for prompt in prompts:
            hit(llm, model, prompt)
            assert sum(file.stat().st_size for file in values_of(tmp_path / "pool")) <= 2**16
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.glob("pool/**/*"))
    with start(folder, tmp_path / "pool") as llm:
        newest, _, _, oldest = (hit(llm, model, prompt) for prompt in reversed(prompts))
        assert newest == 39 and 0 < oldest < 39


def put_values(store, numbers, content):
    keys = [key_of(b"", b"", number) for number in numbers]
    rows = np.full((len(keys), 1000), content, np.uint8)
    for key, row in zip(keys, rows):
        seal(key, row)
    store.put(keys, rows)
    return keys


def churn(pool, worker):
    store = DirectoryStore(pool, 2**16)
    for turn in range(200):
        keys = put_values(store, [(turn + index) % 90 for index in range(3)], content=worker)
        rows = np.empty((3, 1000), np.uint8)
        for key, size, row in zip(keys, store.get(keys, rows), rows):
            assert size is None or (size == 1000 and is_sound(key, row))


def test_eviction_spares_files_that_no_pool_wrote_and_does_not_count_them(tmp_path):
    store = DirectoryStore(tmp_path, 2**16)
    names = ["prices.csv", "draft-of-a-letter", "ab" * 32, "folder/inner"]
    foreign = [tmp_path / "v1/values" / name for name in names]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"x" * 2**16)
    abandoned_draft = tmp_path / "v1/values" / f"draft-{'0' * 32}"
    abandoned_draft.write_bytes(bytes(1000))
    keys = [put_values(store, [number], content=1)[0] for number in range(200)]
    assert all(file.read_bytes() == b"x" * 2**16 for file in foreign) and not abandoned_draft.exists()
    assert 58 <= sum(store.holds(keys)) <= 65


@pytest.mark.parametrize("is_link", [False, True])
def test_a_foreign_file_with_the_counters_name_is_refused(tmp_path, is_link):
    (tmp_path / "v1").mkdir(0o700)
    file = tmp_path / "v1/used"
    if is_link:
        file.symlink_to(tmp_path / "notes")
    file.write_text("12345678" if is_link else "id,value\n1,2\n")
    with pytest.raises(ValueError, match="v1/used was not written by a pool"):
        DirectoryStore(tmp_path, 2**16)


def test_several_processes_see_whole_values_and_keep_the_limit(tmp_path):
    with ProcessPoolExecutor(3, get_context("fork")) as processes:
        list(processes.map(churn, [tmp_path] * 3, range(3)))
    assert 0 < sum(file.stat().st_size for file in values_of(tmp_path)) <= 2**16


def test_a_full_disk(tmp_path):
    in_namespace("transfer.test_directory_pool:full_disk", tmp_path)


def full_disk(folder):
    model, pool = tiny_models.save("llama", folder), Path(folder, "small")
    pool.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", pool], check=True)
    with start(folder, pool) as llm:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (pool / "other").write_bytes(bytes(2**20))
        assert hit(llm, model, PROMPT) == 0 and counter(llm, "failures") == 1 and not values_of(pool)
        (pool / "other").unlink()
        wait_until(lambda: hit(llm, model, fresh_prompt()) == 0 and counter(llm, "saved_bytes"))
        assert_idle(llm)


def test_a_value_ends_in_the_documented_trailer(filled):
    value = values_of(filled[2])[0]
    mark, version, size, _, key = TRAILER.unpack(value.read_bytes()[-64:])
    assert (mark, version, size, key.hex()) == (b"HRKV", 1, 2 * 3 * 24 * 4, value.name)


def read_from_version_1(tmp_path, name, cache):
    """Never regenerate these files."""
    folder = shutil.copytree(Path(__file__).with_name("pools_v1") / name, tmp_path / name)
    (folder / "v1").chmod(0o700)
    with start(folder, folder, kv_cache_dtype=cache) as llm:
        return llm.generate({"prompt_token_ids": list(range(3, 16))}, greedy(1, logprobs=3))


@pytest.mark.parametrize("name", ["llama", "glm-5"])
@pytest.mark.parametrize("cache, tolerance", [("auto", 1e-3), ("fp8", 0.3)])
def test_pools_written_in_version_1_still_hit(tmp_path, monkeypatch, name, cache, tolerance):
    """If this fails, the keys, the trailer or a page's bytes have changed."""
    if name == "glm-5":  # Under their old keys, its values still show the bytes of a sparse MLA page.
        monkeypatch.setattr(fingerprint, "_arithmetic", lambda _: [])
    outputs = read_from_version_1(tmp_path, name, cache)
    assert outputs[0].num_cached_tokens == 12
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name), outputs, tolerance)


def test_glm_5s_pages_from_another_latent_norm_constant_miss(tmp_path):
    assert read_from_version_1(tmp_path, "glm-5", "auto")[0].num_cached_tokens == 0


@pytest.mark.parametrize("family, eps", [("deepseek-v3.2", 1e-5), ("glm-5", 1e-6)])
def test_models_whose_latent_norm_constant_is_1e_6_keep_their_keys(tmp_path, family, eps):
    tiny_models.save(family, tmp_path, rms_norm_eps=eps)
    assert fingerprint._arithmetic(Checkpoint(EngineConfig(model=str(tmp_path)))) == []


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"kv_pool": "redis://host:1"}, "directory or mooncake"),
        ({"kv_pool": "mooncake://host:70000"}, "directory or mooncake"),
        ({"kv_pool": "/dev/null/pool"}, "cannot use /dev/null/pool"),
        ({"kv_pool_size": "lots"}, "kv_pool_size"),
        ({"kv_pool_size": 20}, "20 bytes is too small"),
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
    ],
)
def test_bad_options(tiny, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        start(tiny("llama")[0], tmp_path, **options)


def test_a_pool_that_others_can_open_is_refused(filled):
    (filled[2] / "v1").chmod(0o777)
    with pytest.raises(ValueError, match="no one else can open"):
        start(filled[0], filled[2])
