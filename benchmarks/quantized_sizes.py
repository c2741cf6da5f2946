"""The bytes of the weights and of a cached token under each scheme, against bf16. It needs no memory for them."""

from pathlib import Path

import torch

from headrace.backends import Backend, Place
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.kv_cache.memory import allocate_cache
from headrace.models import load_model
from headrace.parallel import Mesh

META = Backend(Place(torch.device("meta")), torch.bfloat16)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}


def tensors(value):
    if isinstance(value, torch.Tensor):
        yield value if value._base is None else value._base
    else:
        for part in value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values():
            yield from tensors(part)


def sizes(shape, declared=None, **options):
    checkpoint = Checkpoint(EngineConfig(model=str(shape), load_format="dummy", **options))
    checkpoint.config.quantization_config = declared
    model = load_model(checkpoint, META, max_len=1, mesh=Mesh())
    weights = sum(tensor.nbytes for tensor in set(tensors(model)))
    return weights, allocate_cache(model.cache_fields, META, num_pages=1, page_size=1).nbytes


if __name__ == "__main__":
    print("shape | bf16 weights | int8 | int4 | fp8 | block-scaled FP8 | AWQ | tokens in an FP8 cache")
    for name in "qwen3-8b", "deepseek-v3.2-slice":
        shape = Path(__file__).parent / "shapes" / name
        weights, token = sizes(shape)
        at_load = [sizes(shape, quantization=scheme)[0] for scheme in ("int8", "int4", "fp8")]
        stored = [sizes(shape, declared)[0] for declared in (BLOCKS, AWQ)]
        shares = [f"{size / weights:.1%}" for size in at_load + stored]
        fp8_token = sizes(shape, kv_cache_dtype="fp8")[1]
        print(name, f"{weights / 1e9:.1f} GB", *shares, f"{token / fp8_token:.2f}x", sep=" | ")
