"""A checkpoint's tokenizer and chat template.

`tokenizer.json` is used as it is written. transformers takes seconds to import, and rebuilds some
tokenizers from the name of their class, which has lost spaces, so it reads only the older formats.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from headrace.errors import UserError

ChatTemplates = str | dict[str, str] | None  # one template, or several by name

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in _VOCABULARY_FILES):
            raise UserError(f"{folder} lacks tokenizer.json; set skip_tokenizer_init to use token ids")
        self._folder = folder
        self._for_transformers: Any = None
        try:
            config = _read_config(folder)
            self.special_tokens_map = _named_tokens(config)
            self._chat_template = _read_chat_templates(folder, config)
            self.backend = self._load_backend(config)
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

            self._for_transformers = TokenizersBackend.from_pretrained(self._folder)
            self._for_transformers.chat_template = self._chat_template
        return self._for_transformers

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the library's batch methods release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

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
        lead = "" if self._byte_of_character else "\n"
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
        piece = self.backend.id_to_token(token) or ""
        if self._byte_of_character:
            return b"".join(self._byte_of_character.get(each) or each.encode() for each in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    @cached_property
    def _byte_of_character(self) -> dict[str, bytes]:
        """A byte-level vocabulary writes each byte as a visible character. Empty for any other kind."""
        if not _is_byte_level(self.backend):
            return {}
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        visible = [ord(character) for character in alphabet if ord(character) < 256]
        replaced = sorted(set(range(256)).difference(visible))
        return {character: bytes([byte]) for character, byte in zip(alphabet, visible + replaced)}

    def _load_backend(self, config: dict[str, Any]) -> tokenizers.Tokenizer:
        file = self._folder / "tokenizer.json"
        if file.exists():
            backend = _read(file, tokenizers.Tokenizer.from_str)
            # Where SentencePiece puts a leading space is a setting of this class, and not of the file.
            is_llama_class = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
            if not is_llama_class or _is_byte_level(backend):
                _add_configured_tokens(backend, config)
                return backend
        from transformers import AutoTokenizer

        self._for_transformers = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._for_transformers.chat_template = self._chat_template
        self.special_tokens_map = dict(self._for_transformers.special_tokens_map)
        return self._for_transformers.backend_tokenizer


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
    configured = config.get("chat_template")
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


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """A fine-tune may declare its new tokens in `tokenizer_config.json` alone."""
    known = backend.get_added_tokens_decoder()
    declared = {int(token): entry for token, entry in config.get("added_tokens_decoder", {}).items()}
    changed = []
    for token, entry in sorted(declared.items()):
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        added = AddedToken(entry["content"], **flags)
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
