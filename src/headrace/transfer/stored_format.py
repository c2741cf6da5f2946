"""The keys and values of the pool. A value is one unit's bytes, and then a trailer."""

import struct
from hashlib import sha256

import numpy as np
from xxhash import xxh3_128_digest

from headrace.cache_groups import Group

FORMAT_VERSION = 1  # of a stored value, and of the bytes in a page
# A mark, the version, the unit's length, its checksum, and the key.
TRAILER = struct.Struct("<4sIQ16s32s")
_MARK = b"HRKV"
_KEY_ENDINGS: dict[Group, bytes] = {"full": b"", "window": b"window", "state": b"state"}


def key_of(fingerprint: bytes, page_hash: bytes, head: int, group: Group = "full") -> str:
    return sha256(fingerprint + page_hash + head.to_bytes(4, "little") + _KEY_ENDINGS[group]).hexdigest()


def seal(key: str, value: np.ndarray) -> None:
    """Fill in the trailer of a value whose unit is in place."""
    value[-TRAILER.size :] = np.frombuffer(_trailer(key, value), np.uint8)


def is_sound(key: str, value: np.ndarray) -> bool:
    """Whether a value is whole, unchanged and this key's."""
    return value[-TRAILER.size :].tobytes() == _trailer(key, value)


def ends_a_value(key: str, last_bytes: bytes) -> bool:
    """Whether these bytes are a trailer that a pool wrote for this key."""
    return last_bytes.startswith(_MARK) and last_bytes.endswith(bytes.fromhex(key))


def _trailer(key: str, value: np.ndarray) -> bytes:
    unit = value[: -TRAILER.size]
    checksum = xxh3_128_digest(unit.data)
    return TRAILER.pack(_MARK, FORMAT_VERSION, len(unit), checksum, bytes.fromhex(key))
