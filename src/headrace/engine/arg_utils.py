"""`EngineArgs`, which holds `LLM`'s options as vLLM's scripts pass them around."""

import argparse
from types import SimpleNamespace
from typing import Any, Self

from headrace.config import EngineConfig


class EngineArgs(SimpleNamespace):
    """The options are attributes. They are checked when an engine is made."""

    def __init__(self, model: Any = None, **options: Any) -> None:
        super().__init__(model=model, **options)

    def __getattr__(self, name: str) -> Any:
        """An option that was not given has its default."""
        if name not in EngineConfig.__struct_fields__:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return getattr(EngineConfig(model=""), name)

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
        return EngineConfig.from_options(**{"seed": 0} | vars(self))


AsyncEngineArgs = EngineArgs
