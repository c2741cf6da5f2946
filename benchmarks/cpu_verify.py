"""The time of a batch-1 step that verifies three drafts, beside that of a plain decode step."""

import argparse
import statistics
import time
from collections import defaultdict

from headrace import LLM, SamplingParams
from headrace.runner import Runner

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
# Every token here has occurred before, so the drafts are of varied tokens, which choose varied experts.
PROMPT = {"prompt_token_ids": [*range(1000, 1064)] * 2}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    llm = LLM(args.model, speculative_config=DRAFTS, quantization=args.quantization, skip_tokenizer_init=True)
    seconds = defaultdict(list)  # by the tokens in a step
    execute = Runner.execute

    def timed_execute(runner, plan, *rest):
        started = time.perf_counter()
        pending = execute(runner, plan, *rest)
        sample = pending.sample

        def timed_sample(*masks):
            sample(*masks)
            seconds[plan.num_tokens].append(time.perf_counter() - started)

        pending.sample = timed_sample
        return pending

    Runner.execute = timed_execute
    allowed = PROMPT["prompt_token_ids"]
    for seed in range(3):
        # Sampled at random from the prompt's tokens, some steps have drafts and some pause.
        params = SamplingParams(temperature=2, seed=seed, max_tokens=24, ignore_eos=True, allowed_token_ids=allowed)
        llm.generate(PROMPT, params, use_tqdm=False)
    plain, verifying = (1000 * statistics.median(seconds[tokens]) for tokens in (1, 4))
    print(f"{plain:.1f} ms a step, {verifying:.1f} with three drafts, {verifying / plain:.2f}x")
