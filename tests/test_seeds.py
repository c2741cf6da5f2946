"""The engine's `seed`, which stands in for that of a request without one."""

import argparse

import pytest
from support.reference import greedy, load, random_prompts, tokens_of

from headrace.cli import chat

PROMPTS = random_prompts(5)


def sampled_by_two_engines(folder, temperature, **options):
    params = greedy(30, temperature=temperature)
    return [tokens_of(load(folder, **options).generate(PROMPTS, params)) for _ in range(2)]


def test_a_script_repeats_its_output_by_default(tiny):
    first, second = sampled_by_two_engines(tiny("llama")[0], temperature=2.0)
    assert first == second


@pytest.mark.slow
def test_a_chat_does_not_repeat_itself_unless_it_is_given_a_seed(chat_model, capsys):
    def answer(*flags):
        parser = argparse.ArgumentParser()
        chat.add_arguments(parser)
        settings = ["--device", "cpu", "--prompt", "hi", "--temperature", "2", "--max-tokens", "30"]
        chat.run(parser.parse_args([str(chat_model[0]), *settings, *flags]))
        return capsys.readouterr().out

    assert answer() != answer()
    assert answer("--seed", "1") == answer("--seed", "1")


def test_without_a_seed_each_engine_draws_other_noise(tiny):
    first, second = sampled_by_two_engines(tiny("llama")[0], temperature=2.0, seed=None)
    assert first != second


def test_a_seed_of_zero_repeats_the_noise(tiny):
    first, second = sampled_by_two_engines(tiny("llama")[0], temperature=2.0, seed=0)
    assert first == second


def test_dummy_weights_are_the_same_without_a_seed(tiny):
    first, second = sampled_by_two_engines(tiny("llama")[0], temperature=0, load_format="dummy")
    assert first == second
