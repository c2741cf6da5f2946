"""The device's side of speculative decoding, behind the hooks of `Speculator`. `ops.drafts` explains the scheme."""

from torch import Tensor

from headrace import ops
from headrace.config import Speculation
from headrace.models.decoder import Decoder
from headrace.parallel import ContextSplitter
from headrace.runner.speculation.base import DraftLimits, Speculator, draft_limits
from headrace.runner.speculation.mtp import MtpDrafter
from headrace.runner.speculation.ngram import NgramDrafter


def create_speculator(
    config: Speculation | None, *, rows: ops.RequestTable, batch: Tensor, model: Decoder, contexts: ContextSplitter
) -> Speculator:
    if config is None:
        return Speculator(rows, batch)
    if config.method == "ngram":
        return NgramDrafter(config, rows, batch)
    return MtpDrafter(config, rows, batch, model=model, contexts=contexts)


__all__ = ["DraftLimits", "Speculator", "create_speculator", "draft_limits"]
