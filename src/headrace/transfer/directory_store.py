"""A pool in a directory: a file for each value, shared by any number of one user's processes.

It changes and deletes only files that a pool has written, whatever else the directory holds.
"""

import fcntl
import os
import re
import stat
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.errors import UserError
from headrace.transfer.stored_format import FORMAT_VERSION, TRAILER, ends_a_value

_EVICT_TO = 0.9  # of the limit. Evicting scans the directory, so it frees many files at a time.
_DRAFT = "draft-"  # A value is written under such a name, and then renamed to its key.
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}|{_DRAFT}[0-9a-f]{{32}}")
_COUNTER_BYTES = 8


class _File(NamedTuple):
    used_at: int
    size: int
    name: str


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _read_into(row: np.ndarray, path: str) -> int | None:
    """Returns the bytes read, or None if the file is missing. `open` would make more system calls."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return os.readv(descriptor, [row.data])
    finally:
        os.close(descriptor)


class DirectoryStore:
    def __init__(self, directory: str, limit: int) -> None:
        self._root = Path(directory).expanduser().absolute() / f"v{FORMAT_VERSION}"
        self._values = self._root / "values"
        self._counter = self._root / "used"  # the bytes in use; also the lock for evicting
        self._limit = limit
        try:
            self._prepare()
        except OSError as error:
            raise UserError(f"cannot use {directory} as the kv_pool: {error}") from error

    def register(self, staging: np.ndarray) -> None:
        """Any memory will do."""

    def holds(self, keys: list[str]) -> list[bool]:
        now = time.time_ns()
        held = []
        for age, key in enumerate(keys):
            used_at = now - 1000 * age
            try:
                os.utime(f"{self._values}/{key}", ns=(used_at, used_at))
                held.append(True)
            except FileNotFoundError:
                held.append(False)
        return held

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        return [_read_into(row, f"{self._values}/{key}") for key, row in zip(keys, rows)]

    def put(self, keys: list[str], rows: np.ndarray) -> int:
        self._prepare()  # The user may have cleared the pool.
        size = rows.shape[1]
        count = min(len(keys), self._limit // size)
        drafts = [self._values / f"{_DRAFT}{uuid.uuid4().hex}" for _ in range(count)]
        try:
            self._reserve(drafts, size)
            for draft, key, row in zip(drafts, keys, rows):
                with suppress(FileNotFoundError):  # evicted already
                    with draft.open("r+b") as file:
                        file.write(row.data)
                    draft.rename(self._values / key)
        except OSError:
            for draft in drafts:
                draft.unlink(missing_ok=True)
            raise
        return count

    def discard(self, key: str) -> None:
        (self._values / key).unlink(missing_ok=True)

    def _prepare(self) -> None:
        """Make the folders, and check that they are safe to write in."""
        for folder in (self._root.parent, self._root):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        root = self._root.lstat()
        if root.st_uid != os.geteuid() or not stat.S_ISDIR(root.st_mode) or root.st_mode & 0o077:
            raise PermissionError(f"{self._root} must be a directory of this user's that no one else can open")
        with suppress(FileNotFoundError):
            counter = self._counter.lstat()
            if not stat.S_ISREG(counter.st_mode) or counter.st_size not in (0, _COUNTER_BYTES):
                raise FileExistsError(f"{self._counter} was not written by a pool, which needs that name")
        self._values.mkdir(0o700, exist_ok=True)

    def _reserve(self, drafts: list[Path], size: int) -> None:
        """Make room for the drafts, and create them.

        The count of bytes only ever errs high, and each eviction takes it afresh from the files.
        """
        needed = size * len(drafts)
        with open(self._counter, "r+b", buffering=0, opener=_private) as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            stored = counter.read(_COUNTER_BYTES)
            used = int.from_bytes(stored, "little") if stored else self._limit
            if used + needed > self._limit:
                used = self._evict(target=min(int(_EVICT_TO * self._limit), self._limit - needed))
            os.pwrite(counter.fileno(), (used + needed).to_bytes(_COUNTER_BYTES, "little"), 0)
            for draft in drafts:  # At their full size, so that another process's scan counts them.
                with open(draft, "xb", opener=_private) as file:
                    file.truncate(size)

    def _evict(self, target: int) -> int:
        """Delete the least recently used values until `target` bytes are left. Returns the bytes in use."""
        files = []
        renamed = 0
        for entry in list(os.scandir(self._values)):
            if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                try:
                    status = entry.stat()
                    files.append(_File(status.st_mtime_ns, status.st_size, entry.name))
                except FileNotFoundError:  # a draft that has just got its name
                    renamed += 1
        sizes = [file.size for file in files]
        used = sum(sizes) + renamed * max(sizes, default=0)
        for file in sorted(files):
            if used <= target:
                break
            if self._wrote(file):
                self.discard(file.name)
            used -= file.size
        return used

    def _wrote(self, file: _File) -> bool:
        """Other programs name their files by SHA-256 too, so a name is not enough."""
        if file.name.startswith(_DRAFT):
            return True
        try:
            with open(self._values / file.name, "rb", buffering=0) as stream:
                stream.seek(max(file.size - TRAILER.size, 0))
                return ends_a_value(file.name, stream.read(TRAILER.size))
        except (FileNotFoundError, PermissionError):
            return False
