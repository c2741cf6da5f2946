"""Start a prefill instance, a decode instance and a router on this machine.

This needs Headrace's `nixl` extra. If there are two GPUs, each instance gets one. Ctrl-C stops all three.
"""

import argparse
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress

import torch


def start(stack, *arguments):
    """Run a `headrace` command until the stack closes."""
    command = [sys.executable, "-m", "headrace", *arguments]
    # In a process group of its own, it gets one signal from this script and no second one from Ctrl-C.
    process = stack.enter_context(subprocess.Popen(command, process_group=0))
    stack.callback(process.terminate)
    return process


def start_instance(stack, model, role, index):
    """Start a server on a free port, and return its process and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = start(stack, "serve", model, f"--port={port}", f"--kv-role={role}", *device_flags(index))
    return process, f"http://127.0.0.1:{port}"


def device_flags(index):
    gpus = torch.cuda.device_count()
    if gpus > 1:
        return [f"--device=cuda:{index}"]
    if gpus == 1:
        return ["--gpu-memory-utilization=0.4"]
    return []


def wait_until_healthy(process, url):
    # The instances are on this machine, so any proxy in the environment is bypassed.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with suppress(OSError), direct.open(f"{url}/health"):
            return
        time.sleep(0.2)
    sys.exit("an instance failed to start")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", default="8000", help="the port on which the router listens")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        prefill, prefill_url = start_instance(stack, args.model, "kv_producer", index=0)
        decode, decode_url = start_instance(stack, args.model, "kv_consumer", index=1)
        wait_until_healthy(prefill, prefill_url)
        wait_until_healthy(decode, decode_url)
        router = start(stack, "route", "--prefill", prefill_url, "--decode", decode_url, "--port", args.port)
        sys.exit(router.wait())


if __name__ == "__main__":
    main()
