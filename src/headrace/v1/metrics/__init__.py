"""The paths that vLLM's scripts import from."""
