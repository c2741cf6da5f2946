"""What every worker and its supervisor say to each other, beside the commands and replies of the worker's job.

1. The supervisor sends `Start`, and the worker replies once it has loaded.
2. Commands and replies follow. A worker that is not asleep also sends a `Heartbeat` each second.
3. A worker that fails sends `Failure` and exits. One whose connection closes just exits.

A malformed message, in either direction, is a failure.
"""

from typing import Self

from msgspec import Struct

from headrace.config import EngineConfig
from headrace.errors import UserError

HEARTBEAT_S = 1.0


class Start(Struct, tag=True):
    options: EngineConfig
    rank: int = 0
    rendezvous: str = ""  # a torch.distributed init method, for one rank of several


class Heartbeat(Struct, tag=True):
    """Shows that the process runs, however long its step takes."""


class Failure(Struct, tag=True):
    cause: str
    is_user_error: bool = False

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, UserError):
            return cls(str(error), is_user_error=True)
        return cls(f"{type(error).__name__}: {error}")

    def as_exception(self) -> Exception:
        if self.is_user_error:
            return UserError(self.cause)
        return RuntimeError(self.cause)
