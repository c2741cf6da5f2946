"""Headrace: an LLM inference engine with vLLM's interface."""

from typing import TYPE_CHECKING

from headrace.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.openmp import shorten_openmp_spin
from headrace.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from headrace.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]


def __getattr__(name: str) -> type:
    """`LLM` loads on first use: every vLLM process imports this package, perhaps without the engine's dependencies."""
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    shorten_openmp_spin()
    from headrace.llm import LLM

    return LLM
