"""Runs a model in plain vLLM and then with Headrace inside it, on a GPU or in vLLM's CPU build.

It fails unless their logprobs agree under chunked prefill and prefix hits, and it times decoding in both.

    python benchmarks/vllm_end_to_end.py HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/vllm_end_to_end.py benchmarks/shapes/qwen3-30b-a3b --only speed \\
        --options '{"load_format": "dummy"}'
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")

PLUGIN = {"hf_overrides": {"architectures": ["HeadraceForCausalLM"]}}
CHUNK, DECODE_STEPS, BATCHES = 192, 32, (1, 64)


def generate(llm, prompts, tokens, **settings):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **settings)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def score(llm, draw):
    """Each run's tokens, with the logprobs of the likeliest at each of its positions."""
    shared = draw(2 * CHUNK + 9)
    fresh = generate(llm, [shared, draw(70), draw(1), draw(CHUNK + 1)], 8, logprobs=5, prompt_logprobs=5)
    hits = generate(llm, [shared + draw(30), shared[:300] + draw(CHUNK), draw(5), draw(1)], 8, logprobs=5)
    runs = []
    for output in fresh + hits:
        prompt, choice = output.prompt_token_ids, output.outputs[0]
        entries = (output.prompt_logprobs or [None] * len(prompt)) + choice.logprobs
        logprobs = [{token: entry.logprob for token, entry in (top or {}).items()} for top in entries]
        runs.append((prompt + list(choice.token_ids), logprobs))
    return runs, sum(output.num_cached_tokens for output in hits)


def decode_rate(llm, draw, batch):
    """Tokens a second, from the extra time that more tokens take after the same prompts."""

    def seconds(tokens):
        prompts, start = [draw(16) for _ in range(batch)], time.perf_counter()
        generate(llm, prompts, tokens)
        return time.perf_counter() - start

    seconds(DECODE_STEPS)
    return batch * DECODE_STEPS / statistics.median(seconds(8 + DECODE_STEPS) - seconds(8) for _ in range(3))


def run(args, choice):
    from vllm import LLM

    options = {"max_model_len": 512, "max_num_batched_tokens": CHUNK, "max_num_seqs": max(BATCHES)}
    llm = LLM(args.model, **options | {"skip_tokenizer_init": True} | args.options | choice)
    rng, vocabulary = random.Random(0), range(llm.llm_engine.model_config.get_vocab_size())

    def draw(count):
        return rng.choices(vocabulary, k=count)

    try:
        scores = score(llm, draw) if args.only != "speed" else None
        return scores, {batch: decode_rate(llm, draw, batch) for batch in BATCHES if args.only != "logprobs"}
    finally:
        llm.llm_engine.engine_core.shutdown()


def differences(ours, theirs):
    """Up to the first position at which a near tie made the two choose differently."""
    for (tokens, logprobs), (their_tokens, their_logprobs) in zip(ours, theirs, strict=True):
        for token, their_token, top, their_top in zip(tokens, their_tokens, logprobs, their_logprobs, strict=True):
            if top and not top.keys() & their_top.keys():
                yield float("inf")
            yield from (abs(top[shared] - their_top[shared]) for shared in top.keys() & their_top.keys())
            if token != their_token:
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="more of vllm.LLM's arguments, as JSON")
    parser.add_argument("--only", choices=["logprobs", "speed"])
    parser.add_argument("--tolerance", type=float, default=0.1, help="the largest mean difference of logprobs")
    args = parser.parse_args()
    results = []
    for choice in (PLUGIN, {}):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(run, args, choice).result())
    (our_scores, our_rates), (their_scores, their_rates) = results
    for batch, rate in our_rates.items():
        print(f"batch {batch}: {rate:.0f} tokens/s with Headrace, {their_rates[batch]:.0f} without")
    if our_scores:
        gaps, cached = list(differences(our_scores[0], their_scores[0])), our_scores[1]
        print(f"{len(gaps)} logprobs differ by {statistics.fmean(gaps):.2g} on average and {max(gaps):.2g} at most")
        print(f"{cached} prompt tokens came from the prefix cache")
        if not statistics.fmean(gaps) <= args.tolerance:
            raise SystemExit("the logprobs differ")
        if not cached:
            raise SystemExit("no prefix was hit; for an MLA model, vLLM's CPU build needs VLLM_MLA_DISABLE=1")


if __name__ == "__main__":
    main()
