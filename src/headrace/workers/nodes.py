"""How the machines of a group meet: each of the others connects to machine 0, for itself and for each rank."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec import Struct

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.parallel_config import ParallelConfig
from headrace.wire import Channel, pack
from headrace.workers.process import WorkerProcess
from headrace.workers.protocol import Failure
from headrace.workers.rank import RANK_MAIN

logger = logging.getLogger(__name__)

MEETING_S = 600  # how long the machines wait for each other to be started
_HELLO_S = 2  # how long a new connection has to say who it is


class Hello(Struct, tag=True):
    group: str  # must be the same on every machine
    node: int
    rank: int | None  # None for the machine's own connection


class End(Struct, tag=True):
    cause: str | None  # None after an orderly close


def ranks_of(node: int, options: EngineConfig) -> range:
    count = ParallelConfig.of(options).world_size // options.nnodes
    return range(node * count, (node + 1) * count)


class OtherNodes:
    """Machine 0's connections to the other machines, and to their ranks."""

    def __init__(self, options: EngineConfig) -> None:
        self.ranks: dict[int, socket.socket] = {}
        self._nodes: list[socket.socket] = []
        self._options = options
        self._missing = {(node, rank) for node in range(1, options.nnodes) for rank in (None, *ranks_of(node, options))}

    def wait(self, abandoned: Callable[[], bool]) -> None:
        """Listen until every machine has joined."""
        deadline = time.monotonic() + MEETING_S
        try:
            listener = socket.create_server((self._options.master_addr, self._options.master_port))
        except OSError as error:
            raise UserError(f"cannot listen on master_addr and master_port: {error}") from error
        with listener:
            listener.settimeout(1)
            while self._missing and not abandoned():
                if time.monotonic() > deadline:
                    nodes = sorted({node for node, _ in self._missing})
                    raise UserError(f"machines {nodes} did not join within {MEETING_S} s")
                try:
                    connection, (address, _) = listener.accept()
                except TimeoutError:
                    continue
                try:
                    self._admit(connection)
                except OSError as error:
                    logger.warning("Turned away %s at master_port: %s", address, error)
                    connection.close()

    def dismiss(self, failure: Failure | None) -> None:
        """Tell each machine how the group has ended."""
        end = End(failure.cause if failure else None)
        for connection in self._nodes:
            with connection, suppress(OSError):
                connection.sendall(pack(end))
        for connection in self.ranks.values():
            connection.close()

    def _admit(self, connection: socket.socket) -> None:
        connection.settimeout(_HELLO_S)
        channel = Channel(connection, Hello)
        hello = channel.receive()
        group = _group_name(self._options)
        if hello.group != group or (hello.node, hello.rank) not in self._missing:
            cause = f"machine 0 runs {group}, and has no place for node_rank {hello.node} of {hello.group}"
            channel.send(End(cause))
            raise ConnectionError(cause)
        _tune(connection, self._options.rank_timeout)
        self._missing.remove((hello.node, hello.rank))
        if hello.rank is None:
            self._nodes.append(connection)
        else:
            self.ranks[hello.rank] = connection


def run_node(options: EngineConfig) -> None:
    """Lend this machine's ranks to machine 0 until the group ends. Raises RuntimeError if it fails."""
    with ExitStack() as stack:
        connection = stack.enter_context(_connect(options, rank=None))
        for rank in ranks_of(options.node_rank, options):
            process = WorkerProcess(RANK_MAIN, _connect(options, rank))
            stack.callback(process.kill)
        try:
            cause = Channel(connection, End).receive().cause
        except ConnectionError as error:
            cause = f"lost machine 0: {error}"
    if cause:
        raise RuntimeError(cause)


def _group_name(options: EngineConfig) -> str:
    return f"{ParallelConfig.of(options)} on {options.nnodes} machines"


def _connect(options: EngineConfig, rank: int | None) -> socket.socket:
    deadline = time.monotonic() + MEETING_S
    while True:
        try:
            connection = socket.create_connection((options.master_addr, options.master_port), timeout=5)
            break
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                raise UserError(f"cannot reach machine 0 at master_addr and master_port: {error}") from error
            time.sleep(0.5)
    _tune(connection, options.rank_timeout)
    connection.sendall(pack(Hello(_group_name(options), options.node_rank, rank)))
    return connection


def _tune(connection: socket.socket, timeout: float) -> None:
    """Send plans at once, and notice a machine that has vanished without closing its connections."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": 1,
        "TCP_KEEPINTVL": 1,
        "TCP_USER_TIMEOUT": int(1000 * timeout),
    }
    for name, value in settings.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
