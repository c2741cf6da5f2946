"""Starts grammars' processes in a few milliseconds, as forks of one that has loaded the vocabulary.

The engine itself cannot be forked: it has threads, and perhaps a GPU.
"""

import gc
import os
import signal
import socket
import tempfile
import threading
from contextlib import suppress

import msgspec

from headrace.errors import UserError
from headrace.structured_output.matcher import Vocabulary
from headrace.structured_output.protocol import VocabularySource
from headrace.structured_output.worker import run_worker
from headrace.wire import READ_BYTES
from headrace.workers.process import WorkerProcess


class ForkServer:
    """The engine's end. The server starts when it is first needed, and again if it has died."""

    def __init__(self, source: VocabularySource) -> None:
        self._source = msgspec.msgpack.encode(source)
        self._connection: socket.socket | None = None

    def fork(self) -> socket.socket:
        """A connection to a new worker. It does not wait for the worker, or for the server to load."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._hand_over(theirs)
            except ConnectionError:
                self.close()
                self._hand_over(theirs)
        return ours

    def close(self) -> None:
        if self._connection is not None:
            hang_up(self._connection)
            self._connection = None

    def _hand_over(self, connection: socket.socket) -> None:
        if self._connection is None:
            self._connection, theirs = socket.socketpair()
            threading.Thread(target=_keep_server, args=[theirs], name="grammars", daemon=True).start()
        socket.send_fds(self._connection, [self._source], [connection.fileno()])


def hang_up(connection: socket.socket) -> None:
    """Close a connection, even if a fork of this process holds it too."""
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _keep_server(connection: socket.socket) -> None:
    # A child ends with the thread that started it, and `generate` may be called from one that is brief.
    WorkerProcess(f"{__name__}:serve", connection).process.wait()


def serve(connection: socket.socket) -> None:
    """The server's process: fork a worker for each socket that arrives."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    costly_lock = tempfile.TemporaryFile()  # noqa: SIM115  It lasts as long as the process.
    vocabulary: Vocabulary | UserError | None = None
    while True:
        source, descriptors, _, _ = socket.recv_fds(connection, READ_BYTES, maxfds=1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as engine:
            if vocabulary is None:
                vocabulary = _load(msgspec.msgpack.decode(source, type=VocabularySource))
                gc.freeze()  # A collection in a worker would otherwise copy every page.
            if os.fork() == 0:
                connection.close()
                run_worker(engine, vocabulary, costly_lock.fileno())


def _load(source: VocabularySource) -> Vocabulary | UserError:
    try:
        return Vocabulary(source)
    except UserError as error:
        return error
