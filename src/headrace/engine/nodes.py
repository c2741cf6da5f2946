"""How the machines of a group meet: each of the others connects to machine 0, once for itself and once per rank."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec import Struct

from headrace.config import EngineConfig
from headrace.engine.children import Child
from headrace.errors import UserError
from headrace.parallel_config import ParallelConfig
from headrace.wire import Channel

MEETING_S = 600  # how long the machines wait for each other to be started
RANK_TARGET = "headrace.engine.rank_process:run_rank"


class Hello(Struct, tag=True):
    group: str  # must be the same on every machine
    node: int
    rank: int | None  # None for the machine's own connection


class End(Struct, tag=True):
    cause: str | None  # None after an orderly close


def ranks_of(node: int, options: EngineConfig) -> range:
    count = ParallelConfig.of(options).world_size // options.nnodes
    return range(node * count, (node + 1) * count)


def _group_name(options: EngineConfig) -> str:
    return f"{ParallelConfig.of(options)} on {options.nnodes} machines"


def await_nodes(
    options: EngineConfig, nodes: list[socket.socket], ranks: dict[int, socket.socket], abandoned: Callable[[], bool]
) -> None:
    """Fills in the connections of the other machines, and of their ranks."""
    expected = {(node, rank) for node in range(1, options.nnodes) for rank in (None, *ranks_of(node, options))}
    deadline = time.monotonic() + MEETING_S
    try:
        listener = socket.create_server((options.master_addr, options.master_port))
    except OSError as error:
        raise UserError(f"cannot listen on master_addr and master_port: {error}") from error
    with listener:
        listener.settimeout(1)
        while expected and not abandoned():
            if time.monotonic() > deadline:
                raise UserError(f"machines {sorted({node for node, _ in expected})} did not join within {MEETING_S} s")
            with suppress(OSError, ValueError), ExitStack() as stranger:
                connection = stranger.enter_context(listener.accept()[0])
                connection.settimeout(2)
                hello = Channel(connection, Hello).receive_one()
                if hello.group != _group_name(options) or (hello.node, hello.rank) not in expected:
                    cause = f"machine 0 runs {_group_name(options)}, and has no place for "
                    cause += f"node_rank {hello.node} of {hello.group}"
                    Channel(connection, End).send(End(cause))
                    continue
                stranger.pop_all()
                expected.remove((hello.node, hello.rank))
                _tune(connection, options.rank_timeout)
                if hello.rank is None:
                    nodes.append(connection)
                else:
                    ranks[hello.rank] = connection


def run_node(options: EngineConfig) -> None:
    """Lend this machine's ranks to machine 0 until the group ends. Raises RuntimeError if it ends in a failure."""
    with ExitStack() as stack:
        own = Channel(stack.enter_context(_connect(options, None)), End)
        for rank in ranks_of(options.node_rank, options):
            stack.callback(Child(RANK_TARGET, _connect(options, rank)).kill)
        try:
            cause = own.receive_one().cause
        except OSError as error:
            cause = f"lost machine 0: {error}"
    if cause:
        raise RuntimeError(cause)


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
    Channel(connection, End).send(Hello(_group_name(options), options.node_rank, rank))
    return connection


def _tune(connection: socket.socket, timeout: float) -> None:
    """Send plans at once, and notice a machine that has vanished without closing its connections."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": int(1000 * timeout)}
    for name, value in settings.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
