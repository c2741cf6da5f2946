"""Where vLLM's scripts import `LLMEngine` from."""

from headrace import LLMEngine

__all__ = ["LLMEngine"]
