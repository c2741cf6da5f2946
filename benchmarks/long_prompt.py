"""Time and peak memory of ever longer prompts under default settings, on one narrow MLA layer with random weights."""

import json
import resource
import tempfile
from pathlib import Path

from headrace import LLM, SamplingParams
from headrace.bench import Bench

NARROW = {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "vocab_size": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
}

if __name__ == "__main__":
    config = json.loads((Path(__file__).parent / "shapes/deepseek-v2-lite/config.json").read_text()) | NARROW
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        bench = Bench(LLM(folder, load_format="dummy", skip_tokenizer_init=True), SamplingParams, NARROW["vocab_size"])
    for tokens in (13_107, 131_072):
        seconds = bench.seconds([bench.prompt(tokens)], [1])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{tokens} tokens: {seconds:.1f} s, {peak:.0f} MiB of host memory")
