"""What vLLM knows of our attention: a layer for each cache field, their backend, and its metadata builder."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.kv_cache.field import CacheField
from headrace.vllm_plugin.batch import Batch, describe, for_graph


class BatchBuilder(AttentionMetadataBuilder[Batch]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # vLLM marks it abstract.

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        return describe(common_attn_metadata)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Batch:
        return for_graph(common_attn_metadata)


class HeadraceBackend(AttentionBackend):
    """Our layers name it themselves, so it takes no place in vLLM's table of backends."""

    @staticmethod
    def get_name() -> str:
        return "HEADRACE"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("Headrace's attention runs inside its own layers")

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return EngineConfig(model="").block_size

    # Older releases ask for the cache's shape, and newer ones for the layouts that the kernels can read.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return kv_cache_interface.KVCacheLayout.LBHNC, kv_cache_interface.KVCacheLayout.BLHNC


class CacheLayer(nn.Module, AttentionLayerBase):
    """Has vLLM allocate one field. To vLLM every field is a key and a value, each half its width."""

    def __init__(self, field: CacheField) -> None:
        super().__init__()
        if field.width % 2:
            raise UserError(f"inside vLLM a cached head must have an even width, and this model's is {field.width}")
        self._field = field
        self.kv_cache = torch.empty(0)

    @property
    def kv_cache(self) -> Tensor:
        return self._field.pages

    @kv_cache.setter
    def kv_cache(self, pages: Tensor) -> None:
        self._field.pages = pages

    def get_attn_backend(self) -> type[AttentionBackend]:
        return HeadraceBackend

    # Older releases call the first of these two, and newer ones the second.
    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> Any:
        return kv_cache_interface.FullAttentionSpec(**self._sizes(vllm_config))

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        return FullAttentionManager.layer_config(kv_cache_interface.AttentionSpec(**self._sizes(vllm_config)))

    def _sizes(self, vllm_config: VllmConfig) -> dict[str, Any]:
        return {
            "block_size": vllm_config.cache_config.block_size,
            "num_kv_heads": self._field.heads,
            "head_size": self._field.width // 2,
            "dtype": self._field.dtype or vllm_config.model_config.dtype,
        }
