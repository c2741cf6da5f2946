"""`EngineArgs`, which holds `LLM`'s options as vLLM's scripts pass them around."""

import argparse
from dataclasses import field, make_dataclass
from typing import Any, Self

import msgspec

from headrace.config import EngineConfig
from headrace.vllm_options.table import OPTIONS
from headrace.vllm_options.translations import IMPLIED


def _option_fields() -> list[Any]:
    """Our options and vLLM's. One that another can set is None, since its default would count as given."""
    own = msgspec.structs.asdict(EngineConfig(model="", seed=0))
    defaults = dict.fromkeys(OPTIONS) | own | dict.fromkeys(IMPLIED)
    del defaults["model"]
    keywords = [(name, Any, field(default=value, kw_only=True)) for name, value in defaults.items()]
    return [("model", Any, field(default=None)), *keywords]


_Options: Any = make_dataclass("_Options", _option_fields())


class EngineArgs(_Options):
    """A dataclass with a field for each option. They are checked when an engine is made."""

    @staticmethod
    def add_cli_args(parser: Any) -> Any:
        """Add a flag for each option. `LLM(**vars(parser.parse_args()))` takes the result."""
        from headrace.cli.options import add_flags, add_vllm_flags

        parser.add_argument("--model", help="a hub name or a folder")
        add_flags(parser, "engine options", EngineConfig)
        add_vllm_flags(parser)
        parser.set_defaults(seed=0)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The engine's options among a script's own."""
        names = vars(cls.add_cli_args(argparse.ArgumentParser()).parse_args([]))
        return cls(**{name: value for name, value in vars(args).items() if name in names and value is not None})

    def create_engine_config(self) -> EngineConfig:
        return EngineConfig.from_options(**vars(self))


AsyncEngineArgs = EngineArgs
