"""The engine's options. `LLM`'s keywords and the command line's flags both come from here."""

import logging
import os
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from headrace.errors import UserError
from headrace.sampling_params import DEFAULT_MAX_LOGPROBS
from headrace.vllm_options import sort_options
from headrace.vllm_options.checking import checked
from headrace.vllm_options.translations import DraftMethod

logger = logging.getLogger(__name__)

MOONCAKE_SCHEME = "mooncake://"
_MOONCAKE_URL = re.compile(rf"{MOONCAKE_SCHEME}[\w.-]+:(?P<port>\d{{1,5}})")
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[KMGT])I?)?B?")
_PREFIXES = {None: 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_MIN_DIRECTORY_BYTES = 2**16

JsonObject = dict[str, Any]
Count = Annotated[int, Meta(ge=1)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Seconds = Annotated[float, Meta(gt=0, le=3600)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# The first three are applied at load. The rest are vLLM's names for what a checkpoint may be.
Quantization = Literal[
    "fp8", "int8", "int4", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4", "gpt_oss_mxfp4",
    "awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin",
]  # fmt: skip
DType = Literal["auto", "bfloat16", "float16", "float32", "half", "float"]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Speculation(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields of `speculative_config`."""

    method: DraftMethod
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=15)]
    # N-gram drafts start after a repeat of the first length, and follow the longest up to the second.
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=16)] = 3
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=16)] = 5
    disable_by_batch_size: Annotated[int, Meta(ge=1, le=256)] = 8  # Larger batches get no drafts.


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    # The model
    model: str
    revision: Annotated[str | None, _help("branch, tag or commit of a hub model")] = None
    download_dir: Annotated[str | None, _help("where hub files are kept (default: the hub's cache)")] = None
    hf_overrides: Annotated[JsonObject | None, _help("keys that replace those of config.json")] = None
    dtype: Annotated[DType, _help("type of the weights and the cache; auto follows the checkpoint")] = "auto"
    quantization: Annotated[
        Quantization | None,
        _help("fp8, int8 and int4 quantize at load (default: as the checkpoint is)"),
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], _help("type of the cache; auto is dtype")] = "auto"
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], _help("dummy draws random weights")] = "auto"

    # Text
    tokenizer: Annotated[str | None, _help("a hub name or a folder (default: the model's)")] = None
    tokenizer_revision: Annotated[str | None, _help("branch, tag or commit of a hub tokenizer")] = None
    chat_template: Annotated[str | None, _help("a Jinja file, or the template itself, in place of the model's")] = None
    default_chat_template_kwargs: Annotated[
        JsonObject | None, _help("the template's variables, where a request does not set them")
    ] = None
    skip_tokenizer_init: Annotated[bool, _help("work on token ids alone")] = False

    # The device
    device: Annotated[str, _help("auto, cpu, cuda or cuda:N")] = "auto"
    kernels: Annotated[Literal["auto", "torch"], _help("torch runs each op's PyTorch reference")] = "auto"
    enforce_eager: Annotated[bool, _help("capture no graphs")] = False
    enable_sleep_mode: Annotated[bool, _help("let `LLM.sleep` give back a GPU's memory")] = False
    self_check: Annotated[
        bool | None, _help("compare kernels with their references on a model's first start (default: on a GPU)")
    ] = None
    tune: Annotated[bool, _help("time the tile candidates and save a table, as `headrace tune` does")] = False

    # Scheduling and the cache
    max_model_len: Annotated[Count | None, _help("most tokens in a prompt and its output together")] = None
    max_num_seqs: Annotated[int, Meta(ge=1, le=4096), _help("most sequences that run at once")] = 256
    max_num_batched_tokens: Annotated[
        Count | None, _help("most tokens in a step (default: 8192 on a GPU, 1024 on a CPU)")
    ] = None
    block_size: Annotated[int, Meta(ge=1, le=1024), _help("tokens in a cache page")] = 64
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1), _help("share of the GPU's memory to use")] = 0.9
    num_gpu_blocks_override: Annotated[Count | None, _help("pages in the cache, on a CPU too")] = None
    enable_prefix_caching: Annotated[bool, _help("reuse the pages of prefixes seen before")] = True
    scheduling_policy: Annotated[Literal["fcfs", "priority"], _help("priority lets requests set one")] = "fcfs"

    # Sampling
    generation_config: Annotated[
        str, _help("where sampling defaults come from: auto for the checkpoint, vllm for none, or a folder")
    ] = "auto"
    override_generation_config: Annotated[JsonObject | None, _help("sampling defaults that replace those")] = None
    max_logprobs: Annotated[
        int, Meta(ge=-1), _help("most logprobs that a request may ask for at a position; -1 for no limit")
    ] = DEFAULT_MAX_LOGPROBS
    seed: Annotated[
        Seed | None, _help("seeds dummy weights and unseeded requests (default: entropy in serve and chat, else 0)")
    ] = None
    speculative_config: Annotated[
        Speculation | None, _help('JSON such as {"method": "ngram", "num_speculative_tokens": 4}; method can be mtp')
    ] = None

    # Parallelism
    tensor_parallel_size: Annotated[Ranks, _help("ranks that split each layer's heads and widths")] = 1
    data_parallel_size: Annotated[Ranks, _help("replicas, each with its own requests and cache")] = 1
    enable_expert_parallel: Annotated[bool, _help("deal whole experts out over all the ranks")] = False
    decode_context_parallel_size: Annotated[Ranks, _help("tensor ranks that split a KV head's pages")] = 1
    prefill_context_parallel_size: Annotated[Ranks, _help("tensor groups that split prompts and pages")] = 1
    nnodes: Annotated[Ranks, _help("machines that the ranks are spread over")] = 1
    node_rank: Annotated[int, Meta(ge=0), _help("this machine's number; 0 takes the requests")] = 0
    master_addr: Annotated[str, _help("the address of machine 0")] = "127.0.0.1"
    master_port: Annotated[int, Meta(ge=1, le=65534), _help("machine 0 listens on this port and the next")] = 29501
    rank_timeout: Annotated[float, Meta(ge=2, le=3600), _help("seconds of silence after which a rank is frozen")] = 30.0

    # The KV pool
    kv_pool: Annotated[str | None, _help("share prefixes through a directory, or mooncake://HOST:PORT")] = None
    kv_pool_size: Annotated[
        int | str, _help("bytes, or a size such as 20G: a directory's limit, or the memory lent to Mooncake")
    ] = "4G"
    kv_pool_timeout: Annotated[Seconds, _help("seconds that the pool may add to a first token")] = 0.5

    # The prefill/decode handoff
    kv_role: Annotated[
        Literal["kv_producer", "kv_consumer", "kv_both"] | None,
        _help("compute prompts for other instances, decode from them, or both"),
    ] = None
    kv_transport: Annotated[Literal["nixl", "mooncake"], _help("what moves a handoff's pages")] = "nixl"
    kv_host: Annotated[str, _help("this instance's address, as the other side of a handoff reaches it")] = "127.0.0.1"
    kv_peers: Annotated[list[str] | None, _help("hosts and networks to hand off with (default: loopback)")] = None
    kv_lease_seconds: Annotated[Seconds, _help("how long a prompt's pages wait for a decode instance")] = 30.0
    kv_handoff_timeout: Annotated[Seconds, _help("seconds without progress after which a prompt is recomputed")] = 5.0

    @property
    def is_kv_producer(self) -> bool:
        return self.kv_role in ("kv_producer", "kv_both")

    @property
    def is_kv_consumer(self) -> bool:
        return self.kv_role in ("kv_consumer", "kv_both")

    @property
    def dummy_weights_seed(self) -> int:
        """Never drawn from entropy: all ranks, and all instances that share pages, need the same weights."""
        return self.seed or 0

    @property
    def pool_bytes(self) -> int:
        size = _SIZE.fullmatch(str(self.kv_pool_size).upper())
        if not size:
            wanted = "bytes, or a size such as 512M or 20G"
            raise UserError(f"kv_pool_size must be {wanted}, not {self.kv_pool_size!r}")
        return int(float(size["number"]) * _PREFIXES[size["prefix"]])

    def __post_init__(self) -> None:
        if self.kv_pool is not None:
            self._check_pool(self.kv_pool)
        if self.node_rank >= self.nnodes:
            raise UserError(f"node_rank ({self.node_rank}) must be below nnodes ({self.nnodes})")

    def _check_pool(self, pool: str) -> None:
        url = _MOONCAKE_URL.fullmatch(pool)
        is_mooncake = url is not None and 0 < int(url["port"]) < 2**16
        is_directory = bool(pool) and "://" not in pool
        if not is_mooncake and not is_directory:
            raise UserError(f"kv_pool must be a directory or {MOONCAKE_SCHEME}HOST:PORT, not {pool!r}")
        size = self.pool_bytes
        if is_directory and size < _MIN_DIRECTORY_BYTES:
            raise UserError(f"a kv_pool_size of {size} bytes is too small; did you mean a size like 20G?")
        if not self.enable_prefix_caching:
            raise UserError("kv_pool needs enable_prefix_caching")

    @classmethod
    def from_options(cls, **options: Any) -> "EngineConfig":
        """Check a user's options, which may be any of vLLM's. None stands for the default, as it does there."""
        kept, needless = sort_options(options, cls.__struct_fields__)
        for name, value in kept.items():
            if isinstance(value, os.PathLike):
                kept[name] = os.fspath(value)
        config = checked(kept, cls)
        if needless:
            logger.warning("These options of vLLM are not needed here: %s", ", ".join(needless))
        return config
