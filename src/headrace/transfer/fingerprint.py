"""What must be equal for two instances to use each other's pages."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.parallel_config import ParallelConfig
from headrace.transfer.stored_format import FORMAT_VERSION
from headrace.user_cache import user_cache

_SETTLED_NS = 2 * 10**9  # A file written more recently could change again without its times changing.
_IGNORED_CONFIG_KEYS = ("transformers_version", "_name_or_path")
_UNKEYED_LATENT_EPS = 1e-6


class Fingerprint:
    """Hashes the weights while they load. Make it before they are loaded, and finish it after."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._files: list[Path] = []
        if checkpoint.options.load_format != "dummy":
            self._files = sorted(checkpoint.weight_files())
        self._stamps = [_stamp(file) for file in self._files]
        threads = ThreadPoolExecutor(8)
        self._digests = threads.map(_contents, self._files)
        threads.shutdown(wait=False)

    def finish(self, page_format: str) -> bytes:
        options = self._checkpoint.options
        weights = list(self._digests)
        if self._stamps != [_stamp(file) for file in self._files]:
            raise UserError(f"the weights of {options.model} changed while they were being loaded")
        if not weights:  # Dummy weights are drawn shard by shard, by the device's own generator.
            weights = [f"dummy {options.dummy_weights_seed} {options.device} {ParallelConfig.of(options)}"]
        parts = [
            FORMAT_VERSION,
            self._config(),
            weights,
            options.block_size,
            options.quantization,
            page_format,
            *_arithmetic(self._checkpoint),
        ]
        return sha256(json.dumps(parts, sort_keys=True).encode()).digest()

    def _config(self) -> dict[str, Any]:
        config = self._checkpoint.raw_config
        return {key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}


def _arithmetic(checkpoint: Checkpoint) -> list[str]:
    """Tells a model's pages from stored ones that other arithmetic made of the same files.

    A change to what a family's pages hold, beyond rounding, needs an entry here. Other models keep their keys.
    """
    eps = checkpoint.config.rms_norm_eps
    if checkpoint.architecture == "GlmMoeDsaForCausalLM" and eps != _UNKEYED_LATENT_EPS:
        return [f"latent norm eps {eps}"]
    return []


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _contents(file: Path) -> str:
    """Hash a file's bytes. The hash is remembered for as long as the file is untouched."""
    stamp = _stamp(file)
    note_name = sha256(repr((file.resolve(), stamp)).encode()).hexdigest()
    note = user_cache("weights") / note_name
    with suppress(OSError):
        known = note.read_bytes()
        if len(known) == xxh3_128().digest_size:
            return known.hex()
    is_settled = time.time_ns() - stamp[-1] > _SETTLED_NS
    with file.open("rb") as stream:
        digest = file_digest(stream, xxh3_128).digest()
    if is_settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(digest)
    return digest.hex()
