"""A pool in Mooncake Store. Its calls return negative numbers where others would raise."""

import logging
import os
import socket
import threading
from typing import Any

import numpy as np

from headrace.transfer.copy_queue import StillWriting
from headrace.transfer.extras import import_extra

logger = logging.getLogger(__name__)

_MISSING, _NOT_READY, _TOO_LARGE, _TRANSFER_FAILED = -704, -703, -600, -800
_LOCAL_BUFFER_BYTES = 2**24


class MooncakeStore:
    """Values live in the memory that clients lend: `segment_bytes` of it here."""

    def __init__(self, master: str, segment_bytes: int) -> None:
        # By default a frozen master holds each call for 30 s, and a missing one holds set-up for 90.
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", "2000")
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "1")
        self._new_client = import_extra("mooncake.store", "mooncake").MooncakeDistributedStore
        self._master, self._segment_bytes = master, segment_bytes
        self._connected: Any = None
        self._connecting = threading.Lock()
        try:
            self._client()
        except OSError as error:
            logger.warning("Serving without the KV pool until it answers: %s", error)

    def register(self, staging: np.ndarray) -> None:
        _checked("register a buffer", [self._client().register_buffer(staging.ctypes.data, staging.nbytes)])

    def holds(self, keys: list[str]) -> list[bool]:
        return [code == 1 for code in _checked("look up", self._client().batch_is_exist(keys))] if keys else []

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        codes = _checked("read", self._client().batch_get_into(keys, *_places(rows)), _MISSING, _NOT_READY, _TOO_LARGE)
        return [None if code in (_MISSING, _NOT_READY) else code for code in codes]

    def put(self, keys: list[str], rows: np.ndarray) -> None:
        _checked("write", self._client().batch_put_from(keys, *_places(rows)))

    def discard(self, key: str) -> None:
        self._client().remove(key, True)

    def _client(self) -> Any:
        if self._connected is not None:
            return self._connected
        if not self._connecting.acquire(blocking=False):
            raise ConnectionError(f"still trying to reach the Mooncake master at {self._master}")
        try:
            client, (host, _, port) = self._new_client(), self._master.rpartition(":")
            with socket.create_connection((host, int(port)), timeout=2) as probe:
                own_address = probe.getsockname()[0]
            sizes = self._segment_bytes, _LOCAL_BUFFER_BYTES
            _checked("connect", [client.setup(own_address, "P2PHANDSHAKE", *sizes, "tcp", "", self._master)])
            self._connected = client
            return client
        finally:
            self._connecting.release()


def _places(rows: np.ndarray) -> tuple[list[int], list[int]]:
    return [row.ctypes.data for row in rows], [rows.shape[1]] * len(rows)


def _checked(action: str, codes: list[int], *expected: int) -> list[int]:
    for code in codes:
        if code < 0 and code not in expected:
            raise (StillWriting if code == _TRANSFER_FAILED else OSError)(f"Mooncake could not {action} (error {code})")
    return codes
