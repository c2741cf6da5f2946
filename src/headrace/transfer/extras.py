"""Libraries that only some deployments install."""

import importlib
from typing import Any

from headrace.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs the `{extra}` extra and its system libraries: {error}") from error
