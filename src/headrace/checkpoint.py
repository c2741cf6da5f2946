"""A model's files, from a folder or the hub: its configuration, generation defaults and tokenizer."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.model_config import read_model_config
from headrace.tokenizer import Tokenizer

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


class Checkpoint:
    def __init__(self, options: EngineConfig) -> None:
        self.options = options
        self.folder = Path(options.model).expanduser()
        self._is_local = self.folder.is_dir()
        if not self._is_local:
            self.folder = self._download(_SMALL_FILES)
        self.architecture, self.config = read_model_config(self._read_json("config.json"), options.model)
        self.generation: dict[str, Any] = {}
        if (self.folder / "generation_config.json").exists():
            self.generation = self._read_json("generation_config.json")

    def weight_files(self) -> dict[Path, set[str] | None]:
        """Each weight file with the tensors that the index assigns to it, or None for all that it holds."""
        files: dict[str, Any] = {}
        if (self.folder / _INDEX).exists():
            for tensor, file in self._read_json(_INDEX).get("weight_map", {}).items():
                files.setdefault(file, set()).add(tensor)
        else:
            files["model.safetensors"] = None
        if not self._is_local and not all((self.folder / file).exists() for file in files):
            self._download(list(files), revision=self.folder.name)  # A snapshot is named for its commit.
        for file in files:
            if not (self.folder / file).is_file():
                raise UserError(f"{self.options.model} lacks {file}; only safetensors weights are loaded")
        return {self.folder / file: tensors for file, tensors in files.items()}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.options.skip_tokenizer_init:
            return None
        return Tokenizer(self.folder)

    @property
    def num_real_tokens(self) -> int:
        """Rows of the output layer past this one are padding that the tokenizer cannot decode."""
        if self.tokenizer is None:
            return self.config.vocab_size
        return min(self.config.vocab_size, self.tokenizer.max_token_id + 1)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every token that the generation config, the model config or the tokenizer says ends a text."""
        configured = self.generation.get("eos_token_id", self.config.eos_token_id)
        ids = list(configured) if isinstance(configured, list) else [configured]
        if self.tokenizer:
            ids.append(self.tokenizer.eos_token_id)
        if not all(isinstance(token, int | None) for token in ids):
            raise UserError(f"eos_token_id of {self.options.model} must be a token id or a list of them")
        return frozenset(token for token in ids if token is not None and 0 <= token < self.config.vocab_size)

    @property
    def context_length(self) -> int:
        return self.config.context_length

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import snapshot_download, utils

        model = self.options.model
        hides_progress = patterns is _SMALL_FILES and not utils.are_progress_bars_disabled()
        try:
            if hides_progress:
                utils.disable_progress_bars()
            revision = revision or self.options.revision
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise UserError(f"{model} is not a folder, and the hub did not supply it: {error}") from error
        finally:
            if hides_progress:
                utils.enable_progress_bars()

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {name} of {self.options.model}: {error}") from error
        if not isinstance(content, dict):
            raise UserError(f"{name} of {self.options.model} must hold a JSON object")
        return content
