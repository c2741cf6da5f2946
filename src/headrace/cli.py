"""The `headrace` command."""

import argparse
import json
import sys
import time
from contextlib import closing, suppress
from typing import Any

from msgspec import inspect

from headrace import __version__, bench
from headrace.config import EngineConfig
from headrace.frontend.chat import Message
from headrace.llm import LLM
from headrace.sampling_params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except ValueError as error:
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace", description="Run language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    chat = commands.add_parser("chat", help="talk to a model in the terminal")
    chat.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    chat.add_argument("--prompt", help="answer this and exit")
    chat.add_argument("--system-prompt", help="the conversation's system message")
    chat.add_argument("--temperature", type=float, help="default: the checkpoint's, or 0.5 if it gives none")
    chat.add_argument("--max-tokens", type=int, help="longest answer (default: the rest of the context)")
    _add_engine_flags(chat)
    chat.set_defaults(run=_chat)

    timing = commands.add_parser("bench", help="time a model on fixed workloads and print one JSON line")
    timing.add_argument("model", help="a hub name or a folder")
    timing.add_argument("--only", help=f"some of {','.join(bench.WORKLOADS)} (default: all, or two on a CPU)")
    _add_engine_flags(timing)
    timing.set_defaults(run=_bench)
    return parser


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine options")
    config: Any = inspect.type_info(EngineConfig)
    for field in config.fields:
        if field.required:
            continue
        kind, text = field.type.type, field.type.extra_json_schema["description"]
        if isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        how: dict[str, Any]
        if isinstance(kind, inspect.BoolType):
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, inspect.LiteralType):
            how = {"choices": kind.values}
        else:
            parse = {inspect.IntType: int, inspect.FloatType: float}.get(type(kind), str)
            how = {"type": parse, "metavar": parse.__name__.upper()}
        default = "" if field.default is None else f" (default: {field.default})"
        group.add_argument(f"--{field.name.replace('_', '-')}", help=text + default, **how)


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in EngineConfig.__struct_fields__}


def _chat(args: argparse.Namespace) -> None:
    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)
    history = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with LLM(**_engine_options(args)) as llm:
        if params.temperature is None and "temperature" not in llm.engine.checkpoint.generation:
            params.temperature = 0.5
        if args.prompt is not None:
            _answer(llm, history, args.prompt, params)
            return
        with suppress(ImportError):
            import readline  # noqa: F401  Gives `input` line editing and history.
        with suppress(EOFError):
            while True:
                if question := input("> " if sys.stdin.isatty() else "").strip():
                    try:
                        history = _answer(llm, history, question, params)
                    except KeyboardInterrupt:
                        print()
                    except ValueError as error:
                        print(f"headrace: {error}", file=sys.stderr)


def _answer(llm: LLM, history: list[Message], question: str, params: SamplingParams) -> list[Message]:
    messages, pieces = [*history, {"role": "user", "content": question}], []
    with closing(llm.stream_chat(messages, params)) as stream:
        for text in stream:
            print(text, end="", flush=True)
            pieces.append(text)
    print()
    return [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _bench(args: argparse.Namespace) -> None:
    names = args.only.split(",") if args.only else []
    if unknown := [name for name in names if name not in bench.WORKLOADS]:
        raise ValueError(f"no workload is named {unknown[0]}; choose from {', '.join(bench.WORKLOADS)}")
    started = time.perf_counter()
    args.skip_tokenizer_init = True
    with LLM(**_engine_options(args)) as llm:
        timer = bench.Bench(llm, SamplingParams, llm.engine.checkpoint.config.vocab_size)
        timer.seconds([timer.prompt(16)], [1])
        results = {"model": args.model, "startup_s": round(time.perf_counter() - started, 1)}
        on_cpu = llm.engine.ranks.capacity.on_cpu
        for name in names or (bench.QUICK_WORKLOADS if on_cpu else bench.WORKLOADS):
            try:
                results[name] = round(bench.WORKLOADS[name](timer), 3)
            except ValueError as error:
                results[name] = None
                print(f"headrace: skipped {name}: {error}", file=sys.stderr)
    print(json.dumps(results))
