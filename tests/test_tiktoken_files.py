"""Kimi's and Mistral's vocabulary files, against tiktoken, which their own tokenizers call."""

import base64
import json
import random

import pytest
import tiktoken

from headrace import StructuredOutputsParams
from headrace.errors import UserError
from headrace.structured_output.grammars import grammar_of
from headrace.structured_output.matcher import SequenceMatcher, Vocabulary, compile_grammar
from headrace.structured_output.protocol import VocabularySource
from headrace.tiktoken_files import KIMI_PATTERN
from headrace.tokenizer import Tokenizer

PARTS = [*"abAB12 \n\r.-'s汉字あ🙂é\u0301", "  ", "'S", "'ll"]
TEKKEN_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module")
def ranks():
    """Every byte, then random joins of earlier tokens, many of which can be made in several ways."""
    rng = random.Random(0)
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    joinable = [bytes([byte]) for byte in "".join(PARTS).encode()]
    while len(tokens) < 1500:
        joined = rng.choice(joinable) + rng.choice(joinable)
        if len(joined) <= 6:
            tokens[joined] = None
            joinable.append(joined)
    return {token: rank for rank, token in enumerate(tokens)}


@pytest.fixture
def kimi(ranks, tmp_path):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {1500: "[BOS]", 1501: "[EOS]", 1511: "<|tool_call_begin|>", 1755: "[PAD]"}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {token: {"content": text, "special": "[" in text} for token, text in added.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    return tmp_path


def write_tekken(folder, ranks, **fields):
    config = {"pattern": TEKKEN_PATTERN, "default_vocab_size": 1400, "default_num_special_tokens": 100}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, **fields}))
    return Tokenizer(folder)


def assert_encodes_as_tiktoken(tokenizer, ranks, pattern, first_id):
    reference = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    rng = random.Random(1)
    for _ in range(500):
        text = "".join(part * rng.choice([1, 1, 2, 5]) for part in rng.choices(PARTS, k=20))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == [first_id + rank for rank in reference.encode(text)]
        assert tokenizer.decode(tokens) == text


def test_kimis_files_give_the_ids_of_its_own_tokenizer(kimi, ranks):
    tokenizer = Tokenizer(kimi)
    assert_encodes_as_tiktoken(tokenizer, ranks, KIMI_PATTERN, first_id=0)
    text = "z<|tool_call_begin|><|reserved_token_1502|>[PAD]"
    assert tokenizer.encode(text) == tokenizer.for_transformers.encode(text) == [ord("z"), 1511, 1502, 1755]
    assert tokenizer.eos_token_id == tokenizer.for_transformers.eos_token_id == 1501
    assert not tokenizer.added_tokens[1511].special


def test_a_grammar_follows_kimis_tokens(kimi):
    vocabulary = Vocabulary(VocabularySource(str(kimi), size=1756, eos_token_ids=(1501,)))
    start = compile_grammar(vocabulary, grammar_of(StructuredOutputsParams(choice=["ab 汉字🙂"])))
    matcher = SequenceMatcher(start, vocabulary, reasoning=None, is_json=False)
    for token in Tokenizer(kimi).encode("ab 汉字🙂"):
        assert int.from_bytes(matcher.next_mask(), "little") >> token & 1
        matcher.advance(token)
    assert int.from_bytes(matcher.next_mask(), "little") == 1 << 1501


def test_another_familys_tiktoken_file_is_not_read_as_kimis(kimi):
    (kimi / "tokenizer_config.json").write_text('{"tokenizer_class": "OtherTokenizer"}')
    with pytest.raises(UserError, match="not for OtherTokenizer"):
        Tokenizer(kimi)


def test_tekkens_ranks_follow_its_special_tokens_and_end_at_its_size(ranks, tmp_path):
    tokenizer = write_tekken(tmp_path, ranks)
    used = {token: rank for token, rank in ranks.items() if rank < 1300}
    assert_encodes_as_tiktoken(tokenizer, used, TEKKEN_PATTERN, first_id=100)
    assert tokenizer.encode("[INST]z[TOOL_CALLS]<SPECIAL_99>") == [1, 3, 100 + ord("z"), 9, 99]
    assert (tokenizer.eos_token_id, tokenizer.max_token_id) == (2, 1399)


def test_a_newer_tekken_file_names_its_special_tokens(ranks, tmp_path):
    names = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[THINK]"}
    special = [{"rank": rank, "token_str": text, "is_control": True} for rank, text in names.items()]
    assert write_tekken(tmp_path, ranks, special_tokens=special).encode("[THINK]<SPECIAL_4>") == [1, 3, 4]
