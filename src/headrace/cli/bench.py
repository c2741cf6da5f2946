"""`headrace bench`."""

import argparse
import json
import sys
import time
from typing import Any

import headrace  # Its `LLM` loads on first use, and timing a server does not need it.
from headrace.bench import QUICK_WORKLOADS, WORKLOADS, Bench, IncompleteWorkload
from headrace.bench_http import HttpWorkload, time_server
from headrace.cli.options import add_flags, checked_options, given_options
from headrace.cli.spellings import flag_of
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.sampling_params import SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a hub name or a folder; with --url, a name (default: its first)")
    parser.add_argument("--only", help=f"some of {','.join(WORKLOADS)} (default: all, or two on a CPU)")
    add_flags(parser, "options for timing a server", HttpWorkload)
    add_flags(parser, "engine options", EngineConfig)


def run(args: argparse.Namespace) -> None:
    if args.url:
        _refuse_flags(args, ("only", *EngineConfig.__struct_fields__), "with --url")
        results = time_server(checked_options(args, HttpWorkload), args.model)
    else:
        _refuse_flags(args, HttpWorkload.__struct_fields__, "without --url")
        if not args.model:
            raise UserError("bench needs a model or --url")
        results = _time_engine(args)
    print(json.dumps(results))


def _refuse_flags(args: argparse.Namespace, names: tuple[str, ...], when: str) -> None:
    for name in names:
        if name != "model" and getattr(args, name) is not None:
            raise UserError(f"{flag_of(name)} does not apply {when}")


def _time_engine(args: argparse.Namespace) -> dict[str, Any]:
    names = args.only.split(",") if args.only else []
    for name in names:
        if name not in WORKLOADS:
            raise UserError(f"no workload is named {name}; choose from {', '.join(WORKLOADS)}")
    options = given_options(args, EngineConfig)
    options["skip_tokenizer_init"] = True
    started_at = time.perf_counter()
    with headrace.LLM(**options) as llm:
        bench = Bench(llm, SamplingParams, llm.engine.checkpoint.config.vocab_size)
        bench.seconds([bench.prompt(16)], [1])
        results = {"model": args.model, "startup_s": round(time.perf_counter() - started_at, 1)}
        if not names:
            names = QUICK_WORKLOADS if llm.engine.ranks.capacity.on_cpu else list(WORKLOADS)
        for name in names:
            results[name] = _measure(bench, name)
    return results


def _measure(bench: Bench, name: str) -> float | None:
    try:
        return round(WORKLOADS[name](bench), 3)
    except (UserError, IncompleteWorkload) as error:
        print(f"headrace: skipped {name}: {error}", file=sys.stderr)
        return None
