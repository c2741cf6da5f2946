"""Faults in compiled code that no interpreter can see. Each check yields a line for each that it finds.

A wgmma, Hopper's matrix product, runs in the background until a wait retires it. The assembler that comes with
Triton can reuse its registers too early, and where it doubts, it silently waits after every one.
"""

import re
from collections.abc import Iterator

from support.sass import Code, Instruction

_WARPGROUP = 4  # warps


def around_the_wait(ptx: str) -> Iterator[str]:
    """With dependent launch, the kernel before may still be running until `griddepcontrol.wait`."""
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    if not wait:
        yield "no wait for the kernel before"
    elif re.search(r"\b(st|atom|red)\.[\w.]*global", before):
        yield "a write before the wait"
    if "ld.global.nc" in ptx:
        yield "a non-coherent load, which may be moved before the wait"


def serialized_wgmma(ptx: str, code: Code) -> Iterator[str]:
    """The source commits its wgmmas in groups, but the machine code commits each alone."""
    is_grouped = ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")
    if is_grouped and all(_commits(each) for each in code.instructions if _is_wgmma(each)):
        yield "serialized wgmma"


def registers_in_flight(code: Code) -> Iterator[str]:
    """Until a wgmma is retired, nothing may write its operand, or touch its accumulator."""
    for index, wgmma in enumerate(code.instructions):
        if not _is_wgmma(wgmma):
            continue
        columns = int(re.search(r"\.64x(\d+)x", wgmma.opcode)[1])
        accumulator = _registers_from(wgmma.operands[0], columns // 2)
        operand = _registers_from(wgmma.operands[1], 4)
        for other in _in_flight_with(code, index):
            if other.written() & operand:
                yield f"a wgmma's operand is overwritten by {other}"
            elif other.named_registers() & accumulator:
                yield f"a wgmma's accumulator is touched by {other}"


def unset_descriptors(code: Code) -> Iterator[str]:
    """The uniform registers that describe a wgmma's shared memory must be written on every path to it."""
    unset_at = {}
    for index, wgmma in enumerate(code.instructions):
        if not _is_wgmma(wgmma):
            continue
        first = int(re.search(r"gdesc\[UR(\d+)\]", " ".join(wgmma.operands))[1])
        skipped = 2 if _registers_from(wgmma.operands[1], 4) else 0  # An operand in registers has no descriptor.
        for register in range(first + skipped, first + 4):
            if register not in unset_at:
                unset_at[register] = code.reachable([0], until=lambda each, r=register: r in each.written("UR"))
            if index in unset_at[register]:
                yield f"UR{register} may be unset at {wgmma}"


def shared_memory_reused(code: Code, warps: int) -> Iterator[str]:
    """After a loop's last wait, another warpgroup's wgmma may still read shared memory, until a barrier."""
    if warps <= _WARPGROUP:
        return
    in_loops = set()
    for loop in code.loops():
        if any(_is_wgmma(code.instructions[index]) for index in loop):
            in_loops.update(loop)
    for index, wait in enumerate(code.instructions):
        if _is_wait(wait) and index not in in_loops:
            for later in code.reachable(code.successors(index), until=lambda each: each.opcode.startswith("BAR")):
                if code.instructions[later].opcode.startswith(("STS", "LDGSTS")):
                    yield f"no barrier between {wait} and {code.instructions[later]}"


def of_wgmma(ptx: str, code: Code, warps: int) -> list[str]:
    return [
        *serialized_wgmma(ptx, code),
        *registers_in_flight(code),
        *unset_descriptors(code),
        *shared_memory_reused(code, warps),
    ]


def _is_wgmma(instruction: Instruction) -> bool:
    return "GMMA" in instruction.opcode


def _is_wait(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("WARPGROUP.DEPBAR")


def _commits(wgmma: Instruction) -> bool:
    """Whether it closes a group. A wait lets a number of the newest groups run on."""
    return "gsb0" in wgmma.operands


def _registers_from(operand: str, count: int) -> set[int]:
    found = re.fullmatch(r"R(\d+)", operand)
    return set(range(int(found[1]), int(found[1]) + count)) if found else set()


def _in_flight_with(code: Code, wgmma: int) -> Iterator[Instruction]:
    """Whatever may run between a wgmma and the wait that retires it, but for other wgmmas."""
    fewest_groups = {}  # that have been closed since, on any path to an instruction
    pending = [(wgmma + 1, int(_commits(code.instructions[wgmma])))]
    while pending:
        index, groups = pending.pop()
        instruction = code.instructions[index]
        if index in fewest_groups and fewest_groups[index] <= groups:
            continue
        if _is_wait(instruction) and not instruction.is_guarded and groups > int(instruction.operands[-1], 16):
            continue
        if _is_wgmma(instruction):
            closed = _commits(instruction)
        else:
            closed = 0
            if index not in fewest_groups:
                yield instruction
        fewest_groups[index] = groups
        pending += [(successor, groups + closed) for successor in code.successors(index)]
