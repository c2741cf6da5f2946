"""A checkpoint's tokenizer and chat template.

`tokenizer.json` is used as it is written. transformers takes seconds to import, and rebuilds some
tokenizers from the name of their class, which has lost spaces, so it reads only the older formats.
Kimi's and Mistral's own formats are converted.
"""

import copy
import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, processors

from headrace.errors import UserError
from headrace.tiktoken_files import TEKKEN_SETTINGS, byte_characters, read_kimi, read_tekken

ChatTemplates = str | dict[str, str] | None  # one template, or several by name

# The first of these that a folder has is used.
VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "tiktoken.model", "tokenizer.model", "vocab.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_OF_CHARACTER = {character: byte for byte, character in byte_characters().items()}
_HARMONY_STOP_TOKENS = ("<|return|>", "<|call|>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        files = [folder / name for name in VOCABULARY_FILES if (folder / name).exists()]
        if not files:
            raise UserError(
                f"{folder} lacks tokenizer.json; copy the tokenizer files of the base model there, "
                "or set skip_tokenizer_init to use token ids"
            )
        self._folder = folder
        self._for_transformers: Any = None
        try:
            config = _read_config(folder)
            if files[0].name == "tekken.json":
                config = TEKKEN_SETTINGS | config
            self.special_tokens_map = _named_tokens(config)
            self._chat_template = _read_chat_templates(folder, config)
            self.backend = self._load_backend(files[0], config)
        except Exception as error:  # A setting of the wrong shape can raise anything.
            raise UserError(f"cannot load the tokenizer files in {folder}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.added_tokens: dict[int, AddedToken] = self.backend.get_added_tokens_decoder()
        vocabulary = self.backend.get_vocab()
        self.max_token_id: int = max(vocabulary.values())
        self.max_token_length: int = max(map(len, vocabulary))
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.eos_token_id: int | None = vocabulary.get(self.eos_token or "")
        # Some of gpt-oss's checkpoints do not say that a call ends a reply too.
        self.stop_token_ids: list[int] = []
        if all(token in vocabulary for token in _HARMONY_STOP_TOKENS):
            self.stop_token_ids = [vocabulary[token] for token in _HARMONY_STOP_TOKENS]

    @property
    def chat_template(self) -> ChatTemplates:
        # vLLM's users replace a template by setting it on what `get_tokenizer` returns.
        if self._for_transformers is not None:
            return self._for_transformers.chat_template
        return self._chat_template

    @chat_template.setter
    def chat_template(self, template: ChatTemplates) -> None:
        self._chat_template = template
        if self._for_transformers is not None:
            self._for_transformers.chat_template = template

    @property
    def for_transformers(self) -> Any:
        """The same tokenizer as an object of transformers, which this imports."""
        if self._for_transformers is None:
            from transformers import TokenizersBackend

            if (self._folder / "tokenizer.json").exists():
                wrapped = TokenizersBackend.from_pretrained(self._folder)
            else:
                wrapped = TokenizersBackend(tokenizer_object=copy.deepcopy(self.backend), **self.special_tokens_map)
            if self.backend.post_processor is not None:
                wrapped.backend_tokenizer.post_processor = self.backend.post_processor  # It may add a BOS of ours.
            self._for_transformers = wrapped
            self._for_transformers.chat_template = self._chat_template
        return self._for_transformers

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the library's batch methods release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    @property
    def tekken_version(self) -> str | None:
        """Such as "v13", if the folder has Mistral's `tekken.json`. It decides how a chat is written."""
        return _read_json(self._folder / "tekken.json").get("config", {}).get("version")

    @cached_property
    def num_leading_tokens(self) -> int:
        """How many special tokens, such as BOS, `encode` puts before a text."""
        is_added = self.backend.encode("a").special_tokens_mask
        return [*is_added, 0].index(0)

    def encode_pieces(self, pieces: list[str]) -> list[int]:
        """The tokens of a text that has been cut up, so that no token spans a cut. It adds no special tokens."""
        token_ids = self.encode(pieces[0], add_special_tokens=False)
        if len(pieces) == 1:
            return token_ids
        # SentencePiece puts a space before a text. A line break, which is then dropped, takes that space.
        lead = "" if _is_byte_level(self.backend) else "\n"
        lead_ids = self.encode(lead, add_special_tokens=False)
        texts = [lead + piece for piece in pieces[1:]]
        for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False):
            ids = encoding.ids
            if ids[: len(lead_ids)] == lead_ids:
                del ids[: len(lead_ids)]
            token_ids += ids
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        """The text of these tokens, special ones included."""
        if len(token_ids) == 1:  # Releasing the GIL would cost more than the work.
            return self.backend.decode(token_ids, skip_special_tokens=False)
        return self.backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        if token in self.added_tokens:
            return self.added_tokens[token].content.encode()
        return piece_bytes(self.backend, token)

    def _load_backend(self, file: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
        tokenizer_class = str(config.get("tokenizer_class"))
        if file.name == "tokenizer.json":
            backend = _read(file, tokenizers.Tokenizer.from_str)
            # Where SentencePiece puts a leading space is a setting of this class, and not of the file.
            if tokenizer_class.startswith("LlamaTokenizer") and not _is_byte_level(backend):
                return self._load_with_transformers()
        elif file.name == "tekken.json":
            backend = _read(file, read_tekken)
        elif file.name == "tiktoken.model":
            if tokenizer_class != "TikTokenTokenizer":
                raise UserError(
                    f"tiktoken.model is read for Kimi's class, TikTokenTokenizer, not for {tokenizer_class}"
                )
            backend = _read(file, lambda text: read_kimi(text, _declared_tokens(config)))
        else:
            return self._load_with_transformers()
        _add_configured_tokens(backend, config)
        _add_configured_bos(backend, config)
        return backend

    def _load_with_transformers(self) -> tokenizers.Tokenizer:
        from transformers import AutoTokenizer

        self._for_transformers = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._for_transformers.chat_template = self._chat_template
        self.special_tokens_map = dict(self._for_transformers.special_tokens_map)
        return self._for_transformers.backend_tokenizer


def piece_bytes(backend: tokenizers.Tokenizer, token: int) -> bytes:
    """The bytes that a token's entry in the vocabulary stands for."""
    piece = backend.id_to_token(token) or ""
    if _is_byte_level(backend):
        if all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
        return piece.encode()
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


@lru_cache(4)
def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    decoder = backend.decoder
    if isinstance(decoder, decoders.Sequence):
        return "ByteLevel" in repr(decoder)
    return isinstance(decoder, decoders.ByteLevel)


def _read_config(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older checkpoints name their special tokens apart.
        config |= _read_json(folder / "special_tokens_map.json")
    return config


def _read_json(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    return _read(file, lambda text: dict(json.loads(text)))


def _read(file: Path, parse: Callable[[str], Any] = str) -> Any:
    try:
        return parse(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UserError(f"{file.name} is not valid: {error}") from error


def _read_chat_templates(folder: Path, config: dict[str, Any]) -> ChatTemplates:
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    templates = {name: _read(file) for name, file in files.items()}
    if templates.keys() == {"default"}:
        return templates["default"]
    configured = config.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}
    return templates or configured


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which a template can use."""
    return {
        name: _content(token)
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _declared_tokens(config: dict[str, Any]) -> dict[int, AddedToken]:
    declared = {}
    for token, entry in (config.get("added_tokens_decoder") or {}).items():
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        declared[int(token)] = AddedToken(entry["content"], **flags)
    return declared


def _add_configured_bos(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """DeepSeek asks for BOS in `tokenizer_config.json` alone."""
    bos = _named_tokens(config).get("bos_token")
    if bos and config.get("add_bos_token") and not backend.num_special_tokens_to_add(is_pair=False):
        backend.post_processor = processors.TemplateProcessing(
            single="bos $A",
            pair="bos $A bos:1 $B:1",
            special_tokens=[{"id": "bos", "ids": [backend.token_to_id(bos)], "tokens": [bos]}],
        )


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """A fine-tune may declare its new tokens in `tokenizer_config.json` alone."""
    known = backend.get_added_tokens_decoder()
    changed = []
    for token, added in sorted(_declared_tokens(config).items()):
        if token not in known or repr(known[token]) != repr(added):
            changed.append(added)
    if changed:
        backend.add_tokens(changed)

    special = list(_named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        special += map(_content, extra.values() if isinstance(extra, dict) else extra)
    present = {added.content for added in backend.get_added_tokens_decoder().values()}
    if missing := [text for text in special if text not in present]:
        backend.add_special_tokens(missing)
