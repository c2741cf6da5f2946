"""A model's files, from a folder or the hub: its configuration, generation defaults and tokenizer."""

import json
import logging
import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.model_config import read_model_config, with_overrides
from headrace.sampling_params import NEUTRAL
from headrace.tokenizer import VOCABULARY_FILES, Tokenizer

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_MODELOPT_CONFIG = "hf_quant_config.json"
_SINGLE_FILE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
# An adapter, Mistral's copy of the weights under other names, and a trainer's state.
_NOT_WEIGHTS = ("adapter", "consolidated", "optimizer", "scheduler", ".")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", *VOCABULARY_FILES]
_GENERATION = "generation_config.json"
_SAMPLING_DEFAULTS = (*NEUTRAL, "max_new_tokens")


class Checkpoint:
    def __init__(self, options: EngineConfig) -> None:
        self.options = options
        self.folder = Path(options.model).expanduser()
        self.is_local = self.folder.is_dir()
        if not self.is_local:
            self.folder = self._download(_SMALL_FILES)
        if not (self.folder / "config.json").exists():
            self._explain_missing_config()
        self.raw_config = with_overrides(self._read_json("config.json"), options.hf_overrides or {})
        if not self.raw_config.get("quantization_config") and (self.folder / _MODELOPT_CONFIG).exists():
            self.raw_config["quantization_config"] = self._read_modelopt_config()
        self.architecture, self.config = read_model_config(self.raw_config, options.model)
        self.generation = self._read_generation_config()

    def weight_files(self) -> dict[Path, set[str]]:
        """Each weight file with the tensors that the index assigns to it. It may hold others."""
        assigned = self._read_index()
        self._fetch(list(assigned) or [_SINGLE_FILE])
        missing = [file for file in assigned if not (self.folder / file).is_file()]
        if assigned and not missing:
            return {self.folder / file: tensors for file, tensors in assigned.items()}
        # A tool that saves a model again, in one file or in other shards, may leave the old index behind.
        files = [self.folder / _SINGLE_FILE]
        if not files[0].is_file():
            files = self._unindexed_files() if len(missing) == len(assigned) else []
        if not files:
            raise self._lacks(missing[0] if missing else _SINGLE_FILE)
        return {file: set() for file in files}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.options.skip_tokenizer_init:
            return None
        return Tokenizer(self.tokenizer_folder)

    @cached_property
    def tokenizer_folder(self) -> Path:
        options = self.options
        name = options.tokenizer or options.model
        if name == options.model and options.tokenizer_revision is None:
            return self.folder
        folder = Path(name).expanduser()
        if folder.is_dir():
            return folder
        return self._download(_SMALL_FILES, revision=options.tokenizer_revision, repository=name)

    @property
    def max_logprobs(self) -> int:
        limit = self.options.max_logprobs
        return self.config.vocab_size if limit == -1 else limit

    @property
    def max_output_tokens(self) -> int | None:
        """A server's limit for every request. The checkpoint's own `max_new_tokens` is only a default, as in vLLM."""
        overrides = self.options.override_generation_config or {}
        if self.options.generation_config != "auto" or "max_new_tokens" in overrides:
            return self.generation.get("max_new_tokens")
        return None

    @property
    def num_real_tokens(self) -> int:
        """Rows of the output layer past this one are padding that the tokenizer cannot decode."""
        if self.tokenizer is None:
            return self.config.vocab_size
        return min(self.config.vocab_size, self.tokenizer.max_token_id + 1)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every token that the generation config, the model config or the tokenizer says ends a text."""
        configured = self.generation.get("eos_token_id")
        if configured is None:
            configured = self.config.eos_token_id
        ids = list(configured) if isinstance(configured, list) else [configured]
        if self.tokenizer:
            ids += [self.tokenizer.eos_token_id, *self.tokenizer.stop_token_ids]
        if not all(isinstance(token, int | None) for token in ids):
            raise UserError(f"eos_token_id of {self.options.model} must be a token id or a list of them")
        return frozenset(token for token in ids if token is not None and 0 <= token < self.config.vocab_size)

    @property
    def max_len(self) -> int:
        """The longest sequence that the options allow. A small cache may lower it."""
        return self.options.max_model_len or self.context_length

    @property
    def context_length(self) -> int:
        return self.config.context_length

    def _read_modelopt_config(self) -> dict[str, Any]:
        """Older versions of NVIDIA's ModelOpt write their quantization_config to a file of its own."""
        settings = self._read_json(_MODELOPT_CONFIG).get("quantization")
        if not isinstance(settings, dict):
            raise UserError(f"{_MODELOPT_CONFIG} of {self.options.model} lacks the object quantization")
        return settings | {"quant_method": "modelopt"}

    def _read_generation_config(self) -> dict[str, Any]:
        source = self.options.generation_config
        generation = {}
        if source not in ("auto", "vllm"):
            generation = self._read_json(_GENERATION, Path(source).expanduser())
        elif (self.folder / _GENERATION).exists():
            generation = self._read_json(_GENERATION)
        if source == "vllm":  # The tokens that end a text still come from the checkpoint.
            generation = {key: value for key, value in generation.items() if key not in _SAMPLING_DEFAULTS}
        overrides = self.options.override_generation_config or {}
        if unknown := sorted(overrides.keys() - {*_SAMPLING_DEFAULTS, "eos_token_id"}):
            raise UserError(
                f"override_generation_config cannot set {', '.join(unknown)}; "
                f"it takes {', '.join(_SAMPLING_DEFAULTS)} and eos_token_id"
            )
        return generation | overrides

    def _read_index(self) -> dict[str, set[str]]:
        """The tensors of each file that the index names, if there is an index."""
        assigned: dict[str, set[str]] = {}
        if not (self.folder / _INDEX).exists():
            return assigned
        weight_map = self._read_json(_INDEX).get("weight_map") or {}
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise UserError(f"weight_map in {_INDEX} of {self.options.model} must map tensors to file names")
        for tensor, file in weight_map.items():
            assigned.setdefault(file, set()).add(tensor)
        return assigned

    def _unindexed_files(self) -> list[Path]:
        """Every weight file in the folder. Numbered shards must all be there."""
        if not self.is_local:
            self._download(["model*.safetensors"], revision=self.folder.name)
        files = [file for file in sorted(self.folder.glob("*.safetensors")) if not file.name.startswith(_NOT_WEIGHTS)]
        shard_sets = Counter(shard.groups() for file in files if (shard := _SHARD.fullmatch(file.name)))
        for (stem, count), num_present in shard_sets.items():
            if num_present < int(count):
                pattern = f"{stem}-*-of-{count}.safetensors"
                raise UserError(f"{self.options.model} has only {num_present} of the files {pattern}")
        return files

    def _lacks(self, file: str) -> UserError:
        return UserError(f"{self.options.model} lacks {file}; only safetensors weights are loaded")

    def _explain_missing_config(self) -> None:
        """Refuse, by name, the kinds of folder that hold a model and no config.json."""
        lacks = f"{self.options.model} lacks config.json"
        if (self.folder / "adapter_config.json").exists():
            raise UserError(f"{lacks}: it holds an adapter, so merge that into its base model first")
        if (self.folder / "params.json").exists():
            raise UserError(f"{lacks}: params.json is not read, so use the model's files in transformers' format")

    def _fetch(self, files: list[str]) -> None:
        if not self.is_local and not all((self.folder / file).exists() for file in files):
            self._download(files, revision=self.folder.name)  # A snapshot is named for its commit.

    def _download(self, patterns: list[str], revision: str | None = None, repository: str | None = None) -> Path:
        """The folder of the snapshot. If the download fails, that has whatever any tool has cached."""
        from huggingface_hub import snapshot_download, try_to_load_from_cache, utils

        model = repository or self.options.model
        cache_dir = self.options.download_dir
        hides_progress = patterns is _SMALL_FILES and not utils.are_progress_bars_disabled()
        if model == self.options.model:
            revision = revision or self.options.revision
        try:
            if hides_progress:
                utils.disable_progress_bars()
            return Path(snapshot_download(model, revision=revision, cache_dir=cache_dir, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            # Other tools cache fewer files than match these patterns, and those are enough.
            if isinstance(error, OSError):
                sign = "tokenizer_config.json" if repository else "config.json"
                cached = try_to_load_from_cache(model, sign, cache_dir=cache_dir, revision=revision)
                if isinstance(cached, str):
                    logger.warning("Only the cached files of %s are used: %s", model, error)
                    return Path(cached).parent
            raise UserError(f"{model} is not a folder, and the hub did not supply it: {error}") from error
        finally:
            if hides_progress:
                utils.enable_progress_bars()

    def _read_json(self, name: str, folder: Path | None = None) -> dict[str, Any]:
        owner = folder or self.options.model
        try:
            content = json.loads(((folder or self.folder) / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {name} of {owner}: {error}") from error
        if not isinstance(content, dict):
            raise UserError(f"{name} of {owner} must hold a JSON object")
        return content
