"""What the team's threads do.

Each thread has a cursor: a word with its next item in the upper half and its end in the lower. Any thread may advance
any cursor. A launch ends when its items are done, whoever did them.
"""

from numba import types

from headrace.backends.cpu.kernels.language import Kernel, called, inlined
from headrace.backends.cpu.kernels.pointers import address_of, as_ints, as_words, stack_buffer
from headrace.backends.cpu.kernels.threads import (
    acquire,
    atomic_add,
    call_kernel,
    compare_and_swap,
    pause,
    read_byte,
    release,
    write_byte,
    yield_core,
)
from headrace.backends.cpu.team import (
    CURRENT_LAUNCH,
    CURSORS,
    FUNCTION,
    HEADER_WORDS,
    ITEMS,
    ITEMS_DONE,
    ITEMS_FACTOR,
    LAUNCH_WORDS,
    LINE_WORDS,
    SLEEPERS,
    STOPPING,
    THREADS,
    WAKE_READER,
    WAKE_WRITER,
    Lead,
    Serve,
)

_NEXT_ITEM = 1 << 32
_SPINS = 1000  # before a waiting thread starts to offer its core to others: some tens of microseconds
_YIELDS = 5000  # before an idle worker sleeps: a few milliseconds, which outlasts the host's work between steps
_one_byte = stack_buffer(types.uint8, 1)


@Kernel
def lead(args: Lead, item, thread):
    at = 0
    while at < args.tape_words:
        launch = as_words(args.tape_address) + at
        items = launch[ITEMS]
        if launch[ITEMS_FACTOR]:
            items *= as_ints(launch[ITEMS_FACTOR])[0]
        if items == 1:
            call_kernel(launch[FUNCTION], launch + HEADER_WORDS, 0, 0)
        elif items > 1:
            _share_out(args.shared, launch, items)
        at += launch[LAUNCH_WORDS]


@inlined
def _share_out(shared, launch, items):
    threads = shared[THREADS]
    shared[CURRENT_LAUNCH] = address_of(launch)
    release(shared + ITEMS_DONE, 0)
    for thread in range(threads - 1, -1, -1):
        first = (items * thread + threads - 1) // threads
        end = (items * (thread + 1) + threads - 1) // threads
        release(shared + CURSORS + thread * LINE_WORDS, first * _NEXT_ITEM + end)

    # A worker that falls asleep just after this is woken by the next launch.
    sleepers = acquire(shared + SLEEPERS)
    if sleepers:
        atomic_add(shared + SLEEPERS, -sleepers)
        for _ in range(sleepers):
            write_byte(shared[WAKE_WRITER], shared)

    _do_items(shared, 0)
    waited = 0
    while acquire(shared + ITEMS_DONE) < items:
        _wait(waited)
        waited += 1


@Kernel
def serve(args: Serve, item, thread):
    shared = args.shared
    cursor = shared + CURSORS + thread * LINE_WORDS
    waited = _SPINS + _YIELDS
    while not acquire(shared + STOPPING):
        if _has_items(acquire(cursor)):
            _do_items(shared, thread)
            waited = 0
        elif waited < _SPINS + _YIELDS:
            _wait(waited)
            waited += 1
        else:
            atomic_add(shared + SLEEPERS, 1)
            read_byte(shared[WAKE_READER], _one_byte())
            waited = 0


@called
def _do_items(shared, thread):
    """Does this thread's items, and then whatever the others have left."""
    threads = shared[THREADS]
    done = 0
    for offset in range(threads):
        cursor = shared + CURSORS + (thread + offset) % threads * LINE_WORDS
        word = acquire(cursor)
        while _has_items(word):
            if compare_and_swap(cursor, word, word + _NEXT_ITEM):
                # Read only now: the launch cannot end, and so cannot change, while this thread holds an item.
                launch = as_words(shared[CURRENT_LAUNCH])
                call_kernel(launch[FUNCTION], launch + HEADER_WORDS, word // _NEXT_ITEM, thread)
                done += 1
            word = acquire(cursor)
    if done:
        atomic_add(shared + ITEMS_DONE, done)


@inlined
def _has_items(cursor):
    return cursor // _NEXT_ITEM < cursor % _NEXT_ITEM


@inlined
def _wait(waited):
    if waited < _SPINS:
        pause()
    else:
        yield_core()
