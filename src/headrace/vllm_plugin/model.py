"""The model that vLLM runs: a `Decoder`, on vLLM's cache and process groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from headrace import ops
from headrace.backends import Place, create_backend
from headrace.backends.copies import upload_values
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.messages import Plan
from headrace.models import load_model
from headrace.parallel import Group, Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner.profile import heaviest_plans
from headrace.vllm_plugin.attention import CacheLayer
from headrace.vllm_plugin.batch import Batch
from headrace.vllm_plugin.options import check_model, check_tokenizer_mode, engine_options

_LAYER_NAME = "headrace.cache.{}"  # vLLM orders layers by the one number in their names.


@dataclass(frozen=True, eq=False)
class TensorGroup(Group):
    def all_reduce(self, x: Tensor) -> Tensor:
        """vLLM's own, which is made for its graphs and is quicker than NCCL's on small tensors."""
        return tensor_model_parallel_all_reduce(x)


class HeadraceForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        options = engine_options(vllm_config)
        checkpoint = Checkpoint(options)
        check_model(checkpoint, vllm_config)
        check_tokenizer_mode(checkpoint, vllm_config)
        parallel_config = ParallelConfig.of(options)
        parallel_config.check(checkpoint.config, nnodes=1, max_len=checkpoint.max_len)
        ranks = get_tp_group()
        group = TensorGroup(rank=ranks.rank_in_group, size=ranks.world_size, processes=ranks.device_group)
        mesh = Mesh(parallel_config, world=group, replica=group, tp=group)

        self._vllm_config = vllm_config
        self._hidden_size = checkpoint.config.hidden_size
        self._max_len = vllm_config.model_config.max_model_len
        self._profiled_tokens = 0
        self._expects_weights = options.load_format != "dummy"
        # vLLM has changed PyTorch's defaults, and what loading works out on the host must not follow them.
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):
            # vLLM has divided the machine between its ranks, so this one has its part to itself.
            self._backend = create_backend(Place(vllm_config.device_config.device), vllm_config.model_config.dtype)
            with self._backend.activate():
                self._decoder = load_model(checkpoint, self._backend, max_len=self._max_len, mesh=mesh)
        self.caches = nn.ModuleList(CacheLayer(field) for field in self._decoder.cache_fields)
        for index, layer in enumerate(self.caches):
            vllm_config.compilation_config.static_forward_context[_LAYER_NAME.format(index)] = layer

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The layers have read their own shards as they were built, so vLLM's lazy reader is never started."""
        if not self._expects_weights:
            raise UserError("inside vLLM, Headrace does not support reloading weights")
        self._expects_weights = False

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        with self._backend.activate():
            return self._decoder.vocabulary.embed(input_ids, self._decoder.multipliers.embedding)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        """Every token's hidden state, before the final norm."""
        metadata = get_forward_context().attn_metadata
        tokens = len(input_ids)
        with self._backend.activate():
            if metadata is None:
                if tokens >= self._profiled_tokens:  # Smaller passes only warm up graphs.
                    self._profile_run(tokens)
                return input_ids.new_zeros(tokens, self._hidden_size, dtype=self._backend.dtype)
            batch: Batch = metadata[_LAYER_NAME.format(0)]  # All layers have full attention, so they share pages.
            hidden = self._decoder(batch.step(input_ids, positions))
            return batch.in_callers_order(hidden, tokens)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with self._backend.activate():
            return self._decoder.logits(hidden_states)

    def _profile_run(self, tokens: int) -> None:
        """vLLM sizes its cache by a pass without metadata, which must take as much memory as any real step."""
        page_size = self._vllm_config.cache_config.block_size
        max_seqs = self._vllm_config.scheduler_config.max_num_seqs
        fields = self._decoder.cache_fields
        real_pages = [field.pages for field in fields]
        for field in fields:  # With vLLM's strides, so that the kernels compiled now are the ones that serve.
            shape = (1, field.heads, page_size, field.width)
            field.pages = torch.zeros(shape, dtype=field.dtype or self._backend.dtype, device=self._backend.device)
        for plan in heaviest_plans(tokens, max_seqs=max_seqs, max_len=self._max_len, page_size=page_size):
            self._decoder(self._step_on_one_page(plan, page_size))
        for field, pages in zip(fields, real_pages):
            field.pages = pages
        self._profiled_tokens = tokens

    def _step_on_one_page(self, plan: Plan, page_size: int) -> ops.Step:
        def upload(values: Iterable[int]) -> Tensor:
            return upload_values(list(values), torch.int32, self._backend.device)

        spans = [range(start, start + count) for start, count in zip(plan.starts, plan.counts)]
        positions = upload(chain.from_iterable(spans))
        prefills = len(spans) - plan.num_decodes
        batch = Batch(
            shape=ops.StepShape(tokens=plan.num_tokens, decodes=plan.num_decodes, prefills=prefills),
            starts=plan.starts,
            counts=plan.counts,
            slots=positions % page_size,
            query_starts=upload(accumulate(plan.counts, initial=0)),
            lengths=upload(span.stop for span in spans),
            page_table=positions.new_zeros(len(spans), -(-self._max_len // page_size)),
        )
        return batch.step(torch.zeros_like(positions), positions)
