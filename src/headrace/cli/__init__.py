"""The `headrace` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys

from headrace import __version__
from headrace.cli.spellings import standard_spelling
from headrace.errors import UserError
from headrace.logs import flush_logs
from headrace.openmp import shorten_openmp_spin

_COMMANDS = {
    "serve": "serve a model over OpenAI's HTTP API",
    "route": "front replicas, or prefill and decode instances, with one OpenAI address",
    "chat": "talk to a model in the terminal",
    "run-batch": "answer a file of requests in OpenAI's batch format",
    "bench": "time a model or a server and print one JSON line",
    "tune": "time the kernels' tiles for a model on this GPU, and save the best",
}


def main(argv: list[str] | None = None) -> None:
    shorten_openmp_spin()
    if argv is None:
        argv = sys.argv[1:]
    try:
        args = _parser(argv).parse_args(standard_spelling(argv))
        args.run(args)
    except (UserError, ChildProcessError) as error:
        flush_logs()  # The cause is the last line.
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    """A parser that has the flags of the chosen command only, so that it waits for no other's imports."""
    parser = argparse.ArgumentParser(prog="headrace", description="Run language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command_parser = commands.add_parser(name, help=summary)
        if argv[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            command.add_arguments(command_parser)
            command_parser.set_defaults(run=command.run)
    return parser
