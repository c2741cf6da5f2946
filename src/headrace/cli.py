"""The `headrace` command."""

import argparse
import json
import logging
import sys
import time
from contextlib import closing, suppress
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert, inspect

from headrace import __version__, bench
from headrace.bench_http import HttpWorkload, time_server
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.frontend.chat import Message
from headrace.llm import LLM
from headrace.sampling_params import SamplingParams
from headrace.server.config import RouterConfig, ServerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Options = TypeVar("Options", bound=Struct)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (ValueError, ChildProcessError) as error:
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace", description="Run language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="serve a model over OpenAI's HTTP API")
    serve.add_argument("model", help="a hub name or a folder")
    _add_flags(serve, "server options", ServerConfig)
    _add_flags(serve, "engine options", EngineConfig)
    serve.set_defaults(run=_serve)

    route = commands.add_parser("route", help="front prefill and decode instances with one OpenAI address")
    _add_flags(route, "router options", RouterConfig)
    route.set_defaults(run=_route)

    chat = commands.add_parser("chat", help="talk to a model in the terminal")
    chat.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    chat.add_argument("--prompt", help="answer this and exit")
    chat.add_argument("--system-prompt", help="the conversation's system message")
    chat.add_argument("--temperature", type=float, help="default: the checkpoint's, or 0.5 if it gives none")
    chat.add_argument("--max-tokens", type=int, help="longest answer (default: the rest of the context)")
    _add_flags(chat, "engine options", EngineConfig)
    chat.set_defaults(run=_chat)

    timing = commands.add_parser("bench", help="time a model or a server and print one JSON line")
    timing.add_argument("model", nargs="?", help="a hub name or a folder; with --url, a name (default: its first)")
    timing.add_argument("--only", help=f"some of {','.join(bench.WORKLOADS)} (default: all, or two on a CPU)")
    _add_flags(timing, "options for timing a server", HttpWorkload)
    _add_flags(timing, "engine options", EngineConfig)
    timing.set_defaults(run=_bench)
    return parser


def _add_flags(parser: argparse.ArgumentParser, title: str, options: type[Struct]) -> None:
    group = parser.add_argument_group(title)
    config: Any = inspect.type_info(options)
    for field in config.fields:
        if field.required:
            continue
        kind, text = field.type.type, field.type.extra_json_schema["description"]
        if isinstance(kind, inspect.UnionType):
            kind = next((each for each in kind.types if isinstance(each, inspect.StrType)), kind.types[0])
        how: dict[str, Any]
        if isinstance(kind, inspect.BoolType):
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, inspect.LiteralType):
            how = {"choices": kind.values}
        elif isinstance(kind, inspect.StructType):
            how = {"type": json.loads, "metavar": "JSON"}
        elif isinstance(kind, inspect.ListType):
            how = {"nargs": "+", "action": "extend", "metavar": "STR"}
        else:
            parse = {inspect.IntType: int, inspect.FloatType: float}.get(type(kind), str)
            how = {"type": parse, "metavar": parse.__name__.upper()}
        default = "" if field.default is None else f" (default: {field.default})"
        group.add_argument(f"--{field.name.replace('_', '-')}", help=text + default, **how)


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in EngineConfig.__struct_fields__}


def _checked(args: argparse.Namespace, options: type[Options]) -> Options:
    given = {name: value for name in options.__struct_fields__ if (value := getattr(args, name)) is not None}
    try:
        return convert(given, options)
    except ValidationError as error:
        raise UserError(f"invalid option: {error}".replace("`$.", "`")) from None


def _log_progress() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("headrace").setLevel(logging.INFO)


def _route(args: argparse.Namespace) -> None:
    from headrace.server.router import route

    _log_progress()
    route(_checked(args, RouterConfig))


def _serve(args: argparse.Namespace) -> None:
    from headrace.server.lifecycle import serve  # The other commands should not wait for aiohttp to load.

    _log_progress()
    serve(EngineConfig.from_options(**_engine_options(args)), _checked(args, ServerConfig))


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
    foreign = ["only", *EngineConfig.__struct_fields__] if args.url else HttpWorkload.__struct_fields__
    if given := [name for name in foreign if name != "model" and getattr(args, name) is not None]:
        raise UserError(f"--{given[0].replace('_', '-')} does not apply {'with' if args.url else 'without'} --url")
    if args.url:
        print(json.dumps(time_server(_checked(args, HttpWorkload), args.model)))
    elif args.model:
        _bench_engine(args)
    else:
        raise UserError("bench needs a model or --url")


def _bench_engine(args: argparse.Namespace) -> None:
    names = args.only.split(",") if args.only else []
    if unknown := [name for name in names if name not in bench.WORKLOADS]:
        raise UserError(f"no workload is named {unknown[0]}; choose from {', '.join(bench.WORKLOADS)}")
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
