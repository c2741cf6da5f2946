"""Network namespaces, for libraries that listen on every interface and for tests that need two machines."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest

from support.servers import ONE_THREAD


def require(available, what):
    if not available:
        if os.environ.get("CI"):
            pytest.fail(f"CI must provide {what}")
        pytest.skip(f"needs {what}")


def require_module(name):
    found = subprocess.run([sys.executable, "-c", f"import {name}"], capture_output=True).returncode == 0
    require(found, f"{name} and its system libraries")


def in_namespace(target, *arguments):
    """Run "module:function" with these strings, where there is only a loopback interface and private mounts.

    It is the first process of a PID namespace too, so whatever it starts ends with it. Returns what it printed.
    """
    unshare = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    works = shutil.which("ip") and shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode
    require(works, "iproute2, and the right to make namespaces")
    command = [*unshare, sys.executable, "-m", __name__, target, *map(str, arguments)]
    result = subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result.stdout


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    module, function = sys.argv[1].split(":")
    getattr(importlib.import_module(module), function)(*sys.argv[2:])
