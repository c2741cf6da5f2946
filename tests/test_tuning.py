"""`headrace tune`, on kernels whose candidates move a made-up clock."""

import json
import shutil

import pytest
from support import exhaustive
from support.interpreter import strict_interpreter
from support.planted import planting
from support.reference import assert_matches, greedy, load, random_prompts

from headrace.backends import Backend
from headrace.backends.base import KernelFailure
from headrace.backends.triton.launch import Hardware
from headrace.backends.triton.tiles import tunable
from headrace.backends.triton.tiles.tunable import Tunable, using_choices
from headrace.cli import main
from headrace.runner import tile_tables, tuning

SMALL = {"block_size": 4, "max_model_len": 24, "max_num_seqs": 2, "num_gpu_blocks_override": 24}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()] + ["--device=cpu", "--dtype=float32"]
SECONDS = {"usual": 2.0, "slow": 3.0, "fast": 1.0, "wrong": 0.1, "broken": 0.1}
PRODUCT = Tunable("product", "usual", candidates=["slow", "fast", "broken"])
ATTENTION = Tunable("attention", "usual", candidates=["wrong"])
LOOK_UP = Tunable("look_up", "usual", candidates=["slow"])


@pytest.fixture
def used(tmp_path, monkeypatch):
    """Makes Triton's back end run references that read the entries above. Gives the list of what they read."""
    used = []

    def reading(entry):
        def run(reference, *args, **kwargs):
            used.append(entry.get())
            result = reference(*args, **kwargs)
            return -result if used[-1] == "wrong" else result

        return run

    def warm_up(backend, dry_run):
        first = len(used)
        dry_run()
        if "broken" in used[first:]:
            raise KernelFailure({"linear": ValueError("too large")})

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "perf_counter", lambda: sum(SECONDS[each] for each in used))
    monkeypatch.setattr("headrace.backends.triton.backend.TritonBackend.kernels", Backend.kernels)
    monkeypatch.setattr("headrace.backends.triton.backend.TritonBackend.graph_sizes", None)
    monkeypatch.setattr("headrace.backends.triton.backend.TritonBackend.warm_up", warm_up)
    wrappers = {"linear": reading(PRODUCT), "gqa_attention": reading(ATTENTION), "take_rows": reading(LOOK_UP)}
    with strict_interpreter(), planting(**wrappers):
        yield used


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", exhaustive("gpt-oss")])
def test_the_fastest_right_candidate_is_saved_and_later_starts_use_it(
    tiny, used, tmp_path, capsys, monkeypatch, family
):
    folder, model = tiny(family)

    def options_used(**options):
        with load(folder, **SMALL | options) as llm:
            used.clear()
            assert_matches(model, llm.generate(random_prompts(5), greedy(2, logprobs=1)))
        return set(used)

    assert options_used() == {"usual"}
    main(["tune", str(folder), *FLAGS])
    said = capsys.readouterr().err
    assert "'broken' does not compile" in said and "'wrong' is dropped" in said and "look_up: the default stays" in said
    (file,) = tmp_path.glob("cache/headrace/tiles/*/*.json")
    assert json.loads(file.read_text())["choices"] == {"product": "'fast'"}

    assert options_used() == {"usual", "fast"}
    assert options_used(block_size=8) == {"usual"}  # another shape
    monkeypatch.setattr(tile_tables, "SHIPPED", tmp_path / "shipped")
    shutil.copytree(file.parents[1], tile_tables.SHIPPED)
    file.write_text("{")
    assert options_used() == {"usual", "fast"}
    file.write_text('{"choices": {"product": "no longer a candidate"}}')  # The user's table comes first.
    assert options_used() == {"usual"}


def test_a_family_of_cards_has_its_own_default(monkeypatch):
    entry = Tunable("keys", 64, candidates=[128], families={"ada": 32})
    for family, default in ("hopper", 64), ("ada", 32):
        card = Hardware(has_pdl=False, num_sms=1, shared_memory=1, family=family)
        monkeypatch.setattr(tunable, "hardware", lambda card=card: card)
        assert entry.get() == default
        with using_choices({"keys": "128"}):
            assert entry.get() == 128


def test_there_is_nothing_to_tune_on_a_cpu(tiny):
    with pytest.raises(SystemExit, match="only the GPU's kernels have tiles to tune"):
        main(["tune", str(tiny("llama")[0]), *FLAGS])
