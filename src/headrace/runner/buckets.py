"""The padded step shapes that graphs are captured for."""

from bisect import bisect_left

from headrace.config import Speculation
from headrace.ops import StepShape

_REQUESTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_TOKENS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024)
_PROMPTS = 32  # Room for each costs idle programs in every layer; a step with more runs eagerly.


def _ladder(steps: tuple[int, ...], limit: int) -> list[int]:
    return sorted({min(step, limit) for step in steps})


class Buckets:
    def __init__(self, max_seqs: int, max_tokens: int, speculation: Speculation | None) -> None:
        self._max_seqs = max_seqs
        self.requests = _ladder((*_REQUESTS, *range(640, max_seqs + 128, 128)), max_seqs)
        self.drafting: list[int] = []  # entries in a step with drafts
        if speculation:
            sequences = _ladder(_REQUESTS, min(speculation.disable_by_batch_size, max_seqs))
            self.drafting = [count * (speculation.num_speculative_tokens + 1) for count in sequences]
        self.most_entries = max([max_seqs, *self.drafting])
        self._tokens = _ladder(_TOKENS, max_tokens)

    def shapes(self) -> list[StepShape]:
        """Largest first, so that later graphs reuse the memory of earlier ones."""
        shapes = {StepShape(size, size, 0) for size in self.requests}
        shapes |= {self._with_prompts(size, mixed) for size in self._tokens for mixed in (False, True)}
        return sorted(shapes, reverse=True)

    def fit_entries(self, count: int, drafting: bool) -> int:
        sizes = self.drafting if drafting else self.requests
        return sizes[bisect_left(sizes, count)]

    def fit(self, exact: StepShape, drafting: bool) -> StepShape | None:
        if not exact.prefills:
            size = self.fit_entries(exact.decodes, drafting)
            return StepShape(size, size, 0)
        if exact.tokens > self._tokens[-1] or exact.prefills > _PROMPTS:
            return None
        return self._with_prompts(self._tokens[bisect_left(self._tokens, exact.tokens)], exact.decodes > 0)

    def _with_prompts(self, tokens: int, mixed: bool) -> StepShape:
        most = min(tokens, self._max_seqs)
        return StepShape(tokens, most if mixed else 0, min(tokens // 2, most, _PROMPTS))
