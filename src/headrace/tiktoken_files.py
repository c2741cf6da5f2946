"""Builds a tokenizer from a vocabulary in tiktoken's style: Kimi's `tiktoken.model` or Mistral's `tekken.json`.

Such a file lists each token's bytes by rank, and no merges: of the neighbours whose bytes together are a token,
those with the lowest rank merge first.
"""

import base64
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

# Kimi's files keep these two in Python code, which is never run. The pattern is where a text is cut before merging.
_KIMI_NUM_SPECIAL_TOKENS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# What a `tekken.json` leaves unsaid. Older ones list no special tokens, and have these.
TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
_TEKKEN_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


@cache
def byte_characters() -> dict[int, str]:
    """The visible character that stands for each byte in a byte-level vocabulary."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(character) for character in alphabet if ord(character) < 256]
    replaced = sorted(set(range(256)).difference(visible))
    return dict(zip(visible + replaced, alphabet))


def read_kimi(text: str, declared: Mapping[int, AddedToken]) -> Tokenizer:
    """`declared` are the added tokens of `tokenizer_config.json`. Their ids follow the ranks."""
    ids = {}
    for line in filter(None, text.splitlines()):
        encoded, rank = line.split()
        ids[base64.b64decode(encoded)] = int(rank)
    special_ids = range(len(ids), len(ids) + _KIMI_NUM_SPECIAL_TOKENS)
    added = {token: declared.get(token) or _special(f"<|reserved_token_{token}|>") for token in special_ids}
    return _build(ids, added, KIMI_PATTERN)


def read_tekken(text: str) -> Tokenizer:
    """Its special tokens take the first ids. The file may list more ranks than the model has."""
    content: dict[str, Any] = json.loads(text)
    config = content["config"]
    num_special = config["default_num_special_tokens"]
    names = {entry["rank"]: entry["token_str"] for entry in content.get("special_tokens") or []}
    names = names or dict(enumerate(_TEKKEN_SPECIAL_TOKENS))
    added = {token: _special(names.get(token, f"<SPECIAL_{token}>")) for token in range(num_special)}
    entries = content["vocab"][: config["default_vocab_size"] - num_special]
    ids = {base64.b64decode(entry["token_bytes"]): num_special + entry["rank"] for entry in entries}
    return _build(ids, added, config["pattern"])


def _special(text: str) -> AddedToken:
    return AddedToken(text, special=True, normalized=False)


def _build(ids: dict[bytes, int], added: dict[int, AddedToken], pattern: str) -> Tokenizer:
    characters = byte_characters()
    vocabulary = {raw.decode("latin-1").translate(characters): token for raw, token in ids.items()}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    vocabulary |= {entry.content: token for token, entry in added.items()}  # which fixes their ids
    # As in tiktoken, a piece of text that is a token is taken whole.
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(list(added.values()))
    return backend
