"""A prefill instance, a decode instance and a router on this machine: python examples/disaggregated.py [MODEL]

It needs the `nixl` extra. With two GPUs each instance gets one. Ctrl-C stops all three.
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
    process = stack.enter_context(subprocess.Popen([sys.executable, "-m", "headrace", *arguments], process_group=0))
    stack.callback(process.terminate)
    return process


def start_instance(stack, model, role, index):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    gpus = torch.cuda.device_count()
    device = [f"--device=cuda:{index % gpus}", f"--gpu-memory-utilization={0.9 if gpus > 1 else 0.4}"] if gpus else []
    return start(stack, "serve", model, f"--port={port}", f"--kv-role={role}", *device), f"http://127.0.0.1:{port}"


def wait_until_healthy(process, url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with suppress(OSError), direct.open(f"{url}/health"):
            return
        time.sleep(0.2)
    sys.exit("an instance failed to start")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", default="8000", help="the router's")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        roles = "kv_producer", "kv_consumer"
        prefill, decode = (start_instance(stack, args.model, role, index) for index, role in enumerate(roles))
        wait_until_healthy(*prefill)
        wait_until_healthy(*decode)
        sys.exit(start(stack, "route", "--prefill", prefill[1], "--decode", decode[1], "--port", args.port).wait())


if __name__ == "__main__":
    main()
