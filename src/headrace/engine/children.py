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

_PR_SET_PDEATHSIG = 1


class Child:
    """Runs `target(connection)`, named as "module:function", in a new interpreter.

    Start it from a thread that lives as long as the child should: Linux kills the child when that thread ends.
    """

    def __init__(self, target: str, theirs: socket.socket | None = None) -> None:
        """`theirs` is a connection to hand over, in place of one to the parent."""
        self.connection, theirs = (theirs, theirs) if theirs else socket.socketpair()
        with theirs:
            arguments = [target, str(theirs.fileno()), str(os.getpid())]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m._run_as_child()", *arguments],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},  # the same modules
                pass_fds=[theirs.fileno()],
            )

    def cause_of_exit(self, timeout: float = 1.0) -> str:
        """For a child whose connection has closed, which happens a moment before its exit can be seen."""
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _run_as_child() -> None:
    target, descriptor, parent = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    # A terminal or a service manager signals the whole group, and the parent needs its children while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _die_with(parent)
    os.set_inheritable(descriptor, False)
    pkgutil.resolve_name(target)(socket.socket(fileno=descriptor))


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    # The kernel's signal also ends a child that is frozen, or stuck inside a driver call.
    armed = sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0) == 0
    if not armed or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()
