"""Every option of `vllm serve` and of vLLM's `LLM`, with what becomes of it here.

An option is needless only if leaving it out changes no answer beyond rounding, and lifts no restriction.
"""

from dataclasses import dataclass
from typing import Any, Literal

Takes = Literal["nothing", "value", "values"]  # what follows the flag


@dataclass(frozen=True)
class Supported:
    """A field of `EngineConfig` or `ServerConfig` has this name."""

    needless_offline: bool = False  # Only the server has the field, and `LLM` does without.


@dataclass(frozen=True)
class Translated:
    """Supported, by `translations.py`, which sets other options from it."""

    takes: Takes = "value"


@dataclass(frozen=True)
class Needless:
    """Accepted with any value, and named once in the log."""

    reason: str
    takes: Takes


@dataclass(frozen=True)
class Missing:
    """Refused, unless it is switched off or has a value that asks for what Headrace does anyway."""

    reason: str  # and the nearest thing
    harmless: tuple[Any, ...] = ()


Entry = Supported | Translated | Needless | Missing


def _each(names: str, entry: Entry) -> list[tuple[str, Entry]]:
    return [(name, entry) for name in names.split()]


def _needless(reason: str, *, switches: str = "", values: str = "", lists: str = "") -> list[tuple[str, Entry]]:
    return [
        *_each(switches, Needless(reason, "nothing")),
        *_each(values, Needless(reason, "value")),
        *_each(lists, Needless(reason, "values")),
    ]


def _missing(reason: str, names: str = "", **harmless: tuple[Any, ...]) -> list[tuple[str, Entry]]:
    with_values = [(name, Missing(reason, values)) for name, values in harmless.items()]
    return [*_each(names, Missing(reason)), *with_values]


ROWS = [
    # Supported
    *_each(
        """model revision tokenizer tokenizer_revision download_dir hf_overrides dtype quantization kv_cache_dtype
        load_format skip_tokenizer_init enforce_eager max_model_len max_num_seqs max_num_batched_tokens block_size
        gpu_memory_utilization num_gpu_blocks_override enable_prefix_caching scheduling_policy seed
        generation_config override_generation_config max_logprobs speculative_config
        enable_sleep_mode chat_template default_chat_template_kwargs
        tensor_parallel_size data_parallel_size enable_expert_parallel decode_context_parallel_size
        prefill_context_parallel_size nnodes node_rank master_addr master_port""",
        Supported(),
    ),
    *_each(
        """host port api_key allowed_origins root_path ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers
        tool_call_parser enable_auto_tool_choice
        disable_uvicorn_access_log disable_access_log_for_endpoints uvicorn_log_level""",
        Supported(),
    ),
    *_each(
        "served_model_name shutdown_timeout reasoning_parser disable_log_stats enable_log_requests",
        Supported(needless_offline=True),
    ),
    *_each("config disable_log_requests", Supported()),  # The command line reads these itself.
    *_each(
        """kv_transfer_config spec_method spec_tokens device_memory_utilization
        data_parallel_size_local data_parallel_start_rank data_parallel_address data_parallel_rpc_port""",
        Translated(),
    ),
    *_each("headless", Translated("nothing")),
    # Needless
    *_needless("a checkpoint's code never runs", switches="trust_remote_code", values="code_revision"),
    *_needless(
        "Headrace chooses its own kernels",
        switches="""enable_flashinfer_autotune disable_cascade_attn enable_bf16x3_router_gemm monokernel
        use_fp64_gumbel allow_deprecated_quantization""",
        values="""attention_backend attention_config moe_backend linear_backend kernel_config ir_op_priority
        sparse_indexer_topk_backend override_attention_dtype performance_mode""",
    ),
    *_needless(
        "there is no torch.compile, and graphs have fixed sizes; enforce_eager turns them off",
        switches="jit_monitor_verbose",
        values="""compilation_config optimization_level max_cudagraph_capture_size max_seq_len_to_capture
        jit_monitor_mode""",
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    *_needless(
        "the scheduler always chunks prefills, plans ahead, and lets short prompts pass long ones",
        switches="""enable_chunked_prefill async_scheduling scheduler_reserve_full_isl enable_prefill_hold
        long_prefill_token_threshold_adaptive""",
        values="""async_scheduling_depth num_scheduler_steps max_num_partial_prefills max_long_partial_prefills
        long_prefill_token_threshold max_num_scheduled_tokens prefill_schedule_interval watermark
        prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold
        max_num_inflight_kv_loads max_async_kv_loads_per_step stream_interval""",
    ),
    *_needless(
        "Headrace lays out the cache itself, and a preempted sequence is computed again",
        switches="disable_hybrid_kv_cache_manager enable_extensible_kv_cache enable_cumem_allocator",
        values="swap_space prefix_match_unit prefix_caching_hash_algo kv_offloading_backend",
    ),
    *_needless(
        "ranks have one way to communicate and to place experts",
        switches="""disable_custom_all_reduce disable_nccl_for_dp_synchronization dcp_q_replicate enable_dbo
        enable_batch_sharded_sampling enable_eplb enable_ep_weight_filter enable_shm_tensor_arena""",
        values="""all2all_backend dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        dp_sync_interval ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        eplb_config expert_placement_strategy pp_microbatch_min_tokens""",
    ),
    *_needless(
        "one supervisor watches every rank, with the limits rank_timeout and engine_timeout",
        values="""distributed_timeout_seconds cpu_distributed_timeout_seconds all2all_timeout_seconds watchdog_config
        data_parallel_coordinator_startup_timeout_seconds data_parallel_supervisor_port
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold""",
    ),
    *_needless(
        "each rank reads its own part of the safetensors files, in one way",
        switches="use_tqdm_on_load release_weight_page_cache shuffle_safetensors_files",
        values="""safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        max_parallel_loading_workers model_loader_extra_config pt_load_map_location""",
        lists="ignore_patterns",
    ),
    *_needless(
        "every supported model takes text alone",
        switches="""language_model_only interleave_mm_strings skip_mm_profiling disable_chunked_mm_input
        enable_mm_processor_stats mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap
        trust_request_mm_kwargs""",
        values="""limit_mm_per_prompt allowed_local_media_path media_io_kwargs mm_processor_kwargs
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode mm_encoder_attn_backend
        mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin mm_tensor_ipc mm_tensor_refs_config mm_ipc_gpu_memory_gb
        video_pruning_rate video_pruning_method encoder_cache_size""",
        lists="allowed_media_domains",
    ),
    *_needless(
        "recurrent states are kept in float32, and Headrace chooses their kernels and the points where they are saved",
        switches="enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm",
        values="""mamba_config mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size mamba_cache_mode mamba_backend
        mamba_prefill_backend mamba_cache_philox_rounds mamba_ssu_algorithm replayssm_buffer_len
        prefix_cache_retention_interval gdn_prefill_backend""",
    ),
    *_needless(
        "it is for a kind of model that Headrace does not load",
        switches="""kv_sharing_fast_prefill swa_bounded_replay enable_hc_sp cohere_is_reasoning_model
        enable_flash_late_interaction""",
        values="kda_prefill_backend kda_decode_backend engram_config diffusion_config cohere_format",
    ),
    *_needless(
        "it only tunes LoRA, which is off",
        switches="""fully_sharded_loras enable_tower_connector_lora specialize_active_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras enable_lora_embedding_modules""",
        values="""max_loras max_lora_rank max_cpu_loras lora_dtype max_expert_lora_rank max_lora_cls_labels
        lora_split_k_reduction""",
        lists="lora_target_modules",
    ),
    *_needless(
        "it only tunes offloading, which is off",
        values="offload_backend offload_num_in_group offload_prefetch_step",
        lists="cpu_offload_params offload_params",
    ),
    *_needless(
        "one process takes the requests, and serves no pages of documentation",
        switches="disable_fastapi_docs enable_offline_docs disable_frontend_multiprocessing",
        values="api_server_count renderer_num_workers endpoint_plugin_stop_timeout",
    ),
    *_needless(
        "it is always on",
        switches="enable_prompt_tokens_details enable_request_id_headers enable_reasoning",
    ),
    *_needless("structured output always uses llguidance", values="guided_decoding_backend"),
    *_needless(
        "the log has one format, and never holds a request's text",
        switches="""enable_log_deltas log_error_stack aggregate_engine_logging enable_logging_iteration_details
        enable_layerwise_nvtx_tracing cudagraph_metrics""",
        values="max_log_len show_hidden_metrics_for_version kv_cache_metrics_sample",
    ),
    # Missing
    *_missing(
        "there is no LoRA; merge the adapter into its base model",
        "enable_lora lora_modules default_mm_loras",
    ),
    *_missing(
        "there is no pipeline parallelism; span machines with nnodes and tensor_parallel_size or data_parallel_size",
        pipeline_parallel_size=(1,),
    ),
    *_missing(
        "Headrace starts its own processes, without Ray; span machines with nnodes, node_rank and master_addr",
        "ray_workers_use_nsight",
        distributed_executor_backend=("mp", "uni"),
        data_parallel_backend=("mp",),
    ),
    *_missing(
        "a group of ranks has one server; run separate servers behind `headrace route`",
        """data_parallel_rank data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
        headless_client_handshake_address""",
    ),
    *_missing(
        "a group keeps its size, and stops if a rank fails; run separate servers behind `headrace route`",
        "enable_elastic_ep elastic_ep_max_dp_size enable_fault_tolerance fault_tolerance_config",
    ),
    *_missing("ranks take the visible GPUs in order; set CUDA_VISIBLE_DEVICES", "device_ids"),
    *_missing("ranks are not pinned; start Headrace under numactl", "numa_bind numa_bind_nodes numa_bind_cpus"),
    *_missing(
        "weights stay on the device; use quantization or tensor_parallel_size to make them fit",
        cpu_offload_gb=(0,),
        offload_group_size=(0,),
    ),
    *_missing("pages are not offloaded; kv_pool keeps prefixes in a directory or in Mooncake", "kv_offloading_size"),
    *_missing("the cache is sized by gpu_memory_utilization or num_gpu_blocks_override", "kv_cache_memory_bytes"),
    *_missing(
        "an FP8 cache covers every layer, with a scale for each token; see kv_cache_dtype",
        "kv_cache_dtype_skip_layers calculate_kv_scales",
    ),
    *_missing("no cache events are published; `headrace route` balances by prefix without them", "kv_events_config"),
    *_missing("drafts come from ngram or mtp, and there are no draft models; see speculative_config", "spec_model"),
    *_missing("formats come from the checkpoint, or from quantization", "quantization_config"),
    *_missing("set max_model_len to the window's size", "disable_sliding_window"),
    *_missing(
        "Headrace only generates text from text or token ids; keep vLLM for this",
        """pooler_config enable_prompt_embeds enable_mm_embeds mm_encoder_only ec_transfer_config ec_events_config
        ec_manager_config""",
        runner=("auto", "generate"),
        task=("auto", "generate"),
        convert=("auto", "none"),
    ),
    *_missing(
        "config.json and the weights come from the model's folder; hf_overrides changes the config's keys",
        "hf_config_path model_weights model_share_config rope_scaling rope_theta",
        config_format=("auto", "hf"),
    ),
    *_missing(
        "the tokenizer is chosen by the files in its folder; tokenizer names another folder",
        tokenizer_mode=("auto", "hf", "slow", "mistral", "deepseek_v32"),
    ),
    *_missing("set HF_TOKEN in the environment", hf_token=(True,)),
    *_missing(
        "Headrace loads no plugins or classes of yours; its plugin for vLLM keeps vLLM's extension points",
        """model_class_overrides worker_extension_cls scheduler_cls io_processor_plugin tool_parser_plugin
        reasoning_parser_plugin additional_config""",
        model_impl=("auto", "vllm"),
        worker_cls=("auto",),
    ),
    *_missing(
        "logits are changed only by a request's logit_bias, allowed_token_ids, bad_words and structured_outputs",
        "logits_processors masked_token_ids watermark_config enable_trace_replay",
    ),
    *_missing("logprobs are those of the raw logits", logprobs_mode=("raw_logprobs",)),
    *_missing(
        "outputs hold only tokens, text and logprobs",
        "enable_return_routed_experts return_sampling_mask aux_output_config",
    ),
    *_missing(
        "structured output always uses llguidance, after any reasoning; see reasoning_parser",
        structured_outputs_config=tuple({"backend": name} for name in ("auto", "guidance", "xgrammar", "outlines")),
    ),
    *_missing(
        "reasoning is read in the model's own markup; default_chat_template_kwargs can switch it",
        "reasoning_config reasoning_effort_map",
        anthropic_disabled_thinking_effort=("auto",),
    ),
    *_missing("set VLLM_LOGGING_LEVEL in the environment", log_level=("info", "INFO")),
    *_missing("templates get each message's content as a string", chat_template_content_format=("auto", "string")),
    *_missing("give chat_template, or default_chat_template_kwargs", "chat_template_config"),
    *_missing("requests cannot supply a template; start the server with chat_template", "trust_request_chat_template"),
    *_missing(
        "each request decides this for itself, in its own fields",
        """return_tokens_as_token_ids enable_force_include_usage enable_prompt_token_ids tool_strict_level
        exclude_tools_when_tool_choice_none""",
    ),
    *_missing("replies have the role assistant", response_role=("assistant",)),
    *_missing("replies have no system_fingerprint; see /version", "fingerprint_value", fingerprint_mode=("none",)),
    *_missing("the server runs no tools; clients run the calls that it returns", "tool_server"),
    *_missing("the server lacks vLLM's token routes; /v1/completions takes token ids", "tokens_only enable_scale_out"),
    *_missing("the server has /tokenize and /detokenize, and no more", "enable_tokenizer_info_endpoint"),
    *_missing("the server speaks HTTP over TCP; see host and port", "uds grpc grpc_port"),
    *_missing("certificates are read at start; restart the server, or end TLS at a proxy", "enable_ssl_refresh"),
    *_missing(
        "allowed_origins and api_key decide who may call; put a proxy in front for more",
        "middleware allow_credentials h11_max_incomplete_event_size h11_max_header_count",
        allowed_methods=(["*"],),
        allowed_headers=(["*"],),
    ),
    *_missing("streams carry no keep-alive comments; raise the proxy's timeout", sse_keep_alive_interval=(0,)),
    *_missing(
        "the limits are max_num_seqs, max_queued_seqs and max_model_len",
        "max_num_active_seqs max_num_queued_reqs max_num_queued_tokens max_tokenize_tokens",
    ),
    *_missing(
        "the server reports through /metrics and its log, which never holds a request's text",
        """otlp_traces_endpoint collect_detailed_traces kv_cache_metrics enable_mfu_metrics custom_histogram_buckets
        enable_per_request_metrics enable_server_load_tracking enable_log_outputs log_config_file logging_config
        profiler_config""",
        per_request_spec_decode_metrics=("none",),
    ),
    *_missing("`headrace serve --dry-run` lists the variables that are not read", "fail_on_environ_validation"),
    *_missing(
        "sleep and weight updates have no settings; see LLM.sleep and LLM.update_weights",
        """weight_transfer_config sleep_mode_offload_cudagraph sleep_preserve_parameter_names
        enable_nccl_comm_suspend checkpoint_prepare_on_startup""",
        sleep_mode_backend=("cumem",),
    ),
]

OPTIONS: dict[str, Entry] = dict(ROWS)

SHORT_FLAGS = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dp": "data_parallel_size",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "sc": "speculative_config",
    "dc": "diffusion_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "asc": "api_server_count",
    "O": "optimization_level",
}
