"""`headrace serve --dry-run`: what a command would start, without its weights and without a socket."""

import json
from typing import Any

import msgspec

from headrace.backends.platform import GIB
from headrace.cache_groups import describe_sizes
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine.core import context_limit
from headrace.parallel_config import ParallelConfig
from headrace.runner.sizing import size_rank
from headrace.server.config import ServerConfig
from headrace.server.model import ServedModel
from headrace.server.site import tls_context
from headrace.vllm_options import read_variables, sort_options, unread_variables

_MIB = 2**20
_PAGE_NAMES = {"full": "pages", "window": "sliding-window pages", "state": "recurrent states"}


def dry_run(engine_options: dict[str, Any], server_config: ServerConfig, gpu_bytes: int | None) -> None:
    """Print the report as far as it gets. What would stop the server raises a UserError here too."""
    config = EngineConfig.from_options(**engine_options)
    kept, needless = sort_options(engine_options, EngineConfig.__struct_fields__)
    _section("Options that carry over", _describe(kept | _changed_fields(server_config)))
    _section("Options that are not needed", [f"{name}: {reason}" for name, reason in needless.items()])
    _section("Variables that are read", read_variables())
    _section("Variables that are not read", unread_variables())

    tls_context(server_config)
    checkpoint = Checkpoint(config)
    layout = ParallelConfig.of(config)
    layout.check(checkpoint.config, config.nnodes, max_len=checkpoint.max_len)
    chat = ServedModel(checkpoint, server_config).describe_chat()
    _section("Model", [checkpoint.architecture, f"layout: {layout}", f"chat: {chat}"])
    _report_memory(checkpoint, layout, gpu_bytes)


def _report_memory(checkpoint: Checkpoint, layout: ParallelConfig, gpu_bytes: int | None) -> None:
    options = checkpoint.options
    rank = size_rank(checkpoint, gpu_bytes)
    _section(
        f"Each rank ({layout.world_size} in all), in {rank.dtype} on a {'CPU' if rank.is_cpu else 'GPU'}",
        [
            f"memory that it may use: {_size(rank.allowed_bytes)}",
            f"weights and buffers: {_size(rank.loaded_bytes)}",
            *(
                f"cache: {_size(rank.cache_bytes[group])} in {size:,} {_PAGE_NAMES[group]}"
                for group, size in rank.group_sizes.items()
            ),
        ],
    )
    tokens = rank.num_pages * layout.context_size * options.block_size
    context = context_limit(options, wanted=rank.max_len, cache_tokens=tokens)
    cache = describe_sizes(rank.group_sizes, page_size=options.block_size, ranks=layout.context_size)
    _section(
        f"Each replica ({layout.dp} in all)",
        [f"cache: {cache}", f"context: {context:,} tokens"],
    )


def _changed_fields(config: ServerConfig) -> dict[str, Any]:
    defaults = msgspec.structs.asdict(ServerConfig())
    changed = {name: value for name, value in msgspec.structs.asdict(config).items() if value != defaults[name]}
    if "api_key" in changed:
        changed["api_key"] = "(hidden)"
    return changed


def _describe(options: dict[str, Any]) -> list[str]:
    return [f"{name} = {json.dumps(value)}" for name, value in options.items()]


def _size(count: int) -> str:
    if count < GIB:
        return f"{count / _MIB:.1f} MiB"
    return f"{count / GIB:.1f} GiB"


def _section(title: str, lines: list[str]) -> None:
    if lines:
        print(f"{title}:", *lines, sep="\n  ", flush=True)
