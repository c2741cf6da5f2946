"""What the scheduler promises for sliding windows and recurrent state. Its random test covers their correctness."""

import random

import pytest
from support.fake_device import VOCAB, expected_output
from support.scheduler_harness import Harness

from headrace.cache_groups import BoundedGroups
from headrace.config import Speculation
from headrace.scheduler import Replicas

WINDOW = BoundedGroups(window=40, num_window_pages=48)
STATE = BoundedGroups(num_states=12)
both_groups = pytest.mark.parametrize("groups", [WINDOW, STATE], ids=["window", "state"])


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    """An eighth of the real ones, as the pages are."""
    monkeypatch.setattr("headrace.scheduler.kv_cache_manager._REFRESH_TOKENS", 8)
    monkeypatch.setattr("headrace.scheduler.state_group.CHECKPOINT_TOKENS", 64)


def new_harness(groups, **options):
    return Harness(**{"pages": 400, "page_size": 8, "max_tokens": 50, "groups": groups} | options)


def tokens(count, seed):
    return random.Random(seed).choices(range(VOCAB), k=count)


@pytest.mark.parametrize("groups, most", [(WINDOW, 7), (STATE, 3)], ids=["window", "state"])
def test_a_decoding_sequence_holds_no_more_as_it_grows(groups, most):
    harness = new_harness(groups, in_flight=1)
    request = harness.add(tokens(5, 0), 300)
    *_, pool = harness.scheduler.kv_cache.pools.values()
    held = []
    harness.steps_until_finished(request, each_step=lambda: held.append(pool.in_use))
    assert max(held) <= most
    assert harness.outputs[request] == expected_output(tokens(5, 0), 300)


@both_groups
def test_a_second_turn_resumes_near_the_end_of_the_first(groups):
    harness = new_harness(groups)
    prompt = tokens(100, 0)
    harness.add(prompt, 250)
    harness.drain()
    first_turn = prompt + harness.outputs[0]
    assert len(first_turn) - harness.cached_tokens(first_turn + tokens(9, 1)) <= 64


@both_groups
def test_a_turn_that_drops_a_long_reply_resumes_near_the_end_of_the_prompt(groups):
    """The reply's checkpoints and pages outnumber the group, and must not push out those of the prompt."""
    harness = new_harness(groups, in_flight=1)
    prompt = tokens(130, 0)
    harness.add(prompt, 800)
    harness.drain()
    assert harness.cached_tokens(prompt[:-3] + tokens(20, 1)) >= 96


@both_groups
def test_prompts_that_arrive_together_compute_their_shared_start_at_most_twice(groups):
    harness = new_harness(groups)
    prompts = [tokens(120, 0) + tokens(300, seed) for seed in range(1, 6)]
    for prompt in prompts:
        harness.add(prompt)
    harness.drain()
    assert harness.outputs == [expected_output(prompt, 4) for prompt in prompts]
    assert sorted(harness.cached.values())[2:] == [120] * 3


def test_a_hit_is_cut_back_to_where_the_state_was_saved():
    harness = new_harness(STATE)
    harness.cached_tokens(tokens(200, 0))
    assert harness.cached_tokens(tokens(200, 0)[:150] + [1] * 30) == 128


@both_groups
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_long_reply_keeps_its_resume_points_while_other_requests_come_and_go(groups, keeps_reply):
    harness = new_harness(groups, max_seqs=3, in_flight=1)
    prompt = tokens(130, 0)
    chat = harness.add(prompt, 400)

    def keep_the_batch_full():
        if len(harness.outputs) - len(harness.finished) < 3:
            harness.add(tokens(44, len(harness.outputs)), 50)

    harness.steps_until_finished(chat, keep_the_batch_full)
    history = prompt + harness.outputs[chat] if keeps_reply else prompt[:-3]
    assert len(history) - harness.cached_tokens(history + tokens(9, 1)) <= 64


def test_a_long_prompt_does_not_evict_the_checkpoints_of_idle_chats():
    harness = new_harness(STATE, max_tokens=1000, in_flight=1)
    chats = [tokens(50, seed) for seed in range(9)]
    for chat in chats:
        harness.cached_tokens(chat)
    harness.add(tokens(1000, 9), 1)
    harness.drain()
    assert [harness.cached_tokens(chat) for chat in chats] == [16] * 9


def test_a_window_that_is_computed_again_replaces_its_pages_that_were_about_to_be_evicted():
    harness = new_harness(WINDOW, in_flight=1)
    prompt = tokens(200, 0)
    harness.cached_tokens(prompt + tokens(100, 1))
    harness.add(prompt, 1, prompt_logprobs=0)  # It takes no hit.
    harness.drain()
    harness.add(tokens(600, 2), 1)
    harness.drain()
    assert harness.cached_tokens(prompt) >= 168


def test_a_short_prompt_takes_no_whole_window_to_ask_the_pool():
    harness = new_harness(WINDOW, pooled=True, max_seqs=16)
    for seed in range(12):
        harness.add(tokens(10, seed))
    harness.launch()
    assert len(harness.scheduler.fetching) == 12


def drafting_harness(**options):
    speculation = Speculation(method="mtp", num_speculative_tokens=3)
    return new_harness(STATE, speculation=speculation, **options)


def test_the_states_of_drafts_keep_no_request_waiting():
    harness = drafting_harness(in_flight=1, max_seqs=16)
    for seed in range(2):
        harness.add(tokens(5, seed), 200)
    while not (harness.plans and harness.plans[-1].drafting):
        harness.step()
    for seed in range(2, 9):
        harness.add(tokens(5, seed), 200)
    harness.step()
    assert len(harness.scheduler.running) == 9


def test_replicas_that_wait_for_their_drafts_stay_in_step():
    early, late = harnesses = [drafting_harness(), drafting_harness()]
    replicas = Replicas([harness.scheduler for harness in harnesses])
    early.add(tokens(5, 0), 200)
    early.launch()
    assert early.plans[-1].drafting
    late.add(tokens(5, 1), 200)
    assert replicas.schedule() == {}
    early.complete()
    early.complete()
    assert replicas.schedule().keys() == {0, 1}
