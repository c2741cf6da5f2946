"""Detokenising and stop strings, on a byte-level tokenizer and on one with SentencePiece's rules."""

import codecs
import itertools
import random

import pytest
from support import REAL_MODEL
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from headrace import SamplingParams
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.output_processor import Choice
from headrace.frontend.stop_strings import StopChecker
from headrace.messages import Request, TokenLogprobs, Update

EOS = 2
VISIBLE = bytes_to_unicode()  # the character that stands for each byte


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


def stream(tokenizer, tokens, ending="length", per_step=1, prompt="say", skipped=(EOS,), **settings):
    params = SamplingParams(logprobs=0, **settings)
    request = Request(0, b"", len(tokens), stop_token_ids=frozenset({EOS, *params.stop_token_ids}))
    choice, deltas = Choice(request, params, Detokenizer(tokenizer, tokenizer.encode(prompt).ids, skipped)), []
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


@pytest.mark.parametrize("seed", range(10))
def test_any_text_in_any_spelling_comes_out_as_the_tokenizer_decodes_it(tokenizer, seed):
    rng = random.Random(seed)
    parts = [" ", "  ", "w", " world", "\n", "é", "数据", "🙂", "\ufffd", "\ufffd" * 300, "▁"]
    for _ in range(30):
        tokens = []
        for part in rng.choices(parts, k=rng.randint(1, 8)):
            tokens += tokenizer.encode(part).ids + rng.choice([[], [], [1]])
        shown = [token for token in tokens if token != 1]
        settings = {"skipped": {1}, "per_step": rng.randint(1, 4)}
        assert stream(tokenizer, tokens, prompt="", **settings)[0].text == tokenizer.decode(shown)
        following = stream(tokenizer, tokens, prompt="say", **settings)[0].text
        assert "say" + following == tokenizer.decode(tokenizer.encode("say").ids + shown)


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


@pytest.mark.parametrize("min_tokens, length", [(3, 4), (4, 5)])
def test_a_stop_string_may_begin_within_min_tokens(pieces, min_tokens, length):
    choice, _ = stream(pieces, pieces.encode("aaaaaa").ids, stop="aaaa", min_tokens=min_tokens)
    assert (len(choice.token_ids), choice.text, choice.stop_reason) == (length, "a" * (length - 4), "aaaa")


CHARACTERS = "ab é数🙂"


def random_output(rng):
    """A byte-level tokenizer, tokens that break anywhere in their text, and each token's bytes."""
    data = bytearray("".join(rng.choices(CHARACTERS, k=rng.randint(1, 12))).encode())
    if rng.random() < 0.2:
        data.insert(rng.randrange(len(data)), rng.choice(b"\xff\x80\xe6"))
    cuts = sorted({0, len(data), *rng.choices(range(len(data)), k=rng.randint(0, 12))})
    chunks = [bytes(data[start:end]) for start, end in itertools.pairwise(cuts)]
    vocab = {"a": 0, "<skipped>": 1, "</s>": EOS}
    tokens = [vocab.setdefault("".join(VISIBLE[byte] for byte in chunk), len(vocab)) for chunk in chunks]
    for special in rng.choices([1, 1, EOS], k=rng.randint(0, 2)):
        place = rng.randint(0, len(tokens))
        tokens.insert(place, special)
        chunks.insert(place, b"")
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, tokens, chunks


def expected_ending(tokens, chunks, stops, min_tokens, include):
    """The text, the number of tokens and the stop string, by searching all the text after each token."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = ""
    for count, (token, chunk) in enumerate(zip(tokens, chunks), 1):
        seen = len(text)
        text += decoder.decode(chunk)
        for end in range(seen + 1, len(text) + 1) if count > min_tokens else ():
            if stop := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
                return text[: end if include else end - len(stop)], count, stop
        if token == EOS:
            break
    return text + decoder.decode(b"", final=True), count, None


@pytest.mark.parametrize("seed", range(4))
def test_a_sequence_stops_at_the_same_place_however_text_and_tokens_disagree(seed):
    rng = random.Random(seed)
    stopped = 0
    for _ in range(500):
        tokenizer, tokens, chunks = random_output(rng)
        stops = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 5))]
        min_tokens = rng.choice([0, rng.randint(0, len(tokens))])
        include = rng.random() < 0.5
        settings = {"stop": stops, "min_tokens": min_tokens, "include_stop_str_in_output": include, "max_tokens": 99}
        choice, _ = stream(tokenizer, tokens, per_step=rng.randint(1, 4), prompt="a", skipped={1, EOS}, **settings)
        expected = expected_ending(tokens, chunks, stops, min_tokens, include)
        assert (choice.text, len(choice.token_ids), choice.stop_reason) == expected, (chunks, settings)
        assert len(choice.logprobs) == len(choice.token_ids)
        stopped += choice.stop_reason is not None
    assert 100 < stopped < 450


@pytest.mark.parametrize("seed", range(2))
def test_stop_strings_are_found_across_sentencepieces_byte_tokens(pieces, seed):
    rng = random.Random(seed)
    for _ in range(300):
        text = "".join(rng.choices(CHARACTERS + "w", k=10))
        tokens = pieces.encode(text).ids
        names = [pieces.id_to_token(token) for token in tokens]
        chunks = [bytes.fromhex(name[3:5]) if "<" in name else name.replace("▁", " ").encode() for name in names]
        start = rng.randrange(len(text))
        stops = [text[start : start + rng.randint(1, 3)]]
        min_tokens = rng.randint(0, len(tokens))
        choice, _ = stream(pieces, tokens, stop=stops, min_tokens=min_tokens, max_tokens=99)
        expected = expected_ending(tokens, chunks, stops, min_tokens, include=False)
        assert (choice.text, len(choice.token_ids), choice.stop_reason) == expected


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
