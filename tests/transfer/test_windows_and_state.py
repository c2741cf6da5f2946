"""The pool and the handoff for models with sliding windows or recurrent state, checked against transformers."""

import itertools
import shutil
from array import array
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest
import transformers
from support import exhaustive, mtp, tiny_models
from support.layouts import options_of
from support.namespaces import in_namespace, require_module
from support.pools import MooncakeMaster, counter, fresh_prompt, hit, start
from support.reference import assert_idle, assert_matches, greedy, reference_logprobs
from support.servers import wait_until

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig, Speculation
from headrace.engine import Engine
from headrace.messages import Request, Source
from headrace.transfer.directory_store import DirectoryStore
from headrace.transfer.transports import Nixl

pytestmark = pytest.mark.slow

FAMILIES = ["mistral-window", "gpt-oss", "qwen3-next"]
LENGTH = 70
EARLY_POINT = 36  # the last page boundary that is 32 tokens or more before the end of such a prompt
_request_ids = itertools.count(10**6)


def prompt_of(*parts):
    return {"prompt_token_ids": [token for part in parts for token in part]}


def fresh_tokens(length):
    return fresh_prompt(length)["prompt_token_ids"]


def last_point(model):
    """Where a prompt of `LENGTH` tokens resumes. A window's pages are there at its end, and a state only if planned."""
    return EARLY_POINT if model.config.model_type == "qwen3_next" else LENGTH - 1


def zero(file):
    file.write_bytes(bytes(file.stat().st_size))


def pool_hit(llm, model, prompt):
    """As `hit`, by an instance that remembers nothing."""
    llm.engine.reset()
    return hit(llm, model, prompt)


@pytest.mark.parametrize("family, second_turn", [("mistral-window", 78), ("gpt-oss", 78), ("qwen3-next", EARLY_POINT)])
def test_a_second_turn_resumes_near_the_end_of_the_first(tiny, tmp_path, family, second_turn):
    folder, model = tiny(family)
    question = fresh_tokens(LENGTH)
    # In a smaller cache, the reply's save is dropped if the prompt's is still under way.
    with start(folder, tmp_path, num_gpu_blocks_override=64) as llm:
        reply = llm.generate(prompt_of(question), greedy(10))[0].outputs[0].token_ids
    with start(folder, tmp_path) as llm:
        assert hit(llm, model, prompt_of(question, reply, fresh_tokens(10))) == second_turn
        assert pool_hit(llm, model, prompt_of(question[:38], fresh_tokens(10))) == EARLY_POINT
        assert pool_hit(llm, model, prompt_of(question) | {"cache_salt": "another tenant"}) == 0
        assert counter(llm, "failures") == 0
        assert_idle(llm)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_prompts_that_share_a_start_resume_at_its_end_from_the_third_on(tiny, tmp_path, family):
    folder, model = tiny(family)
    shared = fresh_tokens(39)
    with start(folder, tmp_path) as llm:
        assert [pool_hit(llm, model, prompt_of(shared, fresh_tokens(50))) for _ in range(3)] == [0, 0, 39]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_damaged_or_missing_value_gives_the_right_answer_and_is_replaced(tiny, tmp_path, monkeypatch, family):
    folder, model = tiny(family)
    prompt = fresh_prompt(LENGTH)
    read = []
    get = DirectoryStore.get
    monkeypatch.setattr(DirectoryStore, "get", lambda store, keys, rows: read.extend(keys) or get(store, keys, rows))
    with start(folder, tmp_path) as llm:
        assert [pool_hit(llm, model, prompt) for _ in range(2)] == [0, last_point(model)]
        for index, damage in itertools.product([0, -1], [Path.unlink, zero]):  # The last value is a tail's.
            read.clear()
            whole = pool_hit(llm, model, prompt)
            damage(tmp_path / "v1/values" / read[index])
            assert pool_hit(llm, model, prompt) < whole
            assert pool_hit(llm, model, prompt) >= last_point(model)
        assert counter(llm, "failures") == 2


def test_instances_share_no_page_if_only_ones_window_slides(tiny, tmp_path):
    folder, model = tiny("mistral-window")
    with start(folder, tmp_path) as sliding, start(folder, tmp_path, max_model_len=13) as fixed:
        for writer, reader in itertools.permutations([sliding, fixed]):
            prompt = fresh_prompt(7)
            assert [pool_hit(llm, model, prompt) for llm in (writer, reader, writer)] == [0, 0, 6]


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-next"])
def test_tails_written_in_version_1_still_hit(tmp_path, name):
    """If this fails, the keys or the bytes of a window's page or of a state have changed. Never regenerate these."""
    folder = shutil.copytree(Path(__file__).with_name("pools_v1") / name, tmp_path / name)
    (folder / "v1").chmod(0o700)
    with start(folder, folder) as llm:
        outputs = llm.generate(prompt_of(range(3, 16)), greedy(1, logprobs=3))
    assert outputs[0].num_cached_tokens == 12
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(folder), outputs)


def engine(folder, layout=None, **options):
    """Unlike `LLM`, a bare engine can take a role in a handoff without a server."""
    small = {"block_size": 3, "max_num_batched_tokens": 23, "num_gpu_blocks_override": 64, "max_model_len": 96}
    patient = {"kv_handoff_timeout": 30, "kv_pool_timeout": 30}
    options = small | patient | options_of(layout or {}) | options
    config = EngineConfig(model=str(folder), device="cpu", skip_tokenizer_init=True, kv_role="kv_both", **options)
    return closing(Engine(Checkpoint(config)))


def answers(engine, model, prompts, fields):
    """Run a request for each prompt, and check its logprobs. Returns the tokens that came from a cache."""
    requests = {next(_request_ids): each for each in zip(prompts, fields)}
    for number, (prompt, own_fields) in requests.items():
        engine.add(Request(number, array("i", prompt).tobytes(), logprobs=0, **own_fields))
    updates = defaultdict(list)
    while engine.has_work:
        for update in engine.step():
            updates[update.id].append(update)
    engine.transfers.wait_for_jobs()
    for number, (prompt, own_fields) in requests.items():
        entries = [entry for update in updates[number] for entry in update.logprobs or []]
        expected = reference_logprobs(model, prompt + [entry.token for entry in entries])[len(prompt) - 1 :]
        assert len(entries) == own_fields["max_tokens"]
        for entry, logprobs in zip(entries, expected):
            assert entry.logprob == pytest.approx(logprobs[entry.token].item(), abs=1e-3)
    return [updates[number][-1].num_cached_tokens for number in requests]


def answer(engine, model, prompt):
    return answers(engine, model, [prompt], [{"max_tokens": 5}])[0]


def handed_off(prefill, decode, model, *prompts, max_tokens=5):
    """The tokens that decode has received, for answers that are checked to be right."""
    sources = [Source(*prefill.handoff_address, lease=f"lease {next(_request_ids)}") for _ in prompts]
    before = decode.stats.transfers["handoff_received_tokens"]
    answers(prefill, model, prompts, [{"max_tokens": 1, "lease": source.lease} for source in sources])
    answers(decode, model, prompts, [{"max_tokens": max_tokens, "source": source} for source in sources])
    for each in (prefill, decode):
        wait_until(lambda each=each: each.step() or not each.stats.cache_usage)
    return decode.stats.transfers["handoff_received_tokens"] - before


def check_both_ways(folder, model, layout, **options):
    """Between one rank and another layout, by the handoff and through the pool."""
    with engine(folder, **options) as first, engine(folder, layout, **options) as second:
        for writer, reader in itertools.permutations([first, second]):
            for length in (1, 2, 9, 39, LENGTH):  # Inside the window and past it, and at each place in a page.
                prompt = fresh_tokens(length)
                assert handed_off(writer, reader, model, prompt) == length - 1
            # Both now start from their own caches, where decode has kept what it received.
            assert handed_off(writer, reader, model, prompt + fresh_tokens(11)) == 11

            prompt = fresh_tokens(LENGTH)
            assert [answer(each, model, prompt) for each in (writer, reader)] == [0, last_point(model)]
            assert reader.stats.transfers["handoff_failures"] == reader.stats.transfers["pool_failures"] == 0


@pytest.fixture(scope="module")
def nixl():
    require_module("nixl")


@pytest.mark.parametrize(
    "family, layout",
    [
        ("mistral-window", {}),
        ("gpt-oss", {}),
        ("qwen3-next", {"tp": 2}),
        exhaustive("mistral-window", {"tp": 2}),
        exhaustive("gpt-oss", {"tp": 2}),
    ],
    ids=str,
)
def test_pages_go_both_ways_between_layouts(nixl, tiny, tmp_path, family, layout):
    check_both_ways(*tiny(family), layout, kv_pool=str(tmp_path))


@pytest.mark.exhaustive
def test_state_is_split_by_its_own_heads_while_kv_heads_are_copied(nixl, tmp_path):
    heads = {"num_key_value_heads": 1, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    model = tiny_models.save("qwen3-next", tmp_path, **heads)
    check_both_ways(tmp_path, model, {"tp": 2}, kv_pool=str(tmp_path / "pool"))


@pytest.mark.parametrize("family, drafts", [("gpt-oss", None), ("qwen3-next", "mtp"), exhaustive("gpt-oss", "ngram")])
def test_a_batch_is_handed_off_with_drafts_preemption_and_two_steps_in_flight(nixl, tiny, tmp_path, family, drafts):
    folder, model = (tmp_path, mtp.save(family, tmp_path)[0]) if drafts == "mtp" else tiny(family)
    options = {"kv_pool": str(tmp_path / "pool"), "kv_lease_seconds": 3600}
    if drafts:
        options["speculative_config"] = Speculation(method=drafts, num_speculative_tokens=2)
    lengths = (37, 38, 39, 4)
    with engine(folder, **options) as prefill, engine(folder, num_gpu_blocks_override=36, **options) as decode:
        prefill.max_in_flight = decode.max_in_flight = 2
        assert handed_off(prefill, decode, model, *map(fresh_tokens, lengths), max_tokens=30) == sum(lengths) - 4
        assert decode.stats.preemptions > 0


def test_a_handoff_is_refused_if_only_one_sides_window_slides(nixl, tiny, caplog):
    folder, model = tiny("mistral-window")
    with engine(folder) as prefill, engine(folder, max_model_len=13) as decode:
        assert handed_off(prefill, decode, model, fresh_tokens(7)) == 0
    assert "max_model_len is past the model's sliding window" in caplog.text


def test_an_instance_with_both_roles_ends_the_lease_of_a_request_that_is_aborted_as_it_waits(nixl, tiny):
    folder, model = tiny("mistral-window")
    prompt = fresh_tokens(20)
    with engine(folder, kv_lease_seconds=3600) as prefill, engine(folder) as decode:
        source = Source(*prefill.handoff_address, lease="lease")
        answers(prefill, model, [prompt], [{"max_tokens": 1, "lease": source.lease}])
        assert prefill.stats.cache_usage > 0
        decode.add(Request(0, array("i", prompt).tobytes(), max_tokens=1, source=source))
        decode.abort(0)
        wait_until(lambda: prefill.step() or not prefill.stats.cache_usage)


def test_a_failed_read_of_a_tail_leaves_nothing_of_the_handoff(nixl, tiny, monkeypatch):
    folder, model = tiny("qwen3-next")
    read = Nixl.read
    sizes = []

    def read_only_full_pages(transport, peer, local, remote, size, gpu):
        sizes.append(size)
        if size != sizes[0]:
            raise OSError("no route")
        read(transport, peer, local, remote, size, gpu)

    monkeypatch.setattr(Nixl, "read", read_only_full_pages)
    with engine(folder) as prefill, engine(folder) as decode:
        assert handed_off(prefill, decode, model, fresh_tokens(20)) == 0
        assert decode.stats.transfers["handoff_received_bytes"] > 0
        assert decode.stats.transfers["handoff_failures"] == 1


@pytest.mark.parametrize("family", ["qwen3-next", exhaustive("gpt-oss"), exhaustive("mistral-window")])
def test_over_mooncake(tmp_path, family):
    require_module("mooncake.store")
    in_namespace("transfer.test_windows_and_state:over_mooncake", tmp_path, family)


def over_mooncake(folder, family):
    MooncakeMaster().start()
    model = tiny_models.save(family, folder)
    check_both_ways(folder, model, {}, kv_transport="mooncake", kv_pool=MooncakeMaster.URL, kv_pool_size="64M")
