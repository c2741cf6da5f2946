"""A pool in Mooncake Store. Its calls return negative numbers where others would raise."""

import logging
import os
import socket
import threading
from collections.abc import Container
from typing import Any

import numpy as np

from headrace.network import naming_open_ports
from headrace.transfer.copy_queue import StillWriting
from headrace.transfer.extras import import_extra
from headrace.transfer.pool import count_leading

logger = logging.getLogger(__name__)

_FULL = -200
_TOO_LARGE = -600
_NOT_READY = -703
_MISSING = -704
_TRANSFER_FAILED = -800
_LOCAL_BUFFER_BYTES = 2**24


class MooncakeStore:
    """Values live in the memory that clients lend: `segment_bytes` of it here."""

    def __init__(self, master: str, segment_bytes: int) -> None:
        # By default a frozen master holds each call for 30 s, and a missing one holds set-up for 90.
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", "2000")
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "1")
        self._new_client = import_extra("mooncake.store", "mooncake").MooncakeDistributedStore
        self._master = master
        self._segment_bytes = segment_bytes
        self._connected: Any = None
        self._connecting = threading.Lock()
        try:
            self._client()
        except OSError as error:
            logger.warning("Serving without the KV pool until it answers: %s", error)

    def register(self, staging: np.ndarray) -> None:
        code = self._client().register_buffer(staging.ctypes.data, staging.nbytes)
        _check("register a buffer", [code])

    def holds(self, keys: list[str]) -> list[bool]:
        if not keys:
            return []
        codes = self._client().batch_is_exist(keys)
        _check("look up", codes)
        return [code == 1 for code in codes]

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        codes = self._client().batch_get_into(keys, *_addresses_and_sizes(rows))
        _check("read", codes, expected=(_MISSING, _NOT_READY, _TOO_LARGE))
        return [None if code in (_MISSING, _NOT_READY) else code for code in codes]

    def put(self, keys: list[str], rows: np.ndarray) -> int:
        """A full store refuses values until its master has evicted some, which it does by itself."""
        codes = self._client().batch_put_from(keys, *_addresses_and_sizes(rows))
        _check("write", codes, expected=(_FULL,))
        return count_leading(code != _FULL for code in codes)

    def discard(self, key: str) -> None:
        self._client().remove(key, True)  # even if a lookup has just leased it

    def _client(self) -> Any:
        if self._connected is not None:
            return self._connected
        if not self._connecting.acquire(blocking=False):
            raise ConnectionError(f"still trying to reach the Mooncake master at {self._master}")
        try:
            self._connected = self._connect()
            return self._connected
        finally:
            self._connecting.release()

    def _connect(self) -> Any:
        host, _, port = self._master.rpartition(":")
        with socket.create_connection((host, int(port)), timeout=2) as probe:
            own_address = probe.getsockname()[0]
        client = self._new_client()
        with naming_open_ports("Mooncake Store", own_address):
            code = client.setup(
                local_hostname=own_address,
                metadata_server="P2PHANDSHAKE",
                global_segment_size=self._segment_bytes,
                local_buffer_size=_LOCAL_BUFFER_BYTES,
                protocol="tcp",
                rdma_devices="",
                master_server_addr=self._master,
            )
        _check("connect", [code])
        return client


def _addresses_and_sizes(rows: np.ndarray) -> tuple[list[int], list[int]]:
    return [row.ctypes.data for row in rows], [rows.shape[1]] * len(rows)


def _check(action: str, codes: list[int], expected: Container[int] = ()) -> None:
    errors = [code for code in codes if code < 0 and code not in expected]
    if _TRANSFER_FAILED in errors:
        raise StillWriting(f"Mooncake could not {action} (error {_TRANSFER_FAILED})")
    if errors:
        raise OSError(f"Mooncake could not {action} (error {errors[0]})")
