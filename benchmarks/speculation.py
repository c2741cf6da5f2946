"""Batch-1 decode with n-gram drafts beside without, on quoting, editing and open-ended chat."""

import argparse
import statistics
import time

from headrace import LLM, SamplingParams

PASSAGE = (
    "The mill stood where the valley narrowed. Each morning the miller lifted the gate, and water left the pond, "
    "ran along the headrace and fell on the wheel. The wheel turned a shaft, the shaft turned the stones, and by "
    "noon the floor was white with flour. In dry summers the pond sank, the wheel slowed, and the farmers had to "
    "cart their grain to the windmill on the ridge, where the price was higher and the flour was coarse."
)
TASKS = {
    "quote": f"Repeat the following passage exactly, word for word.\n\n{PASSAGE}",
    "edit": f"Rewrite this passage with 'baker' in place of 'miller', changing nothing else.\n\n{PASSAGE}",
    "chat": "Explain to a child why the seasons change.",
}


def decode_ms(llm, task):
    """Milliseconds a token, less the time to the first."""

    def run(max_tokens):
        started, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=max_tokens)
        (output,) = llm.chat([{"role": "user", "content": task}], params, use_tqdm=False)
        return time.perf_counter() - started, len(output.outputs[0].token_ids)

    (whole, tokens), (first, _) = run(100), run(1)
    return 1000 * (whole - first) / (tokens - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", type=int, default=5)
    args = parser.parse_args()
    configs = None, {"method": "ngram", "num_speculative_tokens": args.drafts}
    engines = [LLM(args.model, speculative_config=config, gpu_memory_utilization=0.45) for config in configs]
    for name, task in TASKS.items():
        turns = [[decode_ms(llm, task) for llm in engines] for _ in range(6)][1:]
        plain, drafted = map(statistics.median, zip(*turns))
        print(f"{name}: {plain:.2f} ms a token, {drafted:.2f} with drafts, {plain / drafted:.2f}x")
