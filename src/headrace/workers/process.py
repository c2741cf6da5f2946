"""Child processes that cannot outlive their parent, each joined to it by a socket that has no address."""

import ctypes
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import time

from headrace.logs import level_for_children, start_child_logging

_PR_SET_PDEATHSIG = 1


class WorkerProcess:
    """Runs `target(connection)`, named as "module:function", in a new interpreter.

    Start it from a thread that lives as long as the child should: Linux kills the child when that thread ends.
    """

    def __init__(self, target: str, connection: socket.socket | None = None) -> None:
        """`connection` is handed over to the child, in place of a connection to the parent."""
        if connection is None:
            self.connection, connection = socket.socketpair()
        else:
            self.connection = connection
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m._run_as_child()"]
        same_modules = os.pathsep.join(map(os.path.abspath, sys.path))
        with connection:
            self.process = subprocess.Popen(
                [*command, target, str(connection.fileno()), str(os.getpid()), str(level_for_children())],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": same_modules},
                pass_fds=[connection.fileno()],
            )

    def cause_of_exit(self, timeout: float = 1.0) -> str:
        """Say how the child ended. Its connection closes a moment before its exit can be seen."""
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if code < 0:
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _run_as_child() -> None:
    target, descriptor, parent, log_level = sys.argv[1:]
    # A terminal or a service manager signals the whole group, and the parent needs its children
    # while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _die_with(int(parent))
    start_child_logging(int(log_level))
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    pkgutil.resolve_name(target)(connection)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    armed = False
    if sys.platform == "linux":
        # The kernel's signal also ends a child that is frozen, or stuck inside a driver call.
        armed = ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0) == 0
    if not armed or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()
