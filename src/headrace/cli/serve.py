"""`headrace serve`."""

import argparse

from headrace.cli.options import add_flags, checked_options, given_options, log_progress
from headrace.config import EngineConfig
from headrace.server.config import ServerConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder")
    add_flags(parser, "server options", ServerConfig)
    add_flags(parser, "engine options", EngineConfig)


def run(args: argparse.Namespace) -> None:
    engine_config = EngineConfig.from_options(**given_options(args, EngineConfig))
    server_config = checked_options(args, ServerConfig)

    from headrace.server.lifecycle import serve  # Here, so that `--help` and a bad flag need not wait for it.

    log_progress()
    serve(engine_config, server_config)
