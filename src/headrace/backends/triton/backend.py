"""The Triton back end."""

from collections.abc import Hashable, Mapping

from headrace import ops
from headrace.backends.base import Backend, Graphs, Work
from headrace.backends.cuda_graphs import CUDA_GRAPH_SIZES, capture_cuda_graphs
from headrace.backends.triton import (
    attention,
    drafts,
    experts,
    indexer,
    merge,
    mla_absorbed,
    mla_expanded,
    mla_preprocess,
    norm,
    projection,
    quantized,
    routing,
    sampling,
    step,
    transpose,
)
from headrace.backends.triton.launch import compile_only

KERNELS: ops.KernelTable = {
    "gqa_attention": attention.gqa_attention,
    "gqa_write": attention.gqa_write,
    "gqa_decode_part": attention.gqa_decode_part,
    "rebase_entries": drafts.rebase_entries,
    "propose_ngrams": drafts.propose_ngrams,
    "accept_drafts": drafts.accept_drafts,
    "run_experts": experts.run_experts,
    "index_preprocess": indexer.index_preprocess,
    "lightning_index": indexer.lightning_index,
    "merge_parts": merge.merge_parts,
    "absorbed_attention": mla_absorbed.absorbed_attention,
    "expanded_attention": mla_expanded.expanded_attention,
    "mla_preprocess": mla_preprocess.mla_preprocess,
    "head_linear": mla_preprocess.head_linear,
    "rms_norm": norm.rms_norm,
    "add_rms_norm": norm.add_rms_norm,
    "linear": projection.linear,
    "take_rows": projection.take_rows,
    "quantize": quantized.quantize,
    "route": routing.route,
    "sample": sampling.sample,
    "build_step": step.build_step,
    "transpose_kv_cache_by_block": transpose.transpose_kv_cache_by_block,
}


class TritonBackend(Backend):
    name = "Triton kernels"
    kernels = KERNELS
    graph_sizes = CUDA_GRAPH_SIZES

    def warm_up(self, dry_run: Work) -> None:
        if self.platform.is_cpu:  # The interpreter compiles nothing.
            return
        with compile_only():
            dry_run()

    def capture(self, work: Mapping[Hashable, Work]) -> Graphs:
        return capture_cuda_graphs(work, self.place)
