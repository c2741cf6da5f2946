"""`headrace bench`'s workloads on vLLM, with the same kind of random weights.

python benchmarks/vllm_peer.py benchmarks/shapes/qwen3-8b
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


class NormalWeights:
    """vLLM's own dummy weights are so small that every token would choose the same experts."""

    def draw_normal_weights(self):
        for name, weight in self.model_runner.get_model().named_parameters():
            if weight.ndim == 1:
                weight.data.fill_(float(not name.endswith("bias")))
            else:
                weight.data.normal_(std=0.02)


if __name__ == "__main__":
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    # By path, so that vLLM's environment needs none of Headrace's dependencies.
    workloads, shape, started = (
        runpy.run_path(str(HERE.parent / "src/headrace/bench.py")),
        sys.argv[1],
        time.perf_counter(),
    )
    import vllm

    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 33_792}
    llm = vllm.LLM(shape, worker_extension_cls="vllm_peer.NormalWeights", **options)
    bench = workloads["Bench"](
        llm, vllm.SamplingParams, json.loads(Path(shape, "config.json").read_text())["vocab_size"]
    )
    bench.seconds([bench.prompt(16)], [1])
    results = {"model": shape, "startup_s": round(time.perf_counter() - started, 1)}
    llm.collective_rpc("draw_normal_weights")
    print(json.dumps(results | {name: round(run(bench), 3) for name, run in workloads["WORKLOADS"].items()}))
