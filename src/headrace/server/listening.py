"""The socket that a server or a router listens on."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from headrace.errors import UserError

BACKLOG = 4096  # connections that may wait to be accepted


def bind(host: str, port: int) -> socket.socket:
    """Take the port without listening yet, so that one in use is reported before the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with naming_the_address(host, port):
        listener.bind((host, port))
    return listener


@contextmanager
def naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def url_of(listener: socket.socket, has_tls: bool = False) -> str:
    host, port, *_ = listener.getsockname()
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if has_tls else "http"
    return f"{scheme}://{host}:{port}"


def allow_many_connections() -> None:
    """Raise the limit on open files, since the usual 1,024 is below the queue's size."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
