"""Starts one rank of DeepSeek-V3.2 on tensors without data, and prints what it finds as JSON, a line for each case.

    python -m support.dry_layouts '{"tensor_parallel_size": 8}' ...

The engine's own code loads, profiles, sizes the cache and captures, for an H200. Its tensors are counted, and no
kernel is compiled. The allocator's fragments and the driver's memory are not counted: the margin is for those.
"""

import gc
import json
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from headrace.backends import Place
from headrace.backends.counting import CountedGpu, held_bytes
from headrace.backends.triton.counted import CountedBackend
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.parallel import ExpertExchange, Group, Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner
from headrace.runner.cache_allocation import make_cache_and_graphs
from support.recorded import HostAccess, NoHostAccess

SHAPE = Path(__file__).parents[2] / "benchmarks/shapes/deepseek-v3.2-slice/config.json"
WHOLE_MODEL = {
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
CARD_BYTES = 139 * 2**30  # what an H200 offers to PyTorch, rounded down


class CheckedBackend(CountedBackend):
    def capture(self, work):
        """Run the largest and the smallest graph of each kind. Those between differ only in their numbers."""
        for _, same_kind in groupby(sorted(work, key=lambda key: key.kind), key=lambda key: key.kind):
            keys = list(same_kind)
            for key in {keys[0], keys[-1]}:
                # With data, an exchange by counts would read them on the host.
                with NoHostAccess(), patch.object(ExpertExchange, "_count_tokens", side_effect=HostAccess):
                    work[key]()
        return dict(work)


def measure(options):
    """With `whole`, the model has all its layers and the cache is sized. Otherwise there are only graphs."""
    is_whole = options.pop("whole", False)
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "device": "meta"}
    changes = WHOLE_MODEL
    if not is_whole:
        options["num_gpu_blocks_override"] = 64
        changes = {"num_hidden_layers": 2}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(SHAPE.read_text()) | changes))
        checkpoint = Checkpoint(EngineConfig.from_options(model=folder, **options))
    layout = ParallelConfig.of(checkpoint.options)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.world_size)
    gpu = CountedGpu(Place(torch.device("meta")), CARD_BYTES)
    runner = Runner(checkpoint, Mesh.connect(layout), backend=CheckedBackend(gpu, torch.bfloat16))
    loaded_bytes = held_bytes()
    sublayers = runner.model.sublayers
    runner.model.sublayers = sublayers[:2] + sublayers[-2:]  # Layers reuse each other's workspace.
    make_cache_and_graphs(runner)
    found = {
        "loaded_bytes": loaded_bytes,
        "cache_bytes": runner.cache.nbytes,
        "tokens": len(runner.cache) * runner.rows.page_size * layout.context_size * layout.dp,
        "graphs": len(runner.graphs),
        "drafting_graphs": sum(key.drafting for key in runner.graphs),
    }
    runner.close()
    dist.destroy_process_group()
    return found


def main(*cases):
    gc.collect()
    gc.freeze()  # What has been imported holds no tensor, and need not be searched.
    with patch.object(Group, "gather_counts", lambda group, count, device: [count]):
        for case in cases:
            print(json.dumps(measure(json.loads(case))))


if __name__ == "__main__":
    main(*sys.argv[1:])
