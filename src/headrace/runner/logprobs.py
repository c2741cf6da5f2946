"""Logprobs of the model's own distribution, before any sampling option changes it."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from headrace.messages import TokenLogprobs

ROWS_AT_ONCE = 128  # bounds the memory that fp32 copies of the logits take
_LOWEST = -9999.0  # stands for minus infinity, which JSON cannot hold


class LogprobBatch:
    """Collects a step's logprobs on the device, and reads them once they are on the host."""

    def __init__(self, num_real_tokens: int) -> None:
        self._num_real_tokens = num_real_tokens
        self._owners: list[list[tuple[int, int]]] = []
        self.tensors: list[Tensor] = []

    def add(self, logits: Tensor, tokens: Tensor, owners: list[tuple[int, int]]) -> None:
        """Score one token in each row. A row's owner is a plan entry, with how many top tokens it wants."""
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
        logprobs = logprobs[:, : self._num_real_tokens]
        best = logprobs.topk(min(max(top for _, top in owners), self._num_real_tokens))
        ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
        self.tensors += [
            tokens,
            chosen[:, 0].clamp(min=_LOWEST),
            ranks,
            best.indices,
            best.values.clamp(min=_LOWEST),
        ]
        self._owners.append(owners)

    def read(self, downloaded: Iterator[list]) -> Iterator[tuple[int, TokenLogprobs]]:
        for owners in self._owners:
            for (entry, top), token, logprob, rank, tokens, logprobs in zip(owners, *islice(downloaded, 5)):
                yield entry, TokenLogprobs(token, logprob, rank, tokens[:top], logprobs[:top])
