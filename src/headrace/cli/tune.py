"""`headrace tune`."""

import argparse

import headrace
from headrace.cli.options import add_flags, given_options
from headrace.config import EngineConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder")
    add_flags(parser, "engine options, as you will serve the model", EngineConfig)


def run(args: argparse.Namespace) -> None:
    options = given_options(args, EngineConfig)
    options.update(tune=True, skip_tokenizer_init=True)
    with headrace.LLM(**options):
        pass  # The ranks tune as they start.
