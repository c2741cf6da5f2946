"""Where Headrace keeps what it can compute again."""

import os
from pathlib import Path


def user_cache(name: str) -> Path:
    """The folder of that name in the user's cache. It may not exist yet."""
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(caches, "headrace", name)
