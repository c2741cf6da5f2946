"""Where vLLM's scripts import `AsyncLLM` from."""

from headrace import AsyncLLM

__all__ = ["AsyncLLM"]
