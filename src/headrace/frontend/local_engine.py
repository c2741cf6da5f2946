"""Starts an engine in the caller's process, for `LLM`, `LLMEngine` and `AsyncLLM`, and checks what they all take."""

import os
import sys
from typing import Any

import msgspec

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.errors import UserError
from headrace.frontend.input_processor import InputProcessor
from headrace.sampling_params import SamplingParams
from headrace.workers.nodes import run_node

_TOKENIZATION_KWARGS = {"truncate_prompt_tokens", "truncation_side"}
_first_process: int | None = None  # the id of the process that started the first engine


def start_engine(config: EngineConfig) -> tuple[Engine, InputProcessor]:
    checkpoint = open_checkpoint(config)
    # This comes first, so that a fault in the small files is found before the weights load.
    input_processor = InputProcessor(checkpoint, checkpoint.context_length)
    engine = Engine(checkpoint)
    input_processor.max_model_len = engine.max_model_len
    return engine, input_processor


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    """Every machine can run the same script, and this returns only on machine 0."""
    global _first_process
    if config.kv_role:
        raise UserError("kv_role is an option of `headrace serve`: the handoff runs over HTTP")
    if config.node_rank:
        run_node(config)
        sys.exit()
    _first_process = _first_process or os.getpid()
    check_not_forked()
    return Checkpoint(config)


def is_forked() -> bool:
    return _first_process != os.getpid()


def check_not_forked() -> None:
    """A fork has none of its parent's threads, and would wait for them for ever."""
    if is_forked():
        raise RuntimeError(
            "an LLM cannot run in a process that was forked after an LLM had been made; "
            'start the process with multiprocessing\'s "spawn" method, and make the LLM there'
        )


def with_tokenization(params: SamplingParams, tokenization_kwargs: dict[str, Any] | None) -> SamplingParams:
    if not tokenization_kwargs:
        return params
    if unknown := tokenization_kwargs.keys() - _TOKENIZATION_KWARGS:
        raise UserError(f"Headrace does not support {', '.join(sorted(unknown))} in tokenization_kwargs")
    return msgspec.structs.replace(params, **tokenization_kwargs)


def refuse_if_set(**arguments: Any) -> None:
    """These arguments of vLLM's ask for features that Headrace lacks, so they may only be empty."""
    for name, value in arguments.items():
        if any(value) if isinstance(value, list) else value:
            raise UserError(f"Headrace does not support {name}")
