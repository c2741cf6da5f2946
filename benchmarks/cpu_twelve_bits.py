"""A bf16 model in 12 bits beside the same in 16, taking turns: its load, and its steps at several sizes."""

import argparse
import os
import random
import time

from headrace import LLM, SamplingParams
from headrace.backends.cpu.twelve_bits import BITS_VARIABLE

STEPS = 12


def seconds(llm, prompts, tokens):
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    started = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - started


def compare(name, engines, *, sequences, prompt_tokens, tokens, rounds):
    best = dict.fromkeys(engines, float("inf"))
    for _ in range(rounds):
        prompts = [random.choices(range(3, 1000), k=prompt_tokens) for _ in range(sequences)]
        for bits, llm in engines.items():
            best[bits] = min(best[bits], seconds(llm, prompts, tokens))
    print(f"{name}: {best[16]:.3f} s in 16 bits, {best[12]:.3f} in 12, {best[16] / best[12]:.3f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    engines = {}
    for bits in (16, 16, 12):  # The first load also pays for the imports.
        os.environ[BITS_VARIABLE] = str(bits)
        started = time.perf_counter()
        engines[bits] = LLM(model, skip_tokenizer_init=True, max_model_len=1024)
        print(f"load in {bits} bits: {time.perf_counter() - started:.2f} s")
    for batch in (1, 6, 16):
        compare(f"decode of {batch}", engines, sequences=batch, prompt_tokens=1, tokens=STEPS, rounds=3)
    compare("prefill", engines, sequences=1, prompt_tokens=240, tokens=1, rounds=3)
