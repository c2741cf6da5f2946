"""A rank whose graphs are recorded. Set `supervisor_thread.RANK_MAIN` to `RANK_MAIN`.

Each of its forward passes adds a line to a file in the folder that RECORDED_LOG names, if it replays a graph: its kind.
"""

import os
from pathlib import Path

from headrace.workers import rank

RANK_MAIN = f"{__name__}:run"


def run(connection):
    from headrace.backends.triton.backend import TritonBackend
    from headrace.runner.graphs import ForwardKey
    from support.interpreter import strict_interpreter
    from support.recorded import record_graphs

    class LoggedGraphs(dict):
        def get(self, key):
            if isinstance(key, ForwardKey):
                with log.open("a") as file:
                    print("drafting" if key.drafting else "serving" if key.peers_draft else "plain", file=file)
            return super().get(key)

    log = Path(os.environ["RECORDED_LOG"], str(os.getpid()))
    TritonBackend.capture = lambda _, work: LoggedGraphs(record_graphs(work))
    with strict_interpreter():
        rank.run_rank(connection)
