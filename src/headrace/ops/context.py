"""How a step's attention reaches its context. Layers call `step.context`, and never ask which kind it is."""

from torch import Tensor

from headrace.ops.attention import GqaSpec, gqa_attention
from headrace.ops.indexer import IndexerSpec, index_preprocess, lightning_index
from headrace.ops.mla_absorbed import Absorbed, absorbed_attention
from headrace.ops.mla_preprocess import MlaQueries
from headrace.ops.step import Step


class Context:
    """This rank has all of the step's tokens and pages. Context parallelism overrides what it changes."""

    def all_tokens(self, step: Step) -> Tensor:
        """The ids of the whole step's tokens, of which `step.tokens` may be a part."""
        return step.tokens

    def own_rows(self, rows: Tensor) -> Tensor:
        """From a row for each of the whole step's tokens, to a row for each of this rank's."""
        return rows

    def gather_rows(self, rows: Tensor) -> Tensor:
        """The inverse of `own_rows`."""
        return rows

    def open_cache(self, pages: Tensor) -> Tensor:
        """The cache that the step's slots and page table refer to, given a layer's own."""
        return pages

    def commit_cache(self, cache: Tensor, pages: Tensor, step: Step) -> None:
        """Call this once this rank's new tokens are in the opened `cache`, and before attending to it."""

    def gqa_attention(self, qkv: Tensor, pages: Tensor, spec: GqaSpec, step: Step) -> Tensor:
        """Write the new keys and values, and attend."""
        return gqa_attention(qkv, pages, spec, step)

    def absorbed_attention(self, q: MlaQueries, cache: Tensor, step: Step, *, scale: float, requests: int) -> Tensor:
        """Latent attention on an opened cache, for the step's first `requests`."""
        return absorbed_attention(q, cache, scale, step, requests, step.chosen)

    def lightning_index(
        self, q: MlaQueries, pages: Tensor, step: Step, *, spec: IndexerSpec, absorbed: Absorbed
    ) -> Tensor:
        """Write the new index keys, and return the slots of each token's top-k that this rank attends to."""
        cache = self.open_cache(pages)
        queries = index_preprocess(q.index_queries, q.index_inputs, cache, spec, step)
        self.commit_cache(cache, pages, step)
        return lightning_index(queries, q.index_inputs, cache, spec, step, absorbed)


WHOLE_CONTEXT = Context()
