"""Short names for parallel layouts."""

from support.reference import load

NAMES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
}


def options_of(layout):
    return {NAMES[name]: value for name, value in layout.items()}


def name_of(value):
    """For pytest's ids."""
    return "-".join(f"{k}{v}" for k, v in value.items() if k in NAMES) if isinstance(value, dict) else value


def start(folder, layout, **options):
    """Each replica's cache holds 96 tokens, however many ranks share it."""
    pages = 32 // (layout.get("dcp", 1) * layout.get("pcp", 1))
    small = {"block_size": 3, "max_num_batched_tokens": 23, "num_gpu_blocks_override": pages, "max_model_len": 96}
    return load(folder, **small | options_of(layout) | options)
