"""The threads that run kernels. `kernels/team.py` is what they do.

A tape is a run of launches. The calling thread leads: it shares out each launch's items, does its own, and takes
over those that another thread has not begun. So a thread that is asleep, or off its core, holds nothing up.
"""

import ctypes
import os
import struct
import threading
import weakref
from array import array
from typing import NamedTuple

import torch

from headrace.backends.cpu.arguments import Packer, Words
from headrace.backends.cpu.library import Library
from headrace.backends.cpu.processors import affinity_mask
from headrace.backends.cpu.target import Target

# A launch on a tape is these words, and then its kernel's arguments.
FUNCTION, ITEMS, ITEMS_FACTOR, LAUNCH_WORDS, HEADER_WORDS = range(5)
LAUNCH_HEADER = struct.Struct(f"{HEADER_WORDS}q")

# The words that the threads share. Those that different threads write have cache lines of their own.
LINE_WORDS = 16
THREADS, STOPPING, WAKE_READER, WAKE_WRITER = range(4)
CURRENT_LAUNCH, ITEMS_DONE, SLEEPERS, CURSORS = range(LINE_WORDS, 5 * LINE_WORDS, LINE_WORDS)

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


class Lead(NamedTuple):
    """Run a tape."""

    shared: Words
    tape_address: int
    tape_words: int


class Serve(NamedTuple):
    """Help with launches until the team stops."""

    shared: Words


class Team:
    def __init__(self, library: Library, target: Target, threads: int) -> None:
        wake_reader, wake_writer = os.pipe()
        shared = torch.zeros(CURSORS + threads * LINE_WORDS, dtype=torch.int64, device="cpu")
        shared[THREADS] = threads
        shared[WAKE_READER] = wake_reader
        shared[WAKE_WRITER] = wake_writer
        self._shared = shared
        self._lead = _Kernel(library.address(Lead.__name__))
        self._lead_packer = Packer(Lead, target)
        serve = _Kernel(library.address(Serve.__name__))
        arguments = Packer(Serve, target).pack(Serve(shared))
        workers = [
            threading.Thread(target=serve, args=(arguments, 0, thread), name=f"headrace-cpu-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        self.close = weakref.finalize(self, _stop, shared, workers, library)
        mask = affinity_mask()
        for worker in workers:
            worker.start()
            if mask and worker.native_id:
                os.sched_setaffinity(worker.native_id, mask)  # It inherits this thread's, which may be one core.

    def run(self, tape: array) -> None:
        """Returns when every launch is done. Other Python threads run meanwhile."""
        arguments = Lead(self._shared, tape_address=tape.buffer_info()[0], tape_words=len(tape))
        self._lead(self._lead_packer.pack(arguments), 0, 0)


def _stop(shared: torch.Tensor, workers: list[threading.Thread], library: Library) -> None:
    """`library` is here only to keep the workers' code in memory until they have left it."""
    words = shared.numpy()
    words[STOPPING] = 1
    os.write(words[WAKE_WRITER], bytes(len(workers)))
    for worker in workers:
        if worker.is_alive():
            worker.join()
    os.close(words[WAKE_WRITER])
    os.close(words[WAKE_READER])
