"""The CPU back end. This package launches kernels; `kernels/` holds them, and only the compiler imports it."""
