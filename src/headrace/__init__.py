"""Headrace: an LLM inference engine with vLLM's interface."""

from headrace.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.llm import LLM
from headrace.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]
