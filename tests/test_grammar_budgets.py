"""A grammar's cost is bounded, and falls on its own request. Slow workers are stopped by a signal, not timed."""

import json
import threading

import psutil
import pytest
from support.reference import assert_idle, greedy, load, tokens_of
from support.servers import has_ended, wait_until

from headrace import SamplingParams, StructuredOutputsParams
from headrace.errors import UserError
from headrace.frontend.renderer import Prompt
from headrace.structured_output import worker_client, worker_pool
from headrace.structured_output.protocol import Budget

pytestmark = pytest.mark.slow

AMBIGUOUS = "start: e\ne: e e | /[a-z]/"  # Each mask costs more than the last.
QUADRATIC = r"\w?" * 5400


@pytest.fixture(scope="module")
def started(chat_model):
    """An LLM, and the process that forks its grammars' workers."""
    others = set(psutil.Process().children())
    with load(chat_model[0], skip_tokenizer_init=False) as llm:
        llm.generate("go", under(regex="a"))
        (fork_server,) = set(psutil.Process().children()) - others
        yield llm, fork_server
        workers = fork_server.children()
    wait_until(lambda: all(map(has_ended, [fork_server, *workers])))


@pytest.fixture
def llm(started):
    llm, fork_server = started
    llm.engine.grammars.reset()
    wait_until(lambda: not fork_server.children())
    llm.engine.grammars.pool.budget = Budget()
    llm.engine.max_in_flight = 1
    yield llm
    assert_idle(llm)


@pytest.fixture
def workers(started):
    return started[1].children


def under(settings=None, **constraint):
    settings = {"max_tokens": 30, "seed": 0} | (settings or {})
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **settings)


def submit(llm, params):
    """Add a request as a server does, without waiting for its grammar."""
    processor = llm._input_processor
    (choice,) = processor.open(Prompt([9]), processor.check_params(params))
    llm.engine.add(choice.request)
    return choice


def step_until(llm, choices, condition):
    by_id = {choice.request.id: choice for choice in choices}
    while not condition():
        for update in llm.engine.step():
            by_id[update.id].process_update(update)


@pytest.mark.parametrize(
    "budget",
    [Budget(compile_seconds=0.2, memory_bytes=2**32), Budget(compile_seconds=3600, memory_bytes=2**24)],
    ids=["time", "memory"],
)
def test_a_compile_that_passes_its_budget_is_refused(llm, budget):
    llm.engine.grammars.pool.budget = budget
    with pytest.raises(UserError, match=r"prompt 1: .*too costly"):
        llm.generate(["go", "go"], [greedy(), under(regex=QUADRATIC)])
    assert llm.generate("go", under(regex="ok"))[0].outputs[0].text == "ok"


def test_a_grammar_that_outgrows_its_budget_fails_openly_and_alone(llm, caplog):
    llm.engine.grammars.pool.budget = Budget(mask_seconds=0.05, mean_mask_seconds=0.001)
    endless = under({"max_tokens": 2000, "logit_bias": {2: -100, 4: -100}}, grammar=AMBIGUOUS)
    failed, other = llm.generate(["go", "go"], [endless, under({"max_tokens": 60}, regex="[a-z]{99}")])
    assert (failed.outputs[0].finish_reason, other.outputs[0].finish_reason) == ("error", "length")
    assert "grammar could not be followed" in caplog.text


def test_a_sequence_that_outgrows_its_budget_spares_those_with_the_same_grammar(llm):
    llm.engine.grammars.pool.budget = Budget(mask_seconds=0.05, mean_mask_seconds=0.001)
    grammar = 'start: "0" e | "1" /[a-z]{1,2000}/\ne: e e | /[a-z]/'

    def beginning_with(digit):
        (token,) = llm._input_processor.encode(digit, add_special_tokens=False)
        return under({"max_tokens": 2000, "logit_bias": {2: -100, 4: -100, token: 100}}, grammar=grammar)

    costly = submit(llm, beginning_with("0"))
    cheap = submit(llm, beginning_with("1"))
    step_until(llm, [costly, cheap], lambda: costly.finish_reason)
    assert costly.is_user_error and "its masks need more" in costly.error
    length = len(cheap.token_ids)
    step_until(llm, [cheap], lambda: cheap.finish_reason or len(cheap.token_ids) > length + 5)
    assert cheap.finish_reason != "error"
    llm.engine.abort(cheap.request.id)
    step_until(llm, [], lambda: not llm.engine.has_work)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_sequences_that_lose_a_shared_process_go_on_with_the_same_tokens(llm, workers, in_flight):
    params = [under({"seed": seed}, regex="[a-f]{9}[0-9]{9}[g-z]{9}") for seed in range(3)]
    expected = tokens_of(llm.generate([{"prompt_token_ids": [9]}] * 3, params))
    (worker,) = workers()
    llm.engine.max_in_flight = in_flight
    choices = [submit(llm, each) for each in params]
    step_until(llm, choices, lambda: len(choices[0].token_ids) >= 5)
    worker.kill()
    step_until(llm, choices, lambda: not llm.engine.has_work)
    assert [choice.token_ids for choice in choices] == expected


def test_a_request_does_not_join_a_process_whose_masks_are_slow(llm, workers, monkeypatch):
    monkeypatch.setattr(worker_client, "_SLOW_SECONDS_PER_MASK", -1)
    first = submit(llm, under(regex="[a-f]{25}"))
    step_until(llm, [first], lambda: first.token_ids)
    (worker,) = workers()
    worker.suspend()
    try:
        second = submit(llm, under(regex="[a-f]{25}"))
        step_until(llm, [first, second], lambda: second.finish_reason)
    finally:
        worker.resume()
    step_until(llm, [first], lambda: not llm.engine.has_work)
    assert first.text == second.text


def test_a_cheap_grammar_passes_those_that_queue_for_a_full_compile(llm, monkeypatch):
    monkeypatch.setattr(worker_pool, "MAX_COMPILING", 0)
    monkeypatch.setattr(worker_pool, "MAX_TRIALS", 1)
    costly = submit(llm, under(regex=QUADRATIC))
    cheap = submit(llm, under(regex="ok"))
    step_until(llm, [costly, cheap], lambda: cheap.finish_reason)
    assert cheap.text == "ok" and not costly.finish_reason
    llm.engine.abort(costly.request.id)


def test_a_grammar_that_outruns_its_trial_gets_the_full_budget(llm):
    llm.engine.grammars.pool.budget = Budget(trial_seconds=1e-6)
    choice = submit(llm, under(choice=[str(number) for number in range(20_000)]))
    step_until(llm, [choice], lambda: not llm.engine.has_work)
    assert int(choice.text) < 20_000


def test_a_refusal_is_repeated_without_compiling(llm, monkeypatch):
    llm.engine.grammars.pool.budget = Budget(compile_seconds=0.01)
    with pytest.raises(UserError, match="too costly"):
        llm.generate("go", under(regex=QUADRATIC))
    monkeypatch.setattr(worker_pool, "MAX_WORKERS", 0)
    choice = submit(llm, under(regex=QUADRATIC))
    (update,) = llm.engine.step()
    assert update.id == choice.request.id and update.is_user_error and "too costly" in update.error


def test_reading_gbnf_is_within_the_budget(llm):
    llm.engine.grammars.pool.budget = Budget(compile_seconds=0.005)
    rules = "".join(f'r{index} ::= "a" r{index + 1} | "b"\n' for index in range(2000))
    with pytest.raises(UserError, match="too costly"):
        llm.generate("go", under(grammar=f'root ::= r0\n{rules}r2000 ::= "c"'))


def test_costly_grammars_take_turns_and_all_finish(llm):
    endless = {"max_tokens": 90, "logit_bias": {2: -100, 4: -100}}
    outputs = llm.generate(["go"] * 3, [under(endless, grammar=AMBIGUOUS + " " * index) for index in range(3)])
    assert [len(output.outputs[0].text) for output in outputs] == [90] * 3


def test_a_grammar_that_leads_nowhere_is_the_users_error(llm):
    choice = submit(llm, under(grammar='start: "ab" loop\nloop: loop "c"'))
    step_until(llm, [choice], lambda: choice.finish_reason)
    assert choice.finish_reason == "error" and choice.is_user_error


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(510)}}},
        {"regex": r"(\w+\s?){1,200}"},
    ],
    ids=["510 optional properties", "200 words"],
)
def test_a_wide_constraint_is_followed_to_the_end(llm, constraint):
    (output,) = llm.generate("go", under({"n": 4, "max_tokens": 60}, **constraint))
    assert {choice.finish_reason for choice in output.outputs} <= {"stop", "length"}


def test_a_slow_compile_delays_only_its_own_request(llm, started):
    fork_server = started[1]
    fork_server.suspend()
    try:
        slow = submit(llm, under(choice=["slow"]))
        assert len(tokens_of(llm.generate("go", greedy(5)))[0]) == 5 and llm.engine.stats.waiting == 1
    finally:
        fork_server.resume()
    step_until(llm, [slow], lambda: slow.finish_reason)
    assert slow.text == "slow"


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("penalty", [0, 2])
def test_a_late_mask_delays_only_its_own_request_and_changes_no_token(llm, workers, in_flight, penalty):
    params = under({"frequency_penalty": penalty, "logprobs": 0}, regex="[a-f]{25}")
    (expected,) = tokens_of(llm.generate({"prompt_token_ids": [9]}, params))
    (worker,) = workers()
    llm.engine.max_in_flight = in_flight
    slow = submit(llm, params)
    for length in (1, 7, 15):
        step_until(llm, [slow], lambda: len(slow.token_ids) >= length)  # noqa: B023
        worker.suspend()
        try:
            other = submit(llm, greedy(8))
            step_until(llm, [slow, other], lambda: other.finish_reason)  # noqa: B023
            assert len(slow.token_ids) <= length + 2
        finally:
            worker.resume()
    step_until(llm, [slow], lambda: not llm.engine.has_work)
    assert slow.token_ids == [entry.token for entry in slow.logprobs] == expected


def test_an_abort_stops_the_compile(llm, workers):
    llm.engine.grammars.pool.budget = Budget(compile_seconds=3600, trial_seconds=3600, memory_bytes=2**32)
    choice = submit(llm, under(regex=QUADRATIC))
    step_until(llm, [choice], workers)
    (worker,) = workers()
    step_until(llm, [choice], lambda: worker.cpu_times().user > 0.05)
    llm.engine.abort(choice.request.id)
    wait_until(lambda: has_ended(worker))
    assert not llm.engine.has_work


def test_a_grammar_is_compiled_once_for_all_its_requests(llm, workers):
    llm.generate(["a", "b"], under({"n": 3}, regex="[a-f]{4}"))
    (worker,) = workers()
    llm.generate("c", under(regex="[a-f]{4}"))
    assert workers() == [worker]


def test_grammars_take_turns_when_there_are_too_many(llm, workers, monkeypatch):
    monkeypatch.setattr(worker_pool, "MAX_WORKERS", 2)
    outputs = llm.generate(["go"] * 7, [under(json={"const": index}) for index in range(7)])
    assert [json.loads(output.outputs[0].text) for output in outputs] == list(range(7))
    wait_until(lambda: len(workers()) <= 2)


def test_a_worker_that_died_while_idle_is_replaced(llm, workers):
    llm.generate("go", under(regex="ab"))
    (worker,) = workers()
    worker.kill()
    wait_until(lambda: not workers())
    assert llm.generate("go", under(regex="ab"))[0].outputs[0].text == "ab"


def test_each_llm_loads_its_vocabulary_once_and_again_only_if_its_server_dies(llm, chat_model):
    def answer(each, text):
        assert each.generate("go", under(regex=text))[0].outputs[0].text == text

    before = set(psutil.Process().children())
    with load(chat_model[0], skip_tokenizer_init=False) as second:
        brief = threading.Thread(target=answer, args=(second, "a"))
        brief.start()
        brief.join()
        (fork_server,) = set(psutil.Process().children()) - before
        for text in "bc":
            answer(llm, text)
            answer(second, text)
        assert set(psutil.Process().children()) == before | {fork_server}
        fork_server.kill()
        wait_until(lambda: has_ended(fork_server))
        answer(second, "d")


def test_a_server_answers_a_costly_grammar_with_400(server):
    body = {"prompt": "a", "n": 2, "structured_outputs": {"regex": QUADRATIC}}
    status, message = server.refusal("/v1/completions", body | {"stream": True})
    assert status == 400 and "too costly" in message
    server.assert_idle()
