"""`headrace run-batch`."""

import argparse
from pathlib import Path

from headrace.cli import serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", type=Path, required=True, help="requests, in OpenAI's batch format")
    parser.add_argument("-o", "--output-file", type=Path, required=True, help="results, in the order of the requests")
    serve.add_options(parser)


def run(args: argparse.Namespace) -> None:
    engine_config, server_config = serve.read_configs(args)

    from headrace.batch.run import run_batch  # Here, so that `--help` and a bad flag need not wait for it.

    run_batch(args.input_file, args.output_file, options=engine_config, config=server_config)
