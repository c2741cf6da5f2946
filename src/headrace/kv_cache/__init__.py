"""The paged KV cache: what each layer stores, where it lies in memory, and which rank holds it."""
