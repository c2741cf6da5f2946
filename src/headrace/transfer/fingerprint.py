"""What must be equal for two instances to use each other's pages."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path

from xxhash import xxh3_128

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.parallel_config import ParallelConfig

FORMAT_VERSION = 1  # of a stored value, and of the bytes in a page
_SETTLED_NS = 2 * 10**9  # A file written more recently could change again without its times changing.


class Fingerprint:
    """Make it before the weights are loaded, and finish it after."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._files = [] if checkpoint.options.load_format == "dummy" else sorted(checkpoint.weight_files())
        self._stamps = [_stamp(file) for file in self._files]
        threads = ThreadPoolExecutor(8)
        self._digests = threads.map(_contents, self._files)
        threads.shutdown(wait=False)

    def finish(self, page_format: str) -> bytes:
        options, digests = self._checkpoint.options, list(self._digests)
        if self._stamps != [_stamp(file) for file in self._files]:
            raise UserError(f"the weights of {options.model} changed while they were being loaded")
        config = json.loads((self._checkpoint.folder / "config.json").read_bytes())
        config = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
        # Dummy weights are drawn share by share, by the device's own generator.
        weights = digests or [f"dummy {options.dummy_weights_seed} {options.device} {ParallelConfig.of(options)}"]
        parts = FORMAT_VERSION, config, weights, options.block_size, options.quantization, page_format
        return sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _contents(file: Path) -> str:
    """A hash of the file's bytes, remembered for as long as the file is untouched."""
    stamp, caches = _stamp(file), Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    note = caches / "headrace" / "weights" / sha256(repr((file.resolve(), stamp)).encode()).hexdigest()
    with suppress(OSError):
        if len(known := note.read_bytes()) == xxh3_128().digest_size:
            return known.hex()
    settled = time.time_ns() - stamp[-1] > _SETTLED_NS
    with file.open("rb") as stream:
        digest = file_digest(stream, xxh3_128).digest()
    if settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(digest)
    return digest.hex()
