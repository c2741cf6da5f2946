"""Time and peak memory from launching `headrace chat` to its answer, and decode speed beside one busy process."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from headrace import LLM, SamplingParams


def chat(model, kernel_cache):
    """Seconds, and the engine's peak in MiB."""
    command = [sys.executable, "-m", "headrace", "chat", model, "--prompt", "Hello", "--max-tokens", "8"]
    environment = os.environ | {"HEADRACE_KERNEL_CACHE": kernel_cache}
    started = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def decode_rate(llm):
    params = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
    started = time.perf_counter()
    llm.generate("Hello", params, use_tqdm=False)
    return params.max_tokens / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        print(f"first start: {chat(model, folder)[0]:.1f} s")
        seconds, peak = map(statistics.median, zip(*(chat(model, folder) for _ in range(3))))
        print(f"later starts: {seconds:.1f} s, {peak:.0f} MiB")

    with LLM(model) as llm:
        alone = statistics.median(decode_rate(llm) for _ in range(3))
        neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            crowded = statistics.median(decode_rate(llm) for _ in range(3))
        finally:
            neighbour.kill()
    print(f"{alone:.1f} tokens/s alone, {crowded:.1f} beside a busy process: {crowded / alone:.0%}")
