"""Where vLLM's scripts import the outputs' types from."""

from headrace.frontend.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
