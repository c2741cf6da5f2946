"""Where Headrace keeps what it can compute again."""

import os
import uuid
from pathlib import Path


def user_cache(name: str) -> Path:
    """The folder of that name in the user's cache. It may not exist yet."""
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(caches, "headrace", name)


def write_whole(file: Path, content: bytes) -> None:
    """Write a file so that no reader ever sees a part of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
