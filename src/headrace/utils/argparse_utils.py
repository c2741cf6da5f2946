"""The argument parser that vLLM's scripts use."""

import argparse
import sys
from typing import Any

from headrace.cli.spellings import standard_spelling


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It takes the spellings that `headrace serve` does, such as underscores and dotted keys."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments = sys.argv[1:] if args is None else list(args)
        return super().parse_known_args(standard_spelling(arguments), namespace)
