"""Between users and the engine: checks requests, and turns text into tokens and back."""
