"""How ranks are arranged: a mesh of [data, prefill context, tensor], with tensor ranks adjacent."""

from itertools import product
from typing import NamedTuple, Self

from headrace.cache_groups import Group
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.model_config import ModelConfig


def kv_heads_of(config: ModelConfig) -> int:
    """The heads in the KV cache. Latent attention has one."""
    return 1 if config.kv_lora_rank else config.num_key_value_heads


def group_heads_of(config: ModelConfig) -> dict[Group, int]:
    """The heads that each cache group is split by."""
    return {"full": kv_heads_of(config), "window": kv_heads_of(config), "state": config.linear_num_key_heads}


class ParallelConfig(NamedTuple):
    tp: int = 1
    dcp: int = 1  # Adds no ranks: it cuts a tensor group into runs that would hold the same cache.
    pcp: int = 1
    dp: int = 1
    expert_parallel: bool = False

    @classmethod
    def of(cls, options: EngineConfig) -> Self:
        return cls(
            tp=options.tensor_parallel_size,
            dcp=options.decode_context_parallel_size,
            pcp=options.prefill_context_parallel_size,
            dp=options.data_parallel_size,
            expert_parallel=options.enable_expert_parallel,
        )

    @property
    def replica_size(self) -> int:
        return self.tp * self.pcp

    @property
    def world_size(self) -> int:
        return self.replica_size * self.dp

    @property
    def context_size(self) -> int:
        """The ranks that a sequence's pages are dealt out to."""
        return self.dcp * self.pcp

    @property
    def exchanges_between_replicas(self) -> bool:
        """Whether replicas send tokens to each other's experts, and so must take their steps together."""
        return self.expert_parallel and self.dp > 1

    def ranks_per_kv_head(self, kv_heads: int) -> int:
        """The tensor ranks that compute each KV head."""
        return max(self.tp // kv_heads, 1)

    def __str__(self) -> str:
        sizes = {"tensor": self.tp, "decode_context": self.dcp, "prefill_context": self.pcp, "data": self.dp}
        options = [f"{name}_parallel_size={size}" for name, size in sizes.items() if size > 1]
        if self.expert_parallel:
            options.append("enable_expert_parallel=True")
        return ", ".join(options) or "one rank"

    def check(self, config: ModelConfig, nnodes: int, max_len: int) -> None:
        """Refuse a layout that this model cannot take, naming those on as many ranks that it can."""
        world = self.world_size
        if world % nnodes:
            raise UserError(f"the number of ranks, {world}, does not divide over nnodes={nnodes}")
        if problem := self._problem(config, max_len):
            working = "".join(f"\n  {other}" for other in _layouts_of(world) if not other._problem(config, max_len))
            raise UserError(f"this model cannot run with {self}: {problem}. On as many ranks it can with:{working}")

    def _problem(self, config: ModelConfig, max_len: int) -> str | None:
        heads = config.num_attention_heads
        kv_heads = kv_heads_of(config)
        experts = config.num_experts
        if heads % self.tp:
            return f"its {heads} attention heads do not divide by {self.tp}"
        if kv_heads % self.tp and self.tp % kv_heads:
            return f"neither of its {kv_heads} KV heads and {self.tp} tensor ranks divides the other"
        if config.linear_num_key_heads % self.tp:
            return f"its {config.linear_num_key_heads} linear attention key heads do not divide by {self.tp}"
        if self.context_size > 1:
            if any(map(config.is_linear, range(config.num_hidden_layers))):
                return "context parallelism does not support recurrent state, which its linear attention has"
            if config.slides_within(max_len):
                return f"context parallelism does not support its sliding window of {config.window} tokens"
        copies = self.ranks_per_kv_head(kv_heads)
        if copies % self.dcp:
            return f"decode context ranks must divide the number of ranks that hold each KV head, which is {copies}"
        if self.expert_parallel and experts < self.world_size:
            return f"its {experts} experts are too few for expert parallelism"
        return None


def _layouts_of(world_size: int) -> list[ParallelConfig]:
    """The usual ways to arrange this many ranks, with the most tensor ranks first."""
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    layouts = [ParallelConfig(tp=tp, dcp=dcp, dp=world_size // tp) for tp, dcp in product(divisors[::-1], divisors)]
    layouts += [ParallelConfig(tp=tp, pcp=world_size // tp) for tp in divisors[::-1] if tp < world_size]
    return layouts
