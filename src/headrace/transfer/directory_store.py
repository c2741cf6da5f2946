"""A pool in a directory: a file for each value, shared by any number of one user's processes."""

import fcntl
import os
import stat
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np

from headrace.errors import UserError
from headrace.transfer.fingerprint import FORMAT_VERSION

_EVICT_TO = 0.9  # of the limit. Evicting scans the directory, so it frees many files at a time.


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class DirectoryStore:
    def __init__(self, directory: str, limit: int) -> None:
        self._root, self._limit = Path(directory).expanduser().absolute() / f"v{FORMAT_VERSION}", limit
        self._values = self._root / "values"
        try:
            self._make_folders()
        except OSError as error:
            raise UserError(f"cannot use {directory} as the kv_pool: {error}") from error

    def register(self, staging: np.ndarray) -> None:
        """Any memory will do."""

    def holds(self, keys: list[str]) -> list[bool]:
        now, held = time.time_ns(), []
        for age, key in enumerate(keys):
            try:
                os.utime(f"{self._values}/{key}", ns=(now - 1000 * age,) * 2)
                held.append(True)
            except FileNotFoundError:
                held.append(False)
        return held

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        sizes: list[int | None] = []
        for key, row in zip(keys, rows):
            try:
                with open(f"{self._values}/{key}", "rb", buffering=0) as file:
                    sizes.append(file.readinto(row.data))
            except FileNotFoundError:
                sizes.append(None)
        return sizes

    def put(self, keys: list[str], rows: np.ndarray) -> None:
        self._make_folders()  # The user may have cleared the pool.
        drafts = [self._values / f"draft-{uuid.uuid4().hex}" for _ in keys[: self._limit // rows.shape[1]]]
        try:
            self._reserve(drafts, rows.shape[1])
            for draft, key, row in zip(drafts, keys, rows):
                with suppress(FileNotFoundError):  # evicted already
                    with draft.open("r+b") as file:
                        file.write(row.data)
                    draft.rename(self._values / key)
        except OSError:
            for draft in drafts:
                draft.unlink(missing_ok=True)
            raise

    def discard(self, key: str) -> None:
        (self._values / key).unlink(missing_ok=True)

    def _make_folders(self) -> None:
        for folder in (self._root.parent, self._root):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self._root.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
            raise PermissionError(f"{self._root} must be a directory of this user's that no one else can open")
        self._values.mkdir(0o700, exist_ok=True)

    def _reserve(self, drafts: list[Path], size: int) -> None:
        """The count of bytes only ever errs high, and each eviction takes it afresh from the files."""
        needed = size * len(drafts)
        with open(os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            used = int.from_bytes(count, "little") if len(count := counter.read(8)) == 8 else self._limit
            if used + needed > self._limit:
                used = self._evict(min(int(_EVICT_TO * self._limit), self._limit - needed))
            os.pwrite(counter.fileno(), (used + needed).to_bytes(8, "little"), 0)
            for draft in drafts:  # At their full size, so that another process's scan counts them.
                with open(draft, "xb", opener=_private) as file:
                    file.truncate(size)

    def _evict(self, target: int) -> int:
        files, missed = [], 0
        for entry in list(os.scandir(self._values)):
            try:
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
            except FileNotFoundError:  # a draft that has just got its name
                missed += 1
        used = sum(size for _, size, _ in files) + missed * max((size for _, size, _ in files), default=0)
        for _, size, name in sorted(files):
            if used <= target:
                break
            self.discard(name)
            used -= size
        return used
