"""`headrace route`."""

import argparse

from headrace.cli.options import add_flags, checked_options
from headrace.logs import start_logging
from headrace.router.config import RouterConfig
from headrace.router.lifecycle import route


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "router options", RouterConfig)


def run(args: argparse.Namespace) -> None:
    start_logging()
    route(checked_options(args, RouterConfig))
