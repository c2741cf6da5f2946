"""A batch's input file, and the output that survives an interruption."""

import fcntl
import json
import os
import re
import uuid
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from headrace.errors import UserError, describe_mismatch

_LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` would also cut at characters that a JSON string may hold.


class BatchRequest(Struct):
    custom_id: str
    url: str
    body: Raw
    method: Literal["POST"] = "POST"


class _Response(Struct):
    status_code: int
    request_id: str
    body: Raw


class _Result(Struct):
    id: str
    custom_id: str
    response: _Response
    error: Any


def read_requests(path: Path) -> list[BatchRequest]:
    """A fault in any line's envelope refuses the whole file. Bodies are checked as they are run."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path} as UTF-8 text: {error}") from None
    requests = []
    line_of: dict[str, int] = {}
    for number, line in enumerate(_LINE_END.split(text), start=1):
        line = line.removeprefix("\ufeff")  # Files that were joined each bring their own.
        if not line.strip():
            continue
        try:
            request = msgspec.json.decode(line, type=BatchRequest)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise UserError(f"line {number} of {path} is not a batch request: {describe_mismatch(error)}") from None
        if first := line_of.get(request.custom_id):
            raise UserError(f"lines {first} and {number} of {path} have the same custom_id {request.custom_id!r}")
        line_of[request.custom_id] = number
        requests.append(request)
    if not requests:
        raise UserError(f"{path} holds no requests")
    return requests


def partial_path_of(output: Path) -> Path:
    return Path(f"{output}.partial")


class Results:
    """Each result is added to OUTPUT.partial as it ends. The same command then goes on from there."""

    def __init__(self, output: Path, requests: list[BatchRequest], settings: bytes) -> None:
        """A kept result is used only if its request and these `settings` are still the same."""
        if output.is_dir():
            raise UserError(f"{output} is a folder, and the output must be a file")
        self._output = output
        self.partial_path = partial_path_of(output)
        self._ids = {request.custom_id: _result_id(request, settings) for request in requests}
        self._spans: dict[str, tuple[int, int]] = {}  # each result's start and size in the partial file, by its id
        self.num_failed = 0
        try:
            self._file = self.partial_path.open("a+b")
        except OSError as error:
            raise UserError(f"cannot write beside {output}: {error}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UserError(f"another batch is being written to {output}") from None
        self._read_kept()

    def __len__(self) -> int:
        return len(self._spans)

    def has(self, request: BatchRequest) -> bool:
        return self._ids[request.custom_id] in self._spans

    def add(self, request: BatchRequest, status: int, body: bytes) -> None:
        error = None
        if status != 200:
            self.num_failed += 1
            error = msgspec.json.decode(body)["error"]
        result_id = self._ids[request.custom_id]
        response = _Response(status_code=status, request_id=uuid.uuid4().hex, body=Raw(body))
        result = _Result(id=result_id, custom_id=request.custom_id, response=response, error=error)
        line = msgspec.json.encode(result) + b"\n"
        start = self._file.tell()
        self._file.write(line)
        self._file.flush()
        self._spans[result_id] = start, len(line)

    def finish(self) -> None:
        """Write the output, in the order of the input."""
        with self._output.open("wb") as output:
            for result_id in self._ids.values():
                start, size = self._spans[result_id]
                self._file.seek(start)
                output.write(self._file.read(size))
        self.partial_path.unlink()

    def close(self) -> None:
        if not os.fstat(self._file.fileno()).st_size:
            self.partial_path.unlink(missing_ok=True)
        self._file.close()

    def _read_kept(self) -> None:
        wanted = set(self._ids.values())
        self._file.seek(0)
        start = 0
        for line in self._file:
            if not line.endswith(b"\n"):  # It was cut short.
                break
            with suppress(ValueError, msgspec.DecodeError):
                result = msgspec.json.decode(line, type=_Result)
                if result.id in wanted and not result.error:  # One that failed gets another try.
                    self._spans[result.id] = start, len(line)
            start += len(line)
        self._file.seek(start)
        self._file.truncate()


def _result_id(request: BatchRequest, settings: bytes) -> str:
    return "batch_req_" + sha256(settings + msgspec.json.encode(request)).hexdigest()[:32]
