"""`headrace serve` with two steps in flight, as on a GPU: `python -m support.overlapped_engine serve MODEL`."""

from headrace import cli
from headrace.engine import Engine
from headrace.engine.process import run_engine
from headrace.server import lifecycle


class OverlappedEngine(Engine):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.max_in_flight = 2


def run(connection):
    run_engine(connection, OverlappedEngine)


if __name__ == "__main__":
    lifecycle.ENGINE_MAIN = "support.overlapped_engine:run"
    cli.main()
