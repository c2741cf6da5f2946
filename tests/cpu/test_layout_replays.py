"""Under each parallel layout a decode step is replayed, with no reference op in it.

One rank runs alone on PyTorch's fake process group. `tests/parallel` checks the replays' results in real processes.
"""

import pytest
import torch.distributed as dist
from support import mtp, tiny_models
from support.layouts import name_of, options_of
from torch.testing._internal.distributed.fake_pg import FakeStore

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig, Speculation
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner

ONE_KV_HEAD = {"num_key_value_heads": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, overrides, layout",
    [
        ("llama3", {}, {"tp": 2}),
        ("granite-moe", {}, {"tp": 2}),
        ("qwen3-moe", ONE_KV_HEAD, {"tp": 2, "dcp": 2, "pcp": 2, "ep": True}),
        ("gpt-oss", {}, {"tp": 2}),
        ("qwen3-next", {}, {"tp": 2, "ep": True}),
        ("deepseek-v2-lite", {}, {"dp": 2, "tp": 2, "ep": True}),
        ("deepseek-v3", {}, {}),
        ("deepseek-v3", {}, {"dp": 2, "ep": True}),
        ("deepseek-v3.2", {}, {"tp": 2, "dcp": 2}),
        ("glm-5", {}, {"dp": 2, "pcp": 2, "ep": True}),
    ],
    ids=name_of,
)
def test_every_decode_step_is_recorded(tmp_path, family, overrides, layout):
    drafts = None
    if family.startswith("deepseek-v3"):
        mtp.save(family, tmp_path)
        drafts = Speculation(method="mtp", num_speculative_tokens=2)
    else:
        tiny_models.save(family, tmp_path, **overrides)
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 16}
    options = EngineConfig(
        model=str(tmp_path),
        device="cpu",
        skip_tokenizer_init=True,
        speculative_config=drafts,
        **sizes,
        **options_of(layout),
    )
    config = ParallelConfig.of(options)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.world_size)
    try:
        runner = Runner(Checkpoint(options), Mesh.connect(config))
        runner.start()
        keys = [key for key in runner.buckets.forward_keys() if not key.shape.prefills]
        assert any(key.drafting for key in keys) == bool(drafts)
        with runner.backend.activate():
            assert [key for key in [*keys, *runner.buckets.sampling_keys()] if not runner.graphs.get(key)] == []
        runner.close()
    finally:
        dist.destroy_process_group()
