"""The model that vLLM runs: a `Decoder`, on vLLM's cache and process groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from headrace import ops
from headrace.backends import Place, create_backend
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.messages import Plan
from headrace.models import load_model
from headrace.parallel import Group, Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner.profile import heaviest_plans
from headrace.vllm_plugin.attention import CacheLayer
from headrace.vllm_plugin.batch import Batch
from headrace.vllm_plugin.options import engine_options

_LAYER_NAME = "headrace.cache.{}"  # vLLM orders layers by the one number in their names.


@dataclass(frozen=True, eq=False)
class TensorGroup(Group):
    def all_reduce(self, x: Tensor) -> Tensor:
        """vLLM's own, which is made for its graphs and is quicker than NCCL's on small tensors."""
        return tensor_model_parallel_all_reduce(x)


class HeadraceForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        options, model, ranks = engine_options(vllm_config), vllm_config.model_config, get_tp_group()
        checkpoint, layout, device = Checkpoint(options), ParallelConfig.of(options), vllm_config.device_config.device
        layout.check(checkpoint.config, nnodes=1)
        group = TensorGroup(ranks.rank_in_group, ranks.world_size, ranks.device_group)
        mesh = Mesh(layout, world=group, replica=group, tp=group)
        self._vllm_config, self._hidden_size = vllm_config, checkpoint.config.hidden_size
        self._dtype, self._device = model.dtype, device
        self._backend = create_backend(Place(device, ranks.world_size), model.dtype)
        self._rehearsed_tokens = 0
        self._expects_weights = options.load_format != "dummy"
        # vLLM has changed PyTorch's defaults, and RoPE's frequencies must not be worked out in 16 bits.
        with torch.device("cpu"), set_default_torch_dtype(torch.float32), ops.using_kernels(self._backend.kernels):
            self._decoder = load_model(checkpoint, self._backend, max_len=model.max_model_len, mesh=mesh)
        self.caches = nn.ModuleList(CacheLayer(field) for field in self._decoder.cache_fields)
        for index, layer in enumerate(self.caches):
            vllm_config.compilation_config.static_forward_context[_LAYER_NAME.format(index)] = layer

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The layers have read their own shares as they were built, so vLLM's lazy reader is never started."""
        if not self._expects_weights:
            raise UserError("inside vLLM, Headrace does not support reloading weights")
        self._expects_weights = False

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        with ops.using_kernels(self._backend.kernels):
            return self._decoder.vocabulary.embed(input_ids, self._decoder.multipliers.embedding)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        """[tokens, hidden], before the final norm."""
        metadata = get_forward_context().attn_metadata
        with ops.using_kernels(self._backend.kernels):
            if metadata is None:
                if len(input_ids) >= self._rehearsed_tokens:  # Smaller passes only warm up graphs.
                    self._rehearse(len(input_ids))
                return input_ids.new_zeros(len(input_ids), self._hidden_size, dtype=self._dtype)
            batch: Batch = metadata[_LAYER_NAME.format(0)]  # All layers have full attention, so they share pages.
            return batch.in_callers_order(self._decoder(batch.step(input_ids, positions)), len(input_ids))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with ops.using_kernels(self._backend.kernels):
            return self._decoder.logits(hidden_states)

    def _rehearse(self, tokens: int) -> None:
        """vLLM sizes its cache by a pass without metadata, which must take as much memory as any real step."""
        config, fields = self._vllm_config, self._decoder.cache_fields
        page_size, max_len = config.cache_config.block_size, config.model_config.max_model_len
        caches = [field.pages for field in fields]
        for field in fields:  # With vLLM's strides, so that the kernels compiled now are the ones that serve.
            shape = 1, field.heads, page_size, field.width
            field.pages = torch.zeros(shape, dtype=field.dtype or self._dtype, device=self._device)
        for plan in heaviest_plans(
            tokens, max_seqs=config.scheduler_config.max_num_seqs, max_len=max_len, page_size=page_size
        ):
            self._decoder(_on_one_page(plan, page_size, max_len, self._device))
        for field, pages in zip(fields, caches):
            field.pages = pages
        self._rehearsed_tokens = tokens


def _on_one_page(plan: Plan, page_size: int, max_len: int, device: torch.device) -> ops.Step:
    spans = [range(start, start + count) for start, count in zip(plan.starts, plan.counts)]
    positions, query_starts, lengths = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in (
            [at for span in spans for at in span],
            [0, *accumulate(plan.counts)],
            [span.stop for span in spans],
        )
    )
    shape = ops.StepShape(plan.num_tokens, plan.num_decodes, len(spans) - plan.num_decodes)
    page_table = lengths.new_zeros(len(spans), -(-max_len // page_size))
    batch = Batch(shape, plan.starts, plan.counts, positions % page_size, query_starts, lengths, page_table)
    return batch.step(torch.zeros_like(positions), positions)
