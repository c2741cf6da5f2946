"""Perplexity under each quantization scheme, against bf16. It needs the `dev` extra, to write the checkpoints.

Each text is scored in one step. A GPU then rounds the activations too, and a CPU does not.
"""

import argparse
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from headrace import LLM, SamplingParams
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig

ROOT = Path(__file__).parent.parent
sys.path[0] = str(ROOT / "tests")
from support import quantized_models  # noqa: E402

TEXTS = [ROOT / "benchmarks/mill.txt", ROOT / "LICENSE"]


def perplexities(model, **options):
    with LLM(model, dtype="bfloat16", max_model_len=4096, max_num_batched_tokens=4096, **options) as llm:
        for text in TEXTS:
            (output,) = llm.generate(text.read_text(), SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
            scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:])
            yield math.exp(-statistics.fmean(entries[token].logprob for token, entries in scored))


def main(model, weights_only):
    baseline, source = list(perplexities(model)), Checkpoint(EngineConfig(model=model)).folder

    def report(name, results):
        cells = (f"{ours:.3f} ({ours / plain - 1:+.1%})" for ours, plain in zip(results, baseline))
        print(name, *cells, sep=" | ", flush=True)

    print("scheme", *(text.name for text in TEXTS), sep=" | ")
    report("bf16", baseline)
    if not weights_only:
        report("quantization=fp8", perplexities(model, quantization="fp8"))
        report("kv_cache_dtype=fp8", perplexities(model, kv_cache_dtype="fp8"))
    for name in weights_only or quantized_models.FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            dequantized = quantized_models.quantize(source, Path(folder), name)
            if weights_only:
                save_file(dequantized, Path(folder, "model.safetensors"))
                shutil.copy(source / "config.json", folder)
            report(name, perplexities(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--weights-only",
        nargs="+",
        choices=quantized_models.FORMATS,
        help="run these formats' dequantized weights in bf16",
    )
    main(**vars(parser.parse_args()))
