"""What the scheduler promises for sliding windows and recurrent state. Its random test covers their correctness."""

import random

import pytest
from support.fake_device import VOCAB, expected_output
from support.scheduler_harness import Harness

from headrace.cache_groups import BoundedGroups

WINDOW = BoundedGroups(window=40, num_window_pages=48)
STATE = BoundedGroups(num_states=12)
both_groups = pytest.mark.parametrize("groups", [WINDOW, STATE], ids=["window", "state"])


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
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
