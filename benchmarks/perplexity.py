"""KL divergence from bf16, perplexity and size under each quantization scheme, and optionally llama.cpp's too.

The text is scored as by `llama-perplexity --kl-divergence`: in chunks, of which only the second halves count. With
--llama-cpp, every row is scored on llama.cpp's tokens and against its bf16, so Headrace's bf16 row shows how much
of a divergence is only the rounding of activations.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from quantized_sizes import sizes

from headrace import LLM, SamplingParams
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig

ROOT = Path(__file__).parent.parent
TEXT = "\n".join((ROOT / name).read_text() for name in ("benchmarks/mill.txt", "LICENSE"))
CHUNK = 256
FIRST_SCORED = CHUNK // 2  # the first position whose logits count
LEAST_LOGPROB = -16  # llama.cpp leaves less likely tokens out of the divergence.
OPTIONS = {
    "bf16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
}
# llama.cpp's usual Q4_0 has fewer bits in the embedding and the head. The last of these has the size of int4.
LLAMA_TYPES = {
    "Q8_0": ([], "Q8_0"),
    "Q4_0": ([], "Q4_0"),
    "Q4_0, vocabulary in Q8_0": (["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"], "Q4_0"),
}


class Baseline(NamedTuple):
    chunks: torch.Tensor  # [chunks, CHUNK] of token ids
    logprobs: torch.Tensor  # [scored positions, vocabulary]


def headrace_logprobs(model, chunks, **options):
    """The whole distribution at each scored position. No request returns that, so it is taken from the head."""
    limits = {"max_model_len": CHUNK + 1, "max_num_batched_tokens": CHUNK, "max_num_seqs": 1}
    scored = []
    with LLM(model, skip_tokenizer_init=True, enable_prefix_caching=False, **limits, **options) as llm:
        decoder = llm.engine.ranks.runner.model
        compute_logits = decoder.logits
        of_prompt = []

        def record(hidden, out=None):
            logits = compute_logits(hidden, out=out)
            if out is None:  # The sampler's logits go to its own buffer.
                of_prompt.append(logits.to("cpu", torch.float32, copy=True))
            return logits

        with patch.object(decoder, "logits", record):
            for chunk in chunks.tolist():
                params = SamplingParams(max_tokens=1, prompt_logprobs=0)
                llm.generate({"prompt_token_ids": chunk}, params, use_tqdm=False)
                logits = torch.cat(of_prompt)
                assert len(logits) == CHUNK - 1
                scored.append(logits[FIRST_SCORED:].log_softmax(1))
                of_prompt.clear()
    return torch.cat(scored)


def score(logprobs, baseline):
    """The mean KL divergence with its standard error, and the perplexity."""
    terms = baseline.logprobs.exp() * (baseline.logprobs - logprobs)
    divergences = terms.masked_fill_(baseline.logprobs <= LEAST_LOGPROB, 0).sum(1)
    targets = baseline.chunks[:, FIRST_SCORED + 1 :].reshape(-1, 1)
    perplexity = logprobs.gather(1, targets).mean().neg().exp()
    return divergences.mean().item(), divergences.std().item() / len(divergences) ** 0.5, perplexity.item()


def report(name, size, divergence, error, perplexity):
    print(f"| {name} | {size / 1e6:.1f} | {divergence:.5f} ± {error:.5f} | {perplexity:.3f} |", flush=True)


class LlamaCpp:
    def __init__(self, programs, gguf, folder, num_chunks):
        self.programs = programs
        self.gguf = gguf
        self.folder = folder
        self.logits_file = folder / "logits"
        (folder / "text").write_text(TEXT)
        self.scoring = ["-f", folder / "text", "-c", CHUNK, "-b", CHUNK, "--chunks", num_chunks]
        self.scoring += ["-t", torch.get_num_threads(), "--kl-divergence-base", self.logits_file]

    def run(self, program, *arguments):
        command = [str(each) for each in (self.programs / program, *arguments)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        if result.returncode:
            sys.exit(f"{program} failed:\n{result.stdout[-2000:]}")
        return result.stdout

    def baseline(self):
        """Its file has the tokens, and then for each position an fp32 step and floor, and 16-bit logprobs."""
        self.run("llama-perplexity", "-m", self.gguf, *self.scoring)
        with self.logits_file.open("rb") as file:
            assert file.read(8) == b"_logits_"
            chunk, vocabulary, num_chunks = np.fromfile(file, np.int32, 3)
            tokens = np.fromfile(file, np.int32, num_chunks * chunk).reshape(num_chunks, chunk)
            row = [("step", np.float32), ("floor", np.float32), ("codes", np.uint16, vocabulary + vocabulary % 2)]
            rows = np.fromfile(file, row)
        logprobs = rows["codes"][:, :vocabulary] * rows["step"][:, None] + rows["floor"][:, None]
        return Baseline(torch.from_numpy(tokens).long(), torch.from_numpy(logprobs))

    def report_types(self):
        quantized = self.folder / "quantized.gguf"
        for name, (flags, kind) in LLAMA_TYPES.items():
            log = self.run("llama-quantize", *flags, self.gguf, quantized, kind, torch.get_num_threads())
            size = float(re.search(r"quant size\s*=\s*([\d.]+) MiB", log)[1]) * 2**20
            log = self.run("llama-perplexity", "-m", quantized, *self.scoring, "--kl-divergence")
            divergence, error = re.search(r"Mean\s+KLD:\s*(\S+) ±\s*(\S+)", log).groups()
            perplexity = re.search(r"Mean PPL\(Q\)\s*:\s*(\S+)", log)[1]
            report(f"llama.cpp {name}", size, float(divergence), float(error), float(perplexity))


def main(model, schemes, dtype, num_chunks, llama_cpp, gguf, folder):
    tokenizer = Checkpoint(EngineConfig(model=model)).tokenizer
    peer = None
    baseline = None
    if llama_cpp:
        peer = LlamaCpp(llama_cpp, gguf, folder, num_chunks)
        baseline = peer.baseline()
        chunks = baseline.chunks
    else:
        tokens = tokenizer.encode(TEXT)
        chunks = torch.tensor(tokens[: min(len(tokens) // CHUNK, num_chunks) * CHUNK]).view(-1, CHUNK)
    if start := tokenizer.encode(""):  # A model that expects a first token gets it in every chunk.
        chunks[:, 0] = start[0]

    print("| Weights | MB | KL divergence | Perplexity |\n|---|---|---|---|")
    for name in dict.fromkeys(["bf16", *schemes]):
        logprobs = headrace_logprobs(model, chunks, dtype=dtype, **OPTIONS[name])
        if baseline is None:
            baseline = Baseline(chunks, logprobs)
        label = dtype if name == "bf16" and dtype != "bfloat16" else name
        report(f"Headrace {label}", sizes(model, **OPTIONS[name])[0], *score(logprobs, baseline))
    if peer:
        report("llama.cpp bf16", sizes(model)[0], *score(baseline.logprobs, baseline))
        peer.report_types()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", choices=OPTIONS, default=["int8", "int4"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of Headrace's model")
    parser.add_argument("--num-chunks", type=int, default=6, help=f"of {CHUNK} tokens each")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-perplexity and llama-quantize")
    parser.add_argument("--gguf", type=Path, help="the same model in bf16, for llama.cpp")
    arguments = parser.parse_args()
    if bool(arguments.llama_cpp) != bool(arguments.gguf):
        parser.error("--llama-cpp and --gguf go together")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(arguments), folder=Path(scratch))
