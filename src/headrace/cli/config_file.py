"""`--config FILE.yaml`: a mapping from flags' names to their values."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from headrace.cli.spellings import flag_of, standard_spelling
from headrace.errors import UserError

_JSON_LISTS = ("--allowed-origins", "--allowed-methods", "--allowed-headers")  # Each takes its list as one argument.


def fill_from_file(args: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]) -> None:
    """Give each option that the command line has left out its value from the file `args.config`."""
    parser = argparse.ArgumentParser(exit_on_error=False, add_help=False)
    add_arguments(parser)
    try:
        flags = _read_flags(Path(args.config).expanduser())
        from_file, unknown = parser.parse_known_args(standard_spelling(flags))
        if strays := unknown or from_file.model_tag:
            raise UserError(f"no option takes {strays}")
        if from_file.config:
            raise UserError("it names another config file")
    except (OSError, yaml.YAMLError, argparse.ArgumentError, ValueError) as error:
        raise UserError(f"cannot use the config file {args.config}: {error}") from None
    for name, value in vars(from_file).items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)


def _read_flags(path: Path) -> list[str]:
    content = path.read_bytes()
    values = yaml.safe_load(content)
    if values is None:
        return []
    if not isinstance(values, dict):
        raise UserError("it must hold lines such as `max-model-len: 8192`")
    # YAML would make a number of the revision 1.10 or the key 0123, so flags get the text as it is written.
    texts = yaml.load(content, yaml.BaseLoader)
    flags = []
    for key, value in values.items():
        flags += _flags_for(flag_of(str(key).removeprefix("--")), value, texts.get(key, value))
    return flags


def _flags_for(flag: str, value: Any, text: Any) -> list[str]:
    if value is None or value == []:
        return []
    if "." in flag and isinstance(value, bool | list):
        return [f"{flag}={json.dumps(value)}"]
    if value is True:
        return [flag]
    if value is False:
        return [] if flag.startswith("--no-") else [f"--no-{flag.removeprefix('--')}"]
    if isinstance(value, dict) or (isinstance(value, list) and flag in _JSON_LISTS):
        return [f"{flag}={json.dumps(value, default=str)}"]
    if isinstance(value, list):
        return [flag, *map(str, text)]
    return [f"{flag}={text}"]
