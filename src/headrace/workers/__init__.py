"""Worker processes: a server's engine, and an engine's ranks.

All speak one protocol (`protocol`), in which a `Worker` answers to a `Supervisor`.
"""

from headrace.workers.process import WorkerProcess
from headrace.workers.supervisor import Supervisor
from headrace.workers.worker import Worker

__all__ = ["Supervisor", "Worker", "WorkerProcess"]
