"""The scheduler, against a fake device that fails on a wrong, stale or overwritten page."""

import random
from array import array
from types import SimpleNamespace

import pytest
from support.fake_device import VOCAB, expected_output
from support.scheduler_harness import Harness

from headrace.cache_groups import BoundedGroups, most_window_pages
from headrace.config import Speculation
from headrace.messages import FAILED, Request, Sampling, Source
from headrace.scheduler import Replicas


@pytest.fixture
def clock(monkeypatch):
    """The scheduler's time, which moves only when a test sets `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("headrace.scheduler.scheduler.time", clock)
    return clock


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_sequences_that_sit_out_for_their_masks_give_up_the_rows_that_others_need(clock, in_flight, penalty):
    harness = Harness(max_seqs=3, in_flight=in_flight)
    harness.late_masks = 1.0
    for token in range(3):
        harness.add([token], 6, sampling=Sampling(masked=True, presence_penalty=penalty))

    def run_while_no_mask_comes():
        for _ in range(20):
            harness.launch()
            if harness.results:
                harness.complete()

    plain = harness.add([1, 2], 6)
    run_while_no_mask_comes()
    assert len(harness.deferred) == 3 and not harness.scheduler.preemptions  # A brief wait costs no row.
    clock.now += 1
    run_while_no_mask_comes()
    assert harness.finished == {plain: "length"} and harness.scheduler.preemptions == 1

    second = harness.add([2, 2], 6)  # It passes the one that was preempted, which still has no mask.
    run_while_no_mask_comes()
    assert second in harness.finished and harness.scheduler.preemptions == 1
    harness.late_masks = 0.0
    harness.drain()
    assert harness.outputs == [expected_output(prompt, 6) for prompt in ([0], [1], [2], [1, 2], [2, 2])]


def random_groups(rng, kinds, page_size):
    """Often as small as an engine ever makes them."""
    window = rng.choice([1, 2, 5, 9]) if "window" in kinds else 0
    least_pages = 2 * (most_window_pages(page_size=page_size, window=window) + 1)
    num_window_pages = least_pages + rng.choice([0, 2, 40]) if window else 0
    num_states = rng.choice([8, 9, 40]) if "state" in kinds else 0
    return BoundedGroups(window, num_window_pages, num_states)


@pytest.mark.parametrize("seeds", [range(first, first + 100) for first in range(0, 400, 100)], ids=str)
@pytest.mark.parametrize("kinds", ["full", "window", "state", "window and state"])
def test_random_traffic_gives_right_outputs_and_leaks_nothing(kinds, seeds, clock, monkeypatch):
    monkeypatch.setattr("headrace.scheduler.state_group.CHECKPOINT_TOKENS", 6)
    monkeypatch.setattr("headrace.scheduler.kv_cache_manager.PROMPT_MARGIN_TOKENS", 2)
    monkeypatch.setattr("headrace.scheduler.kv_cache_manager._REFRESH_TOKENS", 3)
    for seed in seeds:
        run_random_traffic(seed, kinds, clock)


def run_random_traffic(seed, kinds, clock):
    rng = random.Random(seed)
    page_size = rng.randint(1, 4)
    ranks = rng.choice([1, 1, 2, 3]) if kinds == "full" else 1
    harness = Harness(
        groups=random_groups(rng, kinds, page_size),
        pages=-(-24 // (page_size * ranks)) + rng.choice([0, 2, 20]),
        context_ranks=ranks,
        speculation=Speculation(method="mtp", num_speculative_tokens=rng.randint(1, 3)) if seed % 2 else None,
        page_size=page_size,
        in_flight=rng.randint(1, 3),
        max_seqs=rng.randint(1, 6),
        max_tokens=rng.choice([1, 3, 7, 50]),
        prefix_caching=(caching := rng.random() < 0.8),
        pooled=caching and rng.random() < 0.6,
    )
    harness.late_masks = 0.3
    harness.transfers.handoff_rate = 0.3
    expected = []
    stem = rng.choices(range(VOCAB), k=8)
    for _ in range(60):
        clock.now += 1
        if rng.random() < 0.4:
            prompt = stem[: rng.randint(0, 8)] + rng.choices(range(VOCAB), k=rng.randint(1, 6))
            max_tokens = rng.randint(1, 10)
            stops = frozenset(rng.choice([(), (), (0,)]))
            handoff = rng.choice([{}, {}, {"lease": "held"}, {"source": Source("", 0, "")}])
            sampling = Sampling(masked=rng.random() < 0.2, presence_penalty=rng.choice([0.0, 1.0]))
            priority = len(prompt) % 3 if seed % 3 == 0 else 0
            harness.add(prompt, max_tokens, stop_token_ids=stops, sampling=sampling, priority=priority, **handoff)
            expected.append(expected_output(prompt, max_tokens, stops))
        if expected and rng.random() < 0.15:
            victim = rng.randrange(len(expected))
            harness.scheduler.abort_request(victim)
            harness.finished.setdefault(victim, "abort")
        if harness.scheduler.has_work:
            harness.step()
    harness.drain()
    for request, (output, whole) in enumerate(zip(harness.outputs, expected)):
        assert output == (whole[: len(output)] if harness.finished[request] == "abort" else whole), seed


@pytest.mark.parametrize("in_flight", [1, 2])
def test_repeated_preemption_changes_no_output(in_flight):
    harness = Harness(pages=10, in_flight=in_flight)
    prompts = [[0, n % 3, n // 3] for n in range(6)]
    for prompt in prompts:
        harness.add(prompt, 15)
    harness.drain()
    assert harness.outputs == [expected_output(prompt, 15) for prompt in prompts]
    assert harness.scheduler.preemptions > 3


def test_a_slow_pool_gets_the_reply_of_a_prompt_that_it_is_saving_but_no_other_prompt():
    harness = Harness(pages=20, in_flight=1, pooled=True)
    scheduler = harness.scheduler
    saved_pages = []
    for prompt in ([0] * 24, [1] * 4):
        request = harness.add(prompt, 5)
        harness.launch()
        (fetch,) = scheduler.take_orders()
        scheduler.fetched(fetch.request, 0, from_pool=True)
        while request not in harness.finished:
            harness.launch()
            harness.complete()
        saved_pages.append([len(save.pages) for save in scheduler.take_orders()])
    assert saved_pages == [[12, 14], []]


def test_a_request_larger_than_the_cache_is_refused_on_arrival():
    with pytest.raises(ValueError, match="needs 9 tokens and the cache holds 8"):
        Harness(pages=4).add([0] * 5, 4)


@pytest.mark.parametrize("length, hit", [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8)])
def test_a_repeated_prompt_hits_whole_pages_and_computes_its_last_token(length, hit):
    harness = Harness(page_size=4)
    assert [harness.cached_tokens([1] * length) for _ in range(2)] == [0, hit]


def test_a_page_is_a_hit_only_after_the_same_prefix_and_salt():
    harness = Harness()
    assert harness.cached_tokens([0, 0, 1, 1, 2], cache_salt="a") == 0
    assert harness.cached_tokens([2, 2, 1, 1, 2], cache_salt="a") == 0
    assert harness.cached_tokens([0, 0, 1, 1, 2], cache_salt="b") == 0
    assert harness.cached_tokens([0, 0, 1, 1, 2]) == 0
    assert harness.cached_tokens([0, 0, 1, 1, 2], cache_salt="a") == 4


def test_an_aborted_prefill_leaves_only_its_confirmed_pages():
    harness = Harness(max_tokens=4)
    request = harness.add([1] * 20)
    harness.step()
    harness.scheduler.abort_request(request)
    assert harness.scheduler.pages.in_use == 10  # A step in flight can still write them.
    harness.drain()
    assert harness.cached_tokens([1] * 20) == 4


def test_a_failed_row_ends_alone_and_its_pages_are_not_cached():
    harness = Harness()
    failed = harness.add([1] * 7)
    other = harness.add([2] * 7)
    harness.launch()
    harness.results[0].tokens[0] = FAILED
    harness.drain()
    assert harness.finished == {failed: "error", other: "length"} and harness.outputs[failed] == []
    assert (harness.cached_tokens([1] * 7), harness.cached_tokens([2] * 7)) == (0, 6)


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    harness = Harness(max_tokens=64)
    for _ in range(4):
        harness.add([1] * 11, 1)
    harness.drain()
    assert harness.computed == 11 + 3


def test_eviction_takes_the_end_of_the_oldest_prefix_first():
    harness = Harness(pages=9)
    harness.cached_tokens([0] * 7)
    harness.cached_tokens([1] * 7)
    assert (harness.cached_tokens([1] * 7), harness.cached_tokens([0] * 7)) == (6, 4)


def test_requests_go_to_the_replica_with_their_prefix_until_it_is_far_busier():
    harnesses = [Harness(pages=999, page_size=64, max_tokens=999) for _ in range(2)]
    harnesses[1].cached_tokens([1] * 200)
    replicas = Replicas([harness.scheduler for harness in harnesses])
    for request in range(10, 16):
        replicas.add_request(Request(request, array("i", [1] * 200).tobytes(), 1))
    assert [list(harness.scheduler.waiting) for harness in harnesses] == [[13, 15], [10, 11, 12, 14]]


def unique_prompt(harness, length):
    """A prompt that shares no page with the harness's others."""
    return [1000 + len(harness.outputs)] * length


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("num_long", [1, 3])
@pytest.mark.parametrize("length, steps", [(2, 1), (8, 1), (30, 4)])
def test_a_short_request_passes_long_prompts_at_half_of_each_step(in_flight, num_long, length, steps):
    harness = Harness(pages=999, in_flight=in_flight)
    for _ in range(num_long):
        harness.add(unique_prompt(harness, 400), 1)
    harness.step()
    short = harness.add(unique_prompt(harness, length), 1)
    assert harness.steps_until_finished(short) == steps + in_flight - 1
    assert list(harness.finished) == [short]


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    harness = Harness(pages=999, in_flight=1)
    history = [0] * 300
    harness.cached_tokens(history)
    harness.add([1] * 200, 1)
    harness.step()
    assert harness.steps_until_finished(harness.add([*history, 2, 2], 1)) == 1


@pytest.mark.parametrize("seed", range(20))
def test_no_stream_of_short_requests_holds_a_long_prompt_below_half_speed(seed):
    rng = random.Random(seed)
    harness = Harness(pages=999, in_flight=1, max_seqs=rng.randint(2, 8))

    def add_short_requests():
        for _ in range(rng.randint(1, 4)):
            harness.add(unique_prompt(harness, rng.randint(3, 12)), 1)

    harness.add(unique_prompt(harness, 160), 1)
    second = harness.add(unique_prompt(harness, 240), 1)
    # A short request's last token counts as a decode, which comes before the budget is halved.
    assert harness.steps_until_finished(second, add_short_requests) <= (160 + 240) / 8 + 2


def test_short_requests_do_not_keep_a_prompt_that_needs_the_whole_cache_waiting():
    harness = Harness(pages=50, in_flight=1)
    harness.add(unique_prompt(harness, 60), 1)
    whole = harness.add(unique_prompt(harness, 99), 1)
    assert harness.steps_until_finished(whole, lambda: harness.add(unique_prompt(harness, 4), 5)) <= 25


@pytest.mark.parametrize("seed", range(20))
def test_sharing_a_step_among_prompts_wastes_none_of_it(seed):
    rng = random.Random(seed)
    harness = Harness(pages=999, max_seqs=16, in_flight=1)
    for _ in range(12):
        harness.add(unique_prompt(harness, rng.choice([2, 5, 17, 90])), 1)
    harness.drain()
    assert {plan.num_tokens for plan in harness.plans[:-1]} == {16}


@pytest.mark.parametrize("seed", range(40))
def test_no_request_starts_or_keeps_its_pages_at_the_cost_of_a_more_urgent_one(seed):
    rng = random.Random(seed)
    harness = Harness(pages=12, max_seqs=rng.randint(2, 6), max_tokens=rng.choice([7, 50]), in_flight=1)
    scheduler = harness.scheduler
    priorities = []
    expected = []
    while len(priorities) < 30 or scheduler.has_work:
        if len(priorities) < 30:
            prompt = unique_prompt(harness, rng.randint(2, 10))
            priorities.append(rng.choice([-5, 0, 0, 3]))
            expected.append(expected_output(prompt, 12))
            harness.add(prompt, 12, priority=priorities[-1])
        ran_before = set(scheduler.running)
        harness.launch()
        for started in scheduler.running.keys() - ran_before:
            assert all(priorities[started] <= priorities[other] for other in scheduler.waiting)
        for preempted in ran_before - scheduler.running.keys():
            assert all(priorities[preempted] >= priorities[other] for other in scheduler.running)
        harness.complete()
    assert harness.outputs == expected
    assert scheduler.preemptions > 0


def test_an_urgent_prompt_gets_the_whole_of_each_step():
    harness = Harness(pages=999, in_flight=1)
    harness.add(unique_prompt(harness, 400), 1)
    harness.step()
    harness.add(unique_prompt(harness, 4), 1)
    urgent = harness.add(unique_prompt(harness, 48), 1, priority=-1)
    assert harness.steps_until_finished(urgent) == 3
    assert list(harness.finished) == [urgent]


def test_prompts_of_one_length_are_served_in_turn():
    harness = Harness(pages=999, in_flight=1)
    requests = [harness.add(unique_prompt(harness, 48), 1) for _ in range(4)]
    assert [harness.steps_until_finished(request) for request in requests] == [3, 3, 3, 3]


@pytest.mark.parametrize("shared_pages", [0, 3])
def test_short_requests_fill_the_cache_of_every_context_rank(shared_pages):
    harness = Harness(pages=4, context_ranks=8, page_size=8, max_seqs=64, max_tokens=999, in_flight=1)
    system_prompt = [0] * (8 * shared_pages)
    harness.cached_tokens([*system_prompt, 1])
    for _ in range(40):
        harness.add(system_prompt + unique_prompt(harness, 2))
    harness.step()
    assert len(harness.scheduler.running) == 32 - shared_pages
    assert harness.scheduler.stats.cache_usage == 1


@pytest.mark.parametrize("seed", range(20))
def test_each_context_rank_gets_an_even_share_of_each_sequence_and_of_them_all(seed):
    rng = random.Random(seed)
    ranks = rng.choice([2, 3, 8])
    harness = Harness(pages=999, context_ranks=ranks, max_tokens=999, in_flight=1)
    for _ in range(8):
        harness.add(unique_prompt(harness, rng.randint(1, 40)), 20)
    for _ in range(rng.randint(1, 15)):
        harness.step()
    tables = [sequence.pages for sequence in harness.scheduler.running.values()]
    for pages in tables:
        shares = [sum(page % ranks == rank for page in pages) for rank in range(ranks)]
        assert max(shares) - min(shares) <= 1
    totals = [sum(page % ranks == rank for pages in tables for page in pages) for rank in range(ranks)]
    assert max(totals) - min(totals) <= 3


def test_a_sequence_whose_mask_is_late_sits_out_while_the_others_run():
    harness = Harness(in_flight=1)
    harness.late_masks = 1.0
    late = harness.add([1, 2], 3, sampling=Sampling(masked=True))
    other = harness.add([2, 1], 9)
    for _ in range(9):
        harness.launch()
        harness.complete()
    assert harness.outputs == [expected_output([1, 2], 1), expected_output([2, 1], 9)]
    assert harness.finished == {other: "length"}
    assert harness.scheduler.has_work and harness.scheduler.schedule() is None
    harness.late_masks = 0.0
    harness.drain()
    assert harness.outputs[late] == expected_output([1, 2], 3)
