"""Sets a model up as a vLLM worker does, with vLLM's own functions, and lays batches out as its runners do.

The official wheels are built for CUDA, so their runners cannot step here; all that touches the plugin can.
"""

from itertools import accumulate

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class TensorsOnTheCpu(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Its parent adapts the configuration to vLLM's CPU runner and kernels, which these wheels lack."""


vllm.platforms.current_platform = TensorsOnTheCpu()  # vLLM's modules read it as they are imported.
torch.accelerator.empty_cache = lambda: None  # It raises without a GPU, so vLLM's CPU worker does the same.

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu import attn_utils

CHOSEN = {"architectures": ["HeadraceForCausalLM"]}
CPU, PAGE, PAGES, MAX_LEN = torch.device("cpu"), 16, 40, 96


def configure(folder, **arguments):
    defaults = {"hf_overrides": CHOSEN, "dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True}
    sizes = {"block_size": PAGE, "num_gpu_blocks_override": PAGES, "max_model_len": MAX_LEN, "max_num_seqs": 8}
    return EngineArgs(model=str(folder), **defaults | sizes | arguments).create_engine_config()


def join_ranks(config, rank, folder):
    size = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(size, rank, f"file://{folder}/rendezvous", rank, "gloo")
        distributed.ensure_model_parallel_initialized(size, 1)


def allocate_cache(config):
    """Returns vLLM's description of the cache, and its attention groups, which hold the builders."""
    layers = config.compilation_config.static_forward_context
    if hasattr(attn_utils, "get_kv_cache_spec"):
        from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

        (cache,) = get_kv_cache_configs(config, [attn_utils.get_kv_cache_spec(config)], [2**30])
        groups, _, sizes = attn_utils.init_attn_backend(cache, config, CPU)
        attn_utils.init_kv_cache([], layers, cache, groups, CPU, "auto", sizes, config)
        return cache, groups
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache

    wanted = attn_utils.get_kv_cache_layer_configs(config)
    layouts = get_supported_kv_cache_layouts([layer.get_attn_backend() for layer in layers.values()])
    resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], wanted.values())
    _, (cache,) = plan_kv_cache(config, [wanted], [2**30], get_global_kv_cache_groups(config, [wanted]))
    groups, _, sizes = attn_utils.init_attn_backend(cache, config, CPU)
    attn_utils.init_kv_cache(layers, cache, CPU, sizes, config, attn_groups=groups[0])
    return cache, groups


def common_metadata(starts, counts, page_table, padding=0, device=CPU):
    """With the positions. `padding` adds requests and tokens, as a graph's replay does."""
    positions = [at for start, count in zip(starts, counts) for at in range(start, start + count)]
    owners = [request for request, count in enumerate(counts) for _ in range(count)]
    slots = [page_table[owner][at // PAGE] * PAGE + at % PAGE for owner, at in zip(owners, positions)]
    offsets = torch.tensor([0, *accumulate(counts + [0] * padding)], dtype=torch.int32)
    lengths = torch.tensor([start + count for start, count in zip(starts, counts)] + [0] * padding, dtype=torch.int32)
    table = torch.tensor(page_table + [[0] * len(page_table[0])] * padding, dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=offsets.to(device, copy=True),
        query_start_loc_cpu=offsets,
        seq_lens=lengths.to(device, copy=True),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=len(slots) + padding,
        max_query_len=max(counts),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.to(device),
        slot_mapping=torch.tensor(slots + [-1] * padding, device=device),
        positions=torch.tensor(positions + [0] * padding, device=device),
    )


class Worker:
    def __init__(self, config, profile=True):
        self.config = config
        with set_current_vllm_config(config):
            self.model = get_model(vllm_config=config)
            if profile:
                self.forward(None, torch.zeros(50, dtype=torch.int32), torch.zeros(50, dtype=torch.int64))
            self.cache, self.groups = allocate_cache(config)
        for layer in config.compilation_config.static_forward_context.values():
            layer.kv_cache.view(torch.uint8).fill_(255)  # NaN, in every type

    def metadata(self, common, for_capture=False):
        return attn_utils.build_attn_metadata(
            self.groups, common.num_reqs, common.num_actual_tokens, common.query_start_loc,
            common.query_start_loc_cpu, common.max_query_len, common.seq_lens, common.max_seq_len,
            [common.block_table_tensor], common.slot_mapping[None], self.cache, common.seq_lens_cpu_upper_bound,
            for_cudagraph_capture=for_capture,
        )  # fmt: skip

    @torch.inference_mode()
    def forward(self, metadata, tokens, positions):
        with set_forward_context(metadata, self.config):
            hidden = self.model(input_ids=tokens, positions=positions, intermediate_tensors=None, inputs_embeds=None)
        assert len(hidden) == len(tokens)
        return self.model.compute_logits(hidden).float().log_softmax(1)

    def step(self, requests, padding=0):
        """Each request is its tokens, where to start and end, and its pages. Returns each one's logprobs."""
        sequences, starts, ends, pages = map(list, zip(*requests))
        counts = [end - start for start, end in zip(starts, ends)]
        common = common_metadata(starts, counts, pages)
        tokens = torch.tensor([t for known, start, end in zip(sequences, starts, ends) for t in known[start:end]])
        # Outside whole graphs vLLM pads the inputs, and not the metadata.
        inputs = (torch.nn.functional.pad(values, (0, padding)) for values in (tokens.int(), common.positions))
        return self.forward(self.metadata(common), *inputs)[: len(tokens)].split(counts)
