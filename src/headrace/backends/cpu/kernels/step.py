"""The step builder, the bookkeeping of drafts, and a recording's copies."""

from headrace.backends.cpu.kernels.batch import read_batch
from headrace.backends.cpu.kernels.language import Kernel
from headrace.backends.cpu.kernels.pointers import copy
from headrace.backends.cpu.recording import Copy
from headrace.backends.cpu.step import AcceptDrafts, BuildStep, ProposeNgrams, RebaseEntries
from headrace.messages import DROPPED
from headrace.ops import request_table as layout


@Kernel
def build_step(args: BuildStep, item, thread):
    batch = read_batch(args.batch)
    size = args.page_size
    token = 0
    for request in range(batch.entries):
        row = batch.rows[request] * args.row_stride
        pages = args.row_pages + row
        length = batch.starts[request] + batch.counts[request]
        last_page = (length - 1) // size
        if args.enters_pages:
            pages[last_page] = batch.last_pages[request]
        copy(args.page_table + request * args.max_pages, pages, last_page + 1)
        args.query_starts[request] = token
        args.lengths[request] = length
        for position in range(batch.starts[request], length):
            args.tokens[token] = args.row_tokens[row + position]
            args.positions[token] = position
            args.slots[token] = pages[position // size] * size + position % size
            token += 1
        args.last_tokens[request] = token - 1

    for request in range(batch.entries, args.num_requests):
        args.query_starts[request] = token
        args.lengths[request] = 0
        args.last_tokens[request] = 0
    args.query_starts[args.num_requests] = token
    for padding in range(token, args.num_tokens):
        args.tokens[padding] = 0
        args.positions[padding] = 0
        args.slots[padding] = -1


@Kernel
def rebase_entries(args: RebaseEntries, item, thread):
    batch = read_batch(args.batch)
    for entry in range(batch.entries):
        row = batch.rows[entry] * args.row_stride
        batch.starts[entry] -= args.settings[row + layout.REJECTED]
        last_position = batch.starts[entry] + batch.counts[entry] - 1
        batch.last_pages[entry] = args.row_pages[row + last_position // args.page_size]


@Kernel
def propose_ngrams(args: ProposeNgrams, item, thread):
    batch = read_batch(args.batch)
    entry = item * args.width
    if entry >= batch.entries:
        return
    known = args.row_tokens + batch.rows[entry] * args.row_stride
    last = batch.starts[entry]
    best_end = last - 1
    best_length = 0
    for end in range(last - 1, -1, -1):
        length = 0
        while length < min(args.longest, end + 1) and known[end - length] == known[last - length]:
            length += 1
        if length > best_length:
            best_end = end
            best_length = length
            if length == args.longest:
                break
    for draft in range(args.width - 1):
        args.tokens[entry + 1 + draft] = known[best_end + 1 + draft % (last - best_end)]


@Kernel
def accept_drafts(args: AcceptDrafts, item, thread):
    batch = read_batch(args.batch)
    for first in range(0, batch.entries, args.width):
        row = batch.rows[first]
        settings = args.settings + row * args.row_stride
        kept = 1
        while kept < args.width and args.sampled[first + kept - 1] == args.inputs[first + kept]:
            kept += 1
        for entry in range(first + kept, first + args.width):
            if settings[layout.ADJUSTS]:
                args.seen[row * args.vocab_stride + max(args.sampled[entry], 0)] -= layout.PER_OUTPUT
            args.sampled[entry] = DROPPED
        settings[layout.REJECTED] += args.width - kept


@Kernel
def copy_bytes(args: Copy, item, thread):
    copy(args.destination, args.source, args.size)
