"""Does all that a first hour on a GPU should, unattended and offline, and appends it to one Markdown file.

The parts run most informative first, and each ends within 9 minutes. A command that fails or hangs is noted, and the
rest go on. With --toy the same commands run on a CPU, at sizes that measure nothing.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 510
WHOLE_CARD = "default_memory"  # in the names of the tests that must run alone

# This file imports only the standard library, so that a missing package is a finding and not a crash.
DESCRIBE_HOST = """
import os, sys, llguidance, msgspec, torch, triton
print("Python", sys.version.split()[0], "PyTorch", torch.__version__, "Triton", triton.__version__)
print(os.cpu_count(), "processors")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
sys.exit(0 if torch.cuda.is_available() or "toy" in sys.argv else "PyTorch sees no GPU")
"""
TOY_MODEL = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "head_dim": 16}
TOY_MODEL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "torch_dtype": "float16", "dtype": "float16"}
INTERPRETED = {"TRITON_INTERPRET": "1"}


class Command(NamedTuple):
    title: str
    words: list[str]
    environment: dict[str, str]


class Commands:
    """Builds the commands. Each shape has caches of its own in `scratch`, so its first start is a cold one."""

    def __init__(self, scratch: Path, toy: bool) -> None:
        self._scratch = scratch
        self._toy = toy
        if toy:
            config = json.loads((ROOT / "benchmarks/shapes/qwen3-0.6b/config.json").read_text())
            (scratch / "config.json").write_text(json.dumps(config | TOY_MODEL))

    def parts(self) -> dict[str, list[Command]]:
        engine_tests = [_existing("tests/gpu"), _existing("tests/parallel/test_sharded_kernels.py")]
        return {
            "first-start": [*self._timing("qwen3-0.6b"), *self._timing("deepseek-v3.2-slice")],
            "engine-tests": [
                self._pytest("The engine's tests", [*engine_tests, "-k", f"not {WHOLE_CARD}"], workers=8),
                self._pytest("The tests that take the whole card", ["tests/gpu", "-k", WHOLE_CARD], workers=0),
            ],
            "kernels": [self._kernels()],
            "shapes": [*self._timing("qwen3-8b"), *self._timing("deepseek-v2-lite"), *self._timing("qwen3-30b-a3b")],
            "four-bit": [self._four_bit("qwen3-8b"), self._four_bit("qwen3-30b-a3b")],
            "op-tests": [self._pytest("Each kernel against its reference", [_existing("tests/ops")], workers=12)],
            "tune-dense": [*self._tuning("qwen3-0.6b"), *self._tuning("qwen3-8b")],
            "tune-experts": [*self._tuning("deepseek-v2-lite"), *self._tuning("qwen3-30b-a3b")],
            "tune-sparse": self._tuning("deepseek-v3.2-slice"),
        }

    def describe_host(self) -> Command:
        return Command("The host", [sys.executable, "-c", DESCRIBE_HOST, "toy" if self._toy else "gpu"], {})

    def _timing(self, shape: str) -> list[Command]:
        return [
            self._bench(f"{shape}: a cold start with the self-check, and every workload", shape),
            self._bench(f"{shape}: a warm start", shape, only="prefill_512"),
        ]

    def _four_bit(self, shape: str) -> Command:
        command = self._bench(f"{shape} in 4 bits: every workload", shape)
        command.words.append("--quantization=int4")
        return command

    def _tuning(self, shape: str) -> list[Command]:
        tune = self._headrace(f"{shape}: tuning", "tune", shape)
        if self._toy:
            tune.words.extend(["--max-model-len=4", "--max-num-batched-tokens=1", "--block-size=4"])
            tune.environment.update(INTERPRETED)
        tables = Path(tune.environment["XDG_CACHE_HOME"], "headrace", "tiles")
        show = ["find", str(tables), "-name", "*.json", "-print", "-exec", "cat", "{}", ";"]
        return [
            tune,
            Command(f"{shape}: the table, to ship in src/headrace/backends/triton/tiles/cards", show, {}),
            self._bench(f"{shape}: every workload, with the table", shape),
        ]

    def _bench(self, title: str, shape: str, only: str | None = None) -> Command:
        command = self._headrace(title, "bench", shape)
        if self._toy:
            command.words.append("--kernels=torch")  # The interpreter would take minutes.
            only = "prefill_512"
        if only:
            command.words.append(f"--only={only}")
        return command

    def _headrace(self, title: str, name: str, shape: str) -> Command:
        model = _existing(f"benchmarks/shapes/{shape}")
        caches = self._scratch / shape
        flags = ["--load-format=dummy", "--max-model-len=33792"]
        if self._toy:
            model = str(self._scratch)
            caches = self._scratch
            flags.append("--device=cpu")
        environment = {"XDG_CACHE_HOME": str(caches), "TRITON_CACHE_DIR": str(caches / "triton")}
        return Command(title, [sys.executable, "-m", "headrace", name, model, *flags], environment)

    def _pytest(self, title: str, selection: list[str], *, workers: int) -> Command:
        if self._toy:  # Collecting takes seconds, so one selection stands for all.
            selection = ["tests/gpu", "-k", WHOLE_CARD, "--collect-only"]
            workers = 0
        return Command(title, [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(workers), *selection], {})

    def _kernels(self) -> Command:
        title = "Our pages against layer-major ones, and the kernel table"
        words = [sys.executable, "benchmarks/gpu_kernels.py"]
        if self._toy:
            return Command(title, [*words, "--shrink=8192"], INTERPRETED)
        return Command(title, words, {})


def _existing(path: str) -> str:
    """A path in the repository. A wrong one fails the toy run too, though that may not use it."""
    return str((ROOT / path).resolve(strict=True))


class Report:
    """Commands write straight into the file, so it is worth reading however the run ends."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.failures: list[str] = []

    def write(self, text: str) -> None:
        with self._file.open("a") as stream:
            print(text, file=stream)

    def run_part(self, name: str, commands: list[Command], seconds: float = PART_SECONDS) -> None:
        self.write(f"## {name}\n")
        deadline = time.monotonic() + seconds
        for index, command in enumerate(commands):
            left = deadline - time.monotonic()
            # Up to twice an even share, so that one that hangs leaves time for the others.
            self._run(command, left * min(2 / (len(commands) - index), 1))

    def _run(self, command: Command, seconds: float) -> None:
        self.write(f"### {command.title}\n\n````\n$ {shlex.join(command.words)}")
        started = time.monotonic()
        outcome = self._outcome_of(command, seconds)
        summary = f"{outcome} after {time.monotonic() - started:.0f} s"
        self.write(f"\n````\n\n{summary}.\n")
        print(f"{command.title}: {summary.lower()}", flush=True)
        if outcome != "Passed":
            self.failures.append(command.title)

    def _outcome_of(self, command: Command, seconds: float) -> str:
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        with self._file.open("a") as stream:
            process = subprocess.Popen(
                command.words,
                cwd=ROOT,
                env=environment | command.environment,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "Ran out of time"
        finally:
            with suppress(ProcessLookupError):  # Its workers must not keep the card's memory.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"Failed with status {status}" if status else "Passed"


def without_repeats(parts: dict[str, list[Command]]) -> dict[str, list[Command]]:
    """One toy model stands for every shape, so most of the toy run's commands are alike."""
    first_of_kind: dict[tuple[str, ...], Command] = {}
    return {
        name: [each for each in commands if first_of_kind.setdefault(tuple(each.words), each) is each]
        for name, commands in parts.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="the parts to run (default: all)")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the running command is ended too
    with tempfile.TemporaryDirectory() as scratch:
        commands = Commands(Path(scratch), args.toy)
        parts = commands.parts()
        for name in args.parts:
            if name not in parts:
                parser.error(f"no part is named {name}; choose from {', '.join(parts)}")
        parts = {name: parts[name] for name in args.parts or parts}
        if args.toy:
            parts = without_repeats(parts)

        args.report.parent.mkdir(parents=True, exist_ok=True)
        report = Report(args.report)
        report.write(f"# GPU report, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}\n")
        report.run_part("host", [commands.describe_host()])
        if report.failures:
            sys.exit(f"This host cannot run the report. {args.report} says why.")
        for name, part in parts.items():
            report.run_part(name, part)
    report.write("## Failures\n")
    report.write("".join(f"- {title}\n" for title in report.failures) or "None.\n")
    print(f"The report is in {args.report}")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
