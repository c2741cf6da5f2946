"""Headrace: an LLM inference engine with vLLM's interface."""

import pkgutil
from typing import TYPE_CHECKING

from headrace.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.inputs import PromptType, TextPrompt, TokensPrompt
from headrace.openmp import shorten_openmp_spin
from headrace.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from headrace.async_llm import AsyncLLM
    from headrace.async_llm import AsyncLLM as AsyncLLMEngine
    from headrace.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from headrace.llm import LLM
    from headrace.llm_engine import LLMEngine

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_LOADED_ON_USE = {
    "LLM": "llm:LLM",
    "LLMEngine": "llm_engine:LLMEngine",
    "AsyncLLM": "async_llm:AsyncLLM",
    "AsyncLLMEngine": "async_llm:AsyncLLM",
    "EngineArgs": "engine.arg_utils:EngineArgs",
    "AsyncEngineArgs": "engine.arg_utils:AsyncEngineArgs",
}


def __getattr__(name: str) -> type:
    """Engines load on first use: every vLLM process imports this package, perhaps without their dependencies."""
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    shorten_openmp_spin()
    return pkgutil.resolve_name(f"{__name__}.{_LOADED_ON_USE[name]}")
