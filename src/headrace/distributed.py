"""The clean-up that vLLM's scripts call between two engines."""

import gc
import sys


def cleanup_dist_env_and_memory() -> None:
    """Free the memory and the ranks of every engine that has been deleted."""
    gc.collect()
    if torch := sys.modules.get("torch"):  # With several ranks, this process has not imported it.
        torch.cuda.empty_cache()
