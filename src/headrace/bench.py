"""Times an engine through the `LLM` interface that Headrace and vLLM share.

Prompts are random token ids, and decoding is greedy and ignores EOS. This file imports nothing of Headrace,
so that it also runs in vLLM's environment.
"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any


class IncompleteWorkload(ValueError):
    """Some output was shorter than the workload asks."""


class Bench:
    def __init__(self, llm: Any, params_class: Callable[..., Any], vocab_size: int) -> None:
        self._llm = llm
        self._params_class = params_class
        self._vocab_size = vocab_size
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=length)

    def seconds(self, prompts: list[list[int]], lengths: list[int]) -> float:
        params = [self._params_class(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        started = time.perf_counter()
        outputs = self._llm.generate(inputs, params, use_tqdm=False)
        elapsed = time.perf_counter() - started
        if [len(output.outputs[0].token_ids) for output in outputs] != lengths:
            raise IncompleteWorkload("the workload does not fit the context limit, or the model failed on it")
        return elapsed

    def decode_ms(self, batch: int, context: int, steps: int = 256) -> float:
        """Milliseconds a step: a long run less a one-token run, both on cached prompts."""
        run = partial(self.seconds, [self.prompt(context) for _ in range(batch)])
        run([8] * batch)
        runs = [run([steps + 1] * batch) - run([1] * batch) for _ in range(3)]
        return 1000 * statistics.median(runs) / steps

    def first_token_ms(self, cached: int, new: int) -> float:
        prefix = self.prompt(cached)
        runs = [self.seconds([prefix + self.prompt(new)], [1]) for _ in range(6)]
        return 1000 * statistics.median(runs[1:])

    def tokens_per_second(self, requests: int = 256) -> float:
        sizes = random.Random(0)
        prompt_lengths = [sizes.randint(100, 1024) for _ in range(requests)]
        lengths = [sizes.randint(100, 1024) for _ in range(requests)]
        self.seconds([self.prompt(length) for length in prompt_lengths], [4] * requests)
        return sum(lengths) / self.seconds([self.prompt(length) for length in prompt_lengths], lengths)


WORKLOADS: dict[str, Callable[[Bench], float]] = {
    "decode_b1": partial(Bench.decode_ms, batch=1, context=128),
    "decode_b8": partial(Bench.decode_ms, batch=8, context=1024),
    "decode_b64": partial(Bench.decode_ms, batch=64, context=1024, steps=128),
    "decode_b1_32k": partial(Bench.decode_ms, batch=1, context=32_000, steps=128),
    "prefill_512": partial(Bench.first_token_ms, cached=0, new=512),
    "prefill_8k": partial(Bench.first_token_ms, cached=0, new=8192),
    "extend_32k": partial(Bench.first_token_ms, cached=32_000, new=256),
    "throughput": Bench.tokens_per_second,
}
QUICK_WORKLOADS = ["decode_b1", "prefill_512"]  # The others take a CPU many minutes.
