"""The socket that a server or a router listens on."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from headrace.errors import UserError


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once. It listens only when ready."""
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


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
