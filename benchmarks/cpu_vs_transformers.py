"""Tokens per second on a CPU, beside transformers' `generate`, each with its default settings."""

import argparse
import statistics
import time

import torch
import transformers

from headrace import LLM, SamplingParams

NEW_TOKENS = 128


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def compare(llm, peer, batch):
    def prompts():
        return torch.randint(100, 40_000, (batch, 32))

    def ours():
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        llm.generate([{"prompt_token_ids": ids} for ids in prompts().tolist()], params, use_tqdm=False)

    def theirs():
        ids, length = prompts(), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **length)

    # In turns, so that a noisy moment falls on both. The first turn warms up.
    turns = [(seconds(ours), seconds(theirs)) for _ in range(4)][1:]
    rate, peer_rate = (batch * NEW_TOKENS / statistics.median(times) for times in zip(*turns))
    print(f"batch {batch}: Headrace {rate:.0f}, transformers {peer_rate:.0f} tokens/s, {rate / peer_rate:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    llm, peer = LLM(model, device="cpu"), transformers.AutoModelForCausalLM.from_pretrained(model)
    for batch in (1, 16):
        compare(llm, peer, batch)
