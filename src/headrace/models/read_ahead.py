"""Brings weights from the disk into the operating system's cache before they are wanted."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace.parallel import Shard

_THREADS = 8  # A network disk is fast only with several reads in flight.
_PIECE_BYTES = 2**24
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+")


class ReadAhead:
    """A rank reads the same rows of every layer, so each read tells which bytes the next layer will need."""

    def __init__(self, paths: dict[str, Path]) -> None:
        """`paths` has each tensor's file, which must be a valid one."""
        self._paths = paths
        self._spans = {path: _read_spans(path) for path in set(paths.values())}
        self._threads = ThreadPoolExecutor(_THREADS, "read ahead")

    def follow(self, name: str, rows: Shard) -> None:
        """Start fetching these rows of this tensor's twin in the next layer."""
        twin = _LAYER_NUMBER.sub(lambda number: str(int(number[0]) + 1), name, count=1)
        if twin == name or twin not in self._paths:
            return
        path = self._paths[twin]
        span = self._spans[path][twin]
        row_bytes = len(span) // rows.whole
        wanted = span[rows.start * row_bytes : rows.stop * row_bytes]
        for first in range(0, len(wanted), _PIECE_BYTES):
            # Nobody waits for this. If it fails, the real read does the work or reports the error.
            self._threads.submit(fetch, path, wanted[first : first + _PIECE_BYTES])


def fetch(path: Path, span: range) -> None:
    """Read part of a file into the operating system's cache, without copying it out."""
    with path.open("rb", buffering=0) as file, open(os.devnull, "wb", buffering=0) as nowhere:
        os.sendfile(nowhere.fileno(), file.fileno(), span.start, len(span))


def _read_spans(path: Path) -> dict[str, range]:
    """Where each tensor's bytes lie in a safetensors file, which the library does not tell."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    spans = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        spans[name] = range(data_start + start, data_start + stop)
    return spans
