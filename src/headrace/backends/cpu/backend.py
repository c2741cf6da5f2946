"""The CPU back end."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.base import Backend, GraphSizes
from headrace.backends.cpu import (
    attention,
    delta_net,
    experts,
    gqa,
    indexer,
    joint_norm,
    mla,
    projection,
    quantized,
    sampling,
    step,
    twelve_bits,
)
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.library import DELTA_NET_UNITS, QUANTIZED_UNITS, PendingLibrary
from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.processors import usable_processors
from headrace.backends.cpu.quantized_weights import QuantizedPanels, has_kernel
from headrace.backends.cpu.recording import RecordedSteps
from headrace.backends.cpu.target import Target
from headrace.backends.cpu.weights import PanelMatrix
from headrace.backends.platform import Place, Work
from headrace.ops.dispatch import Op

# Each is named for its op, and takes a launcher before the op's arguments.
_LAUNCHERS: list[Callable] = [
    attention.merge_parts,
    delta_net.gated_delta_net,
    experts.route,
    experts.run_experts,
    gqa.gqa_attention,
    gqa.gqa_decode_part,
    gqa.gqa_write,
    indexer.index_preprocess,
    indexer.lightning_index,
    joint_norm.joint_qk_norm,
    joint_norm.qk_mean_squares,
    mla.absorbed_attention,
    mla.mla_preprocess,
    projection.add_rms_norm,
    projection.head_linear,
    projection.linear,
    projection.rms_norm,
    projection.take_rows,
    quantized.quantize_weights,
    sampling.sample,
    sampling.token_logprobs,
    step.accept_drafts,
    step.build_step,
    step.propose_ngrams,
    step.rebase_entries,
]

# A padding token costs as much as a real one, so the sizes are close together. Past them, Python's share is small.
_RECORDED_SIZES = (*range(1, 33), *range(34, 65, 2), *range(68, 129, 4))


def kernel_table(launcher: Launcher) -> ops.KernelTable:
    return {function.__name__: partial(function, launcher) for function in _LAUNCHERS}


def pack(launcher: Launcher, weight: ops.Matrix, arena: Arena, *, gated: bool) -> ops.Matrix:
    """The weight in the layout of the kernels, or as it is if none would take it."""
    target = launcher.target
    if not weight.shape.numel():
        return weight
    if isinstance(weight, Tensor) and weight.dtype is target.dtype:
        encoder = launcher if twelve_bits.is_wanted(target) else None
        return PanelMatrix.pack(weight, arena, gated=gated, encoder=encoder)
    if isinstance(weight, ops.Quantized) and target.multiplies_integers:
        launcher.require(QUANTIZED_UNITS)
        if weight.values.dtype is ops.FP8:
            weight = quantized.fp8_to_int8(launcher, weight)
        if has_kernel(weight):
            return QuantizedPanels.pack(weight, arena, gated=gated)
    return weight


class CpuBackend(Backend):
    graph_sizes = GraphSizes(requests=_RECORDED_SIZES, tokens=_RECORDED_SIZES[1:], max_prefills=16)
    moves_packed_weights = True  # Their size depends on their values.
    expands_latents = False  # `mla.py` says why.

    def __init__(self, place: Place, target: Target) -> None:
        super().__init__(place, target.dtype)
        processors = usable_processors()
        threads = max(min(self.host_threads, processors) // place.local_ranks, 1)
        if threads < torch.get_num_threads():
            torch.set_num_threads(threads)  # PyTorch does not see a container's quota.
        self.launcher = Launcher(target, PendingLibrary(target, processors), threads)
        self.kernels = kernel_table(self.launcher)
        self.name = f"{target.isa.name} kernels on {threads} {'thread' if threads == 1 else 'threads'}"
        self._weights = Arena()

    def pack_weight(self, weight: ops.Matrix, *, gated: bool = False) -> ops.Matrix:
        return pack(self.launcher, weight, self._weights, gated=gated)

    def new_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return Arena().empty(*shape, dtype=dtype)

    def expect(self, op: Op) -> None:
        if op is ops.gated_delta_net:
            self.launcher.require(DELTA_NET_UNITS)

    def warm_up(self, dry_run: Work) -> None:
        self.launcher.wait_for_libraries()

    def capture(self, work: Mapping[Hashable, Work]) -> RecordedSteps:
        return RecordedSteps(self.launcher, self.kernels, work)

    def close(self) -> None:
        self.launcher.close()
        super().close()
