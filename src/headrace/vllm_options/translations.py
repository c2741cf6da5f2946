"""Rewrites the options that vLLM has in another form as Headrace's own."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from headrace.errors import UserError
from headrace.vllm_options.checking import checked

Options = dict[str, Any]
DraftMethod = Literal["ngram", "mtp", "deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp"]

# The options that a translation can set, and that have a default of their own.
IMPLIED = (
    "gpu_memory_utilization",
    "master_addr",
    "master_port",
    "nnodes",
    "node_rank",
    "kv_transport",
    "kv_host",
    "kv_pool_size",
)

_OTHER_NAMES = {
    "device_memory_utilization": "gpu_memory_utilization",
    "data_parallel_address": "master_addr",
    "data_parallel_rpc_port": "master_port",
}
_SAFETENSORS_LOADERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")
_DRAFT_METHODS = get_args(DraftMethod)
_TRANSPORTS = {
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "MooncakeConnector": "mooncake",
    "MooncakePullConnector": "mooncake",
}
_DIRECTORY_CONNECTORS = ("ExampleConnector", "SharedStorageConnector")
_CONNECTORS = (*_TRANSPORTS, *_DIRECTORY_CONNECTORS, "MooncakeStoreConnector", "MultiConnector")


class _Connector(Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields of `kv_transfer_config`."""

    kv_connector: str
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_connector_extra_config: dict[str, Any] = {}
    # These are not needed: an instance picks its own port, any two layouts can hand off,
    # and a prompt whose pages do not arrive is computed again.
    engine_id: str | None = None
    kv_port: int | str | None = None
    kv_buffer_device: str | None = None
    kv_buffer_size: float | None = None
    enable_permute_local_kv: bool = False
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"


class _MooncakeFile(Struct):
    """What is read of the file that MOONCAKE_CONFIG_PATH names."""

    master_server_address: str
    global_segment_size: int | str | None = None


def translate(options: Options) -> Options:
    options = dict(options)
    for name, own_name in _OTHER_NAMES.items():
        if name in options:
            _imply(options, name, **{own_name: options.pop(name)})
    _translate_values(options)
    _translate_speculation(options)
    _translate_machines(options)
    if "kv_transfer_config" in options:
        _translate_connector(options, options.pop("kv_transfer_config"))
    return options


def _imply(options: Options, cause: str, **implied: Any) -> None:
    for name, value in implied.items():
        if value is not None and options.setdefault(name, value) != value:
            raise UserError(f"{cause} implies {name}={value}, which is given as {options[name]}")


def _translate_values(options: Options) -> None:
    if options.get("max_model_len") in ("auto", -1):  # The default is already the most that fits.
        del options["max_model_len"]
    if options.get("load_format") in _SAFETENSORS_LOADERS:
        options["load_format"] = "auto"
    if "dtype" in options:
        options["dtype"] = str(options["dtype"]).removeprefix("torch.")
    cache_dtype = options.get("kv_cache_dtype")
    if cache_dtype == "fp8_ds_mla":
        options["kv_cache_dtype"] = "fp8"
    elif cache_dtype in ("bfloat16", "float16"):  # A 16-bit cache has the model's type.
        options["kv_cache_dtype"] = "auto"
        if options.get("dtype") == "auto":
            del options["dtype"]
        elif options.get("dtype") == "half":
            options["dtype"] = "float16"
        _imply(options, "kv_cache_dtype", dtype=cache_dtype)
    if callable(options.get("hf_overrides")):
        raise UserError("hf_overrides must be a dict of config.json's keys, not a function")


def _translate_speculation(options: Options) -> None:
    flags = {"method": options.pop("spec_method", None), "num_speculative_tokens": options.pop("spec_tokens", None)}
    config = options.get("speculative_config", {})
    if not isinstance(config, dict):
        return
    config = dict(config)
    _imply(config, "spec_method or spec_tokens", **flags)
    if config.get("model") in _DRAFT_METHODS:
        config.setdefault("method", config.pop("model"))
    if config.get("model"):
        raise UserError("Headrace has no draft models; speculative_config takes the method ngram or mtp, and no model")
    if config.get("method", "ngram") not in _DRAFT_METHODS:
        raise UserError(f"Headrace does not support the speculative method {config['method']!r}; it has ngram and mtp")
    if config:
        options["speculative_config"] = config


def _translate_machines(options: Options) -> None:
    """vLLM places a machine by the replicas that it holds, and Headrace by its number."""
    count: Any = Annotated[int, Meta(ge=0)]
    replicas = checked(options.get("data_parallel_size", 1), count, "data_parallel_size")
    is_placed = "data_parallel_size_local" in options
    local = checked(options.pop("data_parallel_size_local", replicas), count, "data_parallel_size_local")
    first = checked(options.pop("data_parallel_start_rank", 0), count, "data_parallel_start_rank")
    is_headless = options.pop("headless", False)
    if is_placed or first:
        if not local or replicas % local or first % local:
            raise UserError(
                "every machine holds the same number of replicas, so data_parallel_size_local must divide "
                "data_parallel_size and data_parallel_start_rank"
            )
        if replicas > local:
            _imply(options, "data_parallel_size_local", nnodes=replicas // local)
    if first:
        _imply(options, "data_parallel_start_rank", node_rank=first // local)
        if not is_headless:
            raise UserError("only the first machine takes requests, so data_parallel_start_rank needs headless")
    if is_headless and not options.get("node_rank"):
        raise UserError("the first machine takes the requests, so headless needs node_rank or data_parallel_start_rank")


def _translate_connector(options: Options, config: Any) -> None:
    cause = "kv_transfer_config"
    connector = checked(config, _Connector, cause)
    name = connector.kv_connector
    extra = connector.kv_connector_extra_config
    if name not in _CONNECTORS:
        raise UserError(f"Headrace does not support the connector {name}; it has {', '.join(_CONNECTORS)}")
    if name == "MultiConnector":
        for each in checked(extra.get("connectors"), list, "connectors of MultiConnector"):
            _translate_connector(options, each)
    elif name in _TRANSPORTS:
        _translate_handoff(options, connector)
    elif connector.kv_role != "kv_both":
        raise UserError(f"a pool is both read and written, so {name} needs the kv_role kv_both")
    elif name in _DIRECTORY_CONNECTORS:
        _imply(options, cause, kv_pool=extra.get("shared_storage_path"))
        if "kv_pool" not in options:
            raise UserError(f"{name} needs shared_storage_path in kv_connector_extra_config")
    elif "kv_pool" not in options:
        store = _read_mooncake_file()
        options["kv_pool"] = f"mooncake://{store.master_server_address}"
        if store.global_segment_size is not None:
            options.setdefault("kv_pool_size", store.global_segment_size)


def _translate_handoff(options: Options, connector: _Connector) -> None:
    _imply(options, "kv_transfer_config", kv_transport=_TRANSPORTS[connector.kv_connector])
    if connector.kv_role != "kv_both":
        _imply(options, "kv_transfer_config", kv_role=connector.kv_role)
    options.setdefault("kv_role", "kv_both")
    if host := os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST"):
        options.setdefault("kv_host", host)


def _read_mooncake_file() -> _MooncakeFile:
    path = os.environ.get("MOONCAKE_CONFIG_PATH")
    if not path:
        raise UserError("MooncakeStoreConnector needs MOONCAKE_CONFIG_PATH, or kv_pool=mooncake://HOST:PORT")
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=_MooncakeFile)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"cannot read {path}, which MOONCAKE_CONFIG_PATH names: {error}") from None
