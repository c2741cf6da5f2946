"""Finds two accesses of one address, one of them a write, that nothing puts in order.

Any thread of a program may serve any lane, so within a program only `tl.debug_barrier` orders two accesses.
Between programs it takes a barrier, then a scalar atomic that releases, and then one that acquires.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from support.interpreter.memory import KernelFault, kernel_line


class Access(NamedTuple):
    kind: str  # load, store or atomic
    addresses: np.ndarray
    line: str
    program: int
    barriers: int  # that its program had passed
    acquired: dict[int, int]  # for other programs, the barriers that they are known to have passed

    def comes_before(self, later: "Access") -> bool:
        if self.kind == later.kind != "store":
            return True
        is_atomic = self.kind == "atomic"
        if self.program == later.program:
            return is_atomic or self.barriers < later.barriers
        passed = later.acquired.get(self.program, -1)
        return self.barriers < passed or (is_atomic and self.barriers == passed)


class AccessLog:
    """One launch's accesses, in the order in which the interpreter made them."""

    def __init__(self):
        self._by_storage = defaultdict(list)
        self._released = defaultdict(dict)  # by the atomic's address
        self._program = 0
        self._barriers = 0
        self._acquired = {}

    def start_program(self):
        self._program += 1
        self._barriers = 0
        self._acquired = {}

    def barrier(self):
        self._barriers += 1

    def acquire(self, address):
        self._acquired = _latest(self._acquired, self._released[address])

    def release(self, address):
        known = self._acquired | {self._program: self._barriers}
        self._released[address] = _latest(self._released[address], known)

    def record(self, kind, addresses, storage):
        line = kernel_line()
        if kind == "store" and len(_distinct(addresses)) < len(addresses):
            raise KernelFault(f"race between the lanes of the store at {line}")
        access = Access(kind, addresses, line, self._program, self._barriers, self._acquired)
        self._by_storage[storage].append(access)

    def check(self):
        for accesses in self._by_storage.values():
            if len(accesses) > 1 and any(access.kind != "load" for access in accesses):
                _check_pairs(accesses)


def _latest(one, other):
    return one | {program: max(barriers, one.get(program, 0)) for program, barriers in other.items()}


def _distinct(addresses):
    ordered = np.sort(addresses)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def _check_pairs(accesses):
    for group in _sharing_a_written_address(accesses):
        for position, index in enumerate(group):
            write = accesses[index]
            if write.kind == "load":
                continue
            for earlier in group[:position]:
                _check_order(accesses[earlier], write)
            for later in group[position + 1 :]:
                _check_order(write, accesses[later])


def _sharing_a_written_address(accesses):
    """The distinct groups of accesses, as ascending indices, that meet at an address that is written."""
    written = _distinct(np.concatenate([access.addresses for access in accesses if access.kind != "load"]))
    # Each address gets a number for its group, and an access moves its addresses on to new groups.
    group_at = np.zeros(len(written), dtype=np.int64)
    groups = [()]
    for index, access in enumerate(accesses):
        nearest = np.searchsorted(written, access.addresses).clip(max=len(written) - 1)
        touched = nearest[written[nearest] == access.addresses]
        if len(touched):
            old_groups, renumbered = np.unique(group_at[touched], return_inverse=True)
            group_at[touched] = len(groups) + renumbered
            groups += [(*groups[old], index) for old in old_groups]
    return [groups[number] for number in _distinct(group_at)]


def _check_order(first, second):
    if not first.comes_before(second):
        scope = "within a program" if first.program == second.program else "between programs"
        raise KernelFault(f"race {scope}: {first.kind} at {first.line}, and {second.kind} at {second.line}")
