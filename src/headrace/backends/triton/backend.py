"""The Triton back end."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import torch
import triton

from headrace import ops
from headrace.backends.base import Backend, Graphs, Work
from headrace.backends.cuda_graphs import CUDA_GRAPH_SIZES, capture_cuda_graphs
from headrace.backends.triton import (
    attention,
    delta_net,
    drafts,
    experts,
    gqa_write,
    indexer,
    joint_norm,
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
from headrace.backends.triton.tiles.tunable import using_choices

KERNELS: ops.KernelTable = {
    "gqa_attention": attention.gqa_attention,
    "gqa_write": gqa_write.gqa_write,
    "gqa_decode_part": attention.gqa_decode_part,
    "qk_mean_squares": joint_norm.qk_mean_squares,
    "joint_qk_norm": joint_norm.joint_qk_norm,
    "gated_delta_net": delta_net.gated_delta_net,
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
    has_tile_tables = True

    @contextmanager
    def activate(self) -> Iterator[None]:
        with super().activate(), using_choices(self.tile_choices):
            yield

    def warm_up(self, dry_run: Work) -> None:
        if self.platform.is_cpu:  # The interpreter compiles nothing.
            return
        is_first_rank = self.place.local_ranks == 1 or not self.device.index
        with compile_only(show_progress=is_first_rank) as compilation, self.wrapping_kernels(compilation.run_op):
            dry_run()

    def environment(self) -> dict[str, str]:
        found = super().environment() | {"triton": triton.__version__, "source": _source_digest()}
        if self.device.type == "cuda":
            found["card"] = torch.cuda.get_device_name(self.device)
            found["cuda"] = str(torch.version.cuda or torch.version.hip)
        return found

    def capture(self, work: Mapping[Hashable, Work]) -> Graphs:
        return capture_cuda_graphs(work, self.place)


def _source_digest() -> str:
    """A hash of the kernels, their tile tables and their references."""
    digest = sha256()
    for folder in (Path(__file__).parent, Path(ops.__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
