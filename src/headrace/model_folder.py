"""The folder that holds a model's files, which is local or a snapshot of a repository on the hub."""

import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

from headrace.errors import UserError
from headrace.tokenizer import VOCABULARY_FILES

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
# An adapter, Mistral's copy of the weights under other names, and a trainer's state.
_NOT_WEIGHTS = ("adapter", "consolidated", "optimizer", "scheduler", ".")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", *VOCABULARY_FILES]


class ModelFolder:
    """A repository's small files are downloaded at once, and its weights when they are asked for."""

    def __init__(self, name: str, *, revision: str | None, cache_dir: str | None, main_file: str) -> None:
        """If the hub cannot be reached, a cached snapshot is used if it has the `main_file`."""
        self._name = name
        self._cache_dir = cache_dir
        self._main_file = main_file
        self.path = Path(name).expanduser()
        self.is_local = self.path.is_dir()
        if not self.is_local:
            self.path = self._download(_SMALL_FILES, revision=revision)

    def __contains__(self, file: str) -> bool:
        return (self.path / file).exists()

    def read_json(self, file: str) -> dict[str, Any]:
        return read_json(self.path / file, owner=self._name)

    def weight_files(self) -> dict[Path, set[str]]:
        """Each weight file with the tensors that the index assigns to it. It may hold others."""
        assigned = self._read_index()
        self._fetch(list(assigned) or [_SINGLE_FILE])
        missing = [file for file in assigned if not (self.path / file).is_file()]
        if assigned and not missing:
            return {self.path / file: tensors for file, tensors in assigned.items()}
        # A tool that saves a model again, in one file or in other shards, may leave the old index behind.
        files = [self.path / _SINGLE_FILE]
        if not files[0].is_file():
            files = self._unindexed_files() if len(missing) == len(assigned) else []
        if not files:
            raise self._lacks(missing[0] if missing else _SINGLE_FILE)
        return {file: set() for file in files}

    def _read_index(self) -> dict[str, set[str]]:
        """The tensors of each file that the index names, if there is an index."""
        assigned: dict[str, set[str]] = {}
        if _INDEX not in self:
            return assigned
        weight_map = self.read_json(_INDEX).get("weight_map") or {}
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise UserError(f"weight_map in {_INDEX} of {self._name} must map tensors to file names")
        for tensor, file in weight_map.items():
            assigned.setdefault(file, set()).add(tensor)
        return assigned

    def _unindexed_files(self) -> list[Path]:
        """Every weight file in the folder. Numbered shards must all be there."""
        if not self.is_local:
            self._download(["model*.safetensors"], revision=self.path.name)
        files = [file for file in sorted(self.path.glob("*.safetensors")) if not file.name.startswith(_NOT_WEIGHTS)]
        shard_sets = Counter(shard.groups() for file in files if (shard := _SHARD.fullmatch(file.name)))
        for (stem, count), num_present in shard_sets.items():
            if num_present < int(count):
                pattern = f"{stem}-*-of-{count}.safetensors"
                raise UserError(f"{self._name} has only {num_present} of the files {pattern}")
        return files

    def _lacks(self, file: str) -> UserError:
        return UserError(f"{self._name} lacks {file}; only safetensors weights are loaded")

    def _fetch(self, files: list[str]) -> None:
        if not self.is_local and not all(file in self for file in files):
            self._download(files, revision=self.path.name)  # A snapshot is named for its commit.

    def _download(self, patterns: list[str], *, revision: str | None) -> Path:
        """The folder of the snapshot. If the download fails, that has whatever any tool has cached."""
        from huggingface_hub import snapshot_download, try_to_load_from_cache, utils

        name = self._name
        hides_progress = patterns is _SMALL_FILES and not utils.are_progress_bars_disabled()
        try:
            if hides_progress:
                utils.disable_progress_bars()
            return Path(snapshot_download(name, revision=revision, cache_dir=self._cache_dir, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            # Other tools cache fewer files than match these patterns, and those are enough.
            if isinstance(error, OSError):
                cached = try_to_load_from_cache(name, self._main_file, cache_dir=self._cache_dir, revision=revision)
                if isinstance(cached, str):
                    logger.warning("Only the cached files of %s are used: %s", name, error)
                    return Path(cached).parent
            raise UserError(f"{name} is not a folder, and the hub did not supply it: {error}") from error
        finally:
            if hides_progress:
                utils.enable_progress_bars()


def read_json(file: Path, *, owner: str | Path) -> dict[str, Any]:
    """The object in a JSON file. Errors name the `owner` as the user gave it."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file.name} of {owner}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file.name} of {owner} must hold a JSON object")
    return content
