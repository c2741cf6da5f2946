"""`headrace serve`."""

import argparse
import logging
from typing import Any

from headrace.cli.config_file import fill_from_file
from headrace.cli.options import add_flags, add_vllm_flags, checked_options, given_options, given_vllm_options
from headrace.cli.spellings import integer
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.logs import start_logging
from headrace.server.config import ServerConfig
from headrace.vllm_options import unread_variables

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print what would start, without loading the weights")
    parser.add_argument(
        "--dry-run-memory", type=integer, metavar="SIZE", help="for a dry run: each GPU's memory, such as 80G"
    )
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    """The flags that `read_configs` reads."""
    parser.add_argument("model_tag", nargs="?", metavar="model", help="a hub name or a folder")
    parser.add_argument("--model", help="another way to name the model")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, which the command line's replace")
    add_flags(parser, "server options", ServerConfig)
    add_flags(parser, "engine options", EngineConfig)
    add_vllm_flags(parser)
    parser.add_argument(
        "--disable-log-requests", dest="enable_log_requests", action="store_const", const=False, help=argparse.SUPPRESS
    )
    parser.add_argument(
        "--no-disable-log-requests",
        dest="enable_log_requests",
        action="store_const",
        const=True,
        help=argparse.SUPPRESS,
    )


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        return _dry_run(args)
    if args.dry_run_memory is not None:
        raise UserError("--dry-run-memory is for --dry-run; --gpu-memory-utilization limits a server")
    engine_config, server_config = read_configs(args)

    from headrace.server.lifecycle import serve  # Here, so that `--help` and a bad flag need not wait for it.

    serve(engine_config, server_config)


def read_configs(args: argparse.Namespace) -> tuple[EngineConfig, ServerConfig]:
    """Check the options, and start the log."""
    server_config = _server_config(args)
    start_logging()
    engine_config = EngineConfig.from_options(**_engine_options(args))
    if unread := unread_variables():
        logger.warning("These variables of vLLM are not read: %s", ", ".join(unread))
    return engine_config, server_config


def _dry_run(args: argparse.Namespace) -> None:
    server_config = _server_config(args)

    from headrace.cli.dry_run import dry_run  # It imports PyTorch.

    gpu_bytes = None if args.dry_run_memory == "auto" else args.dry_run_memory
    dry_run(_engine_options(args), server_config, gpu_bytes)


def _server_config(args: argparse.Namespace) -> ServerConfig:
    """This reads any config file, so it comes before `_engine_options`."""
    if args.config:
        fill_from_file(args, add_options)
    return checked_options(args, ServerConfig)


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    model = args.model_tag or args.model
    if not model:
        raise UserError("serve needs a model: a hub name or a folder, before any flag that takes several values")
    return given_options(args, EngineConfig) | given_vllm_options(args) | {"model": model}
