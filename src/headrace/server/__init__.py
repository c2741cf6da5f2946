"""The OpenAI-compatible server: a front process for HTTP and text, and one child that holds the engine."""
