"""Detokenising and stop strings, on a byte-level tokenizer and on one with SentencePiece's rules."""

import random

import pytest
from support import REAL_MODEL
from tokenizers import Tokenizer, decoders, models, normalizers

from headrace import SamplingParams
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.output_processor import Choice
from headrace.frontend.stop_strings import StopChecker
from headrace.messages import Request, TokenLogprobs, Update

EOS = 2


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def pieces():
    vocab = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz",
        "▁w",
    ]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocab)}, [("▁", "w")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(params=["byte_level", "pieces"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def stream(tokenizer, tokens, ending="length", per_step=1, prompt="say", **settings):
    params = SamplingParams(logprobs=0, **settings)
    request = Request(0, b"", len(tokens), stop_token_ids=frozenset({EOS, *params.stop_token_ids}))
    choice, deltas = Choice(request, params, Detokenizer(tokenizer, tokenizer.encode(prompt).ids, {EOS})), []
    for first in range(0, len(tokens), per_step):
        step = tokens[first : first + per_step]
        logprobs = [TokenLogprobs(token, 0.0, 1, [], []) for token in step]
        deltas.append(
            choice.process_update(Update(0, step, 0, ending if first + per_step >= len(tokens) else None, logprobs))
        )
        if choice.finish_reason:
            break
    assert "".join(deltas) == choice.text
    return choice, deltas


@pytest.mark.parametrize("prompt", ["say", "数据数据数据", "🙂"])
def test_characters_that_span_tokens_arrive_whole_after_a_leading_space(tokenizer, prompt):
    text = " world 🙂👩‍🔬 数据 end"
    choice, deltas = stream(tokenizer, tokenizer.encode(text).ids, prompt=prompt)
    assert choice.text == text and "" in deltas and not any("\ufffd" in delta for delta in deltas)


def test_random_tokens_decode_as_they_do_in_one_go(byte_level):
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(17, 400), k=rng.randint(1, 20))
        assert stream(byte_level, tokens)[0].text == byte_level.decode(tokens)


def test_stray_bytes_lose_no_other_text(pieces):
    tokens = [*pieces.encode("aé").ids, pieces.token_to_id("<0xFF>"), *pieces.encode("b c").ids]
    assert stream(pieces, tokens)[0].text.replace("\ufffd", "") == "aéb c"


def test_an_endless_run_of_stray_bytes_is_not_held_for_ever(pieces):
    choice, deltas = stream(pieces, [pieces.token_to_id("<0xFF>")] * 1000)
    assert choice.text == "\ufffd" * 1000 and max(map(len, deltas)) <= 256


@pytest.mark.parametrize("stop, kept", [("two three fo", " one "), ("hre", " one two t"), (" one", "")])
def test_text_is_cut_where_a_stop_string_starts(tokenizer, stop, kept):
    tokens = tokenizer.encode(" one two three four five").ids
    choice, _ = stream(tokenizer, tokens, stop=["unseen", stop])
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (kept, "stop", stop)
    assert stream(tokenizer, tokens, stop=stop, include_stop_str_in_output=True)[0].text == kept + stop


@pytest.mark.parametrize("tail, ending", [([], "length"), ([EOS], "stop")])
def test_a_partial_match_is_released_at_the_end(tokenizer, tail, ending):
    choice, _ = stream(tokenizer, tokenizer.encode(" one two").ids + tail, ending, stop="two three")
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" one two", ending, None)


def test_tokens_after_a_stop_in_the_same_step_are_dropped(byte_level):
    one, two, three = byte_level.encode(" one two three").ids
    for tokens, settings in ([one, EOS, two, three], {}), ([one, two, three, three], {"stop": " two"}):
        choice, _ = stream(byte_level, tokens, per_step=4, **settings)
        assert (choice.text, choice.token_ids, len(choice.logprobs)) == (" one", tokens[:2], 2)


def test_min_tokens_holds_off_stop_strings(byte_level):
    tokens = byte_level.encode(" one two one two one").ids
    assert stream(byte_level, tokens, stop="two", min_tokens=2)[0].text == " one two one "


def test_stop_strings_do_not_depend_on_where_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=14))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        whole, cut = StopChecker(tuple(stops), False), StopChecker(tuple(stops), False)
        expected, shown, stop = whole.push(text), "", None
        ends = [0, *sorted(rng.sample(range(1, 14), 5)), 14]
        for start, end in zip(ends, ends[1:]):  # noqa: RUF007
            if stop is None:
                delta, stop = cut.push(text[start:end])
                shown += delta
        assert (shown, stop) == expected
        assert (stop is None) == (not any(each in text for each in stops))
        assert text.startswith(shown + (stop or cut.flush())) and (stop or text.startswith(shown))
