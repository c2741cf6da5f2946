"""What the self-check found, as it is kept in the user's cache."""

from contextlib import suppress
from pathlib import Path

import msgspec

from headrace.user_cache import write_whole


class Verdict(msgspec.Struct):
    faults: dict[str, str] = {}  # what is wrong with each op's kernel
    graph_fault: str | None = None
    kernels_checked: bool = False  # A kernel that crashes the device ends the check early.
    graphs_checked: bool = False

    @classmethod
    def load(cls, file: Path) -> "Verdict":
        """A file that is missing or damaged says that nothing has been checked."""
        try:
            return msgspec.json.decode(file.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return cls()

    @classmethod
    def strictest(cls, verdicts: list["Verdict"]) -> "Verdict":
        graph_faults = [each.graph_fault for each in verdicts if each.graph_fault]
        return cls(
            faults={op: fault for each in verdicts for op, fault in each.faults.items()},
            graph_fault=next(iter(graph_faults), None),
            kernels_checked=all(each.kernels_checked for each in verdicts),
            graphs_checked=all(each.graphs_checked for each in verdicts),
        )

    def save(self, file: Path) -> None:
        with suppress(OSError):  # Without a cache, every start checks.
            write_whole(file, msgspec.json.encode(self))
