"""Launches sampling and logprobs."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import LANES


class Sample(NamedTuple):
    """An item is a sequence. Its `width` entries are sampled in turn, so that penalties count its drafts."""

    out: Ints
    logits: Elements
    logits_stride: int
    vocab: int
    batch: Ints
    width: int
    all_argmax: bool
    settings: Ints
    row_tokens: Ints
    row_stride: int
    seen: Ints
    bias: Floats
    vocab_stride: int
    allowed: Ints
    allowed_stride: int
    scratch: Floats  # [threads, 3, padded_vocab]
    padded_vocab: int


class ScoreTokens(NamedTuple):
    """An item is one of `rows`. The first five are the fields of `ops.Logprobs`."""

    out_tokens: Ints
    logprobs: Floats
    ranks: Ints
    top_tokens: Ints
    top_logprobs: Floats
    top: int
    logits: Elements
    logits_stride: int
    vocab: int
    num_real_tokens: int
    tokens: Ints
    rows: Ints
    scratch: Floats  # [threads, padded_vocab]
    padded_vocab: int


def sample(
    launcher: Launcher,
    logits: Tensor,
    rows: ops.RequestTable,
    batch: Tensor,
    all_argmax: bool,
    out: Tensor,
    drafts: Tensor | None = None,
) -> None:
    entries, vocab = logits.shape
    width = 1 if drafts is None else drafts.shape[1]
    padded_vocab = -(-vocab // LANES) * LANES
    assert vocab <= rows.seen.shape[1] and entries <= len(out) and logits.stride(1) == 1
    arguments = Sample(
        out=out,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab=vocab,
        batch=batch,
        width=width,
        all_argmax=all_argmax,
        settings=rows.settings,
        row_tokens=rows.tokens,
        row_stride=rows.tokens.stride(0),
        seen=rows.seen,
        bias=rows.bias,
        vocab_stride=rows.seen.stride(0),
        allowed=rows.allowed,
        allowed_stride=rows.allowed.stride(0),
        scratch=launcher.empty(launcher.threads, 3, padded_vocab, dtype=torch.float32),
        padded_vocab=padded_vocab,
    )
    launcher.launch(arguments, entries // width)


def token_logprobs(
    launcher: Launcher, logits: Tensor, tokens: Tensor, rows: Tensor, top: int, num_real_tokens: int
) -> ops.Logprobs:
    vocab = logits.shape[1]
    padded_vocab = -(-vocab // LANES) * LANES
    num_real_tokens = min(num_real_tokens, vocab)
    assert top <= num_real_tokens and logits.stride(1) == 1
    result = ops.Logprobs(
        tokens=launcher.empty(len(rows), dtype=torch.int32),
        logprobs=launcher.empty(len(rows), dtype=torch.float32),
        ranks=launcher.empty(len(rows), dtype=torch.int32),
        top_tokens=launcher.empty(len(rows), top, dtype=torch.int32),
        top_logprobs=launcher.empty(len(rows), top, dtype=torch.float32),
    )
    arguments = ScoreTokens(
        *result,
        top=top,
        logits=logits,
        logits_stride=logits.stride(0),
        vocab=vocab,
        num_real_tokens=num_real_tokens,
        tokens=tokens,
        rows=rows,
        scratch=launcher.empty(launcher.threads, padded_vocab, dtype=torch.float32),
        padded_vocab=padded_vocab,
    )
    launcher.launch(arguments, len(rows))
    return result
