"""How one sequence's decode time and cache grow with its context, for a full, a window and a state layer.

    python benchmarks/context_growth.py

Each model is one narrow layer with random weights, on the GPU if there is one. The benchmark also counts the tokens
that a second chat turn computes again, although the first turn had computed them.
"""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from headrace import EngineArgs, LLMEngine, RequestOutput, SamplingParams

CONTEXTS = [1024, 2048, 4096, 8192, 16_384, 32_768]
DECODE_STEPS = 200
WARM_UP_STEPS = 20
# The tokens of a first turn's prompt and of its answer. The last ends just short of a saved state.
TURNS = [(100, 50), (700, 300), (3000, 1000), (1000, 536)]
NEW_TOKENS = 40  # in the second turn's message
REWRITTEN_TOKENS = 5  # at the end of the first prompt, by a template that drops the answer's reasoning

NARROW = {
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": CONTEXTS[-1] + 1024,
    "torch_dtype": "bfloat16",
}
LAYERS = {
    "full": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": None},
    "window": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 2048},
    "state": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention"],
        "mlp_only_layers": [0],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(NARROW["vocab_size"]), k=count)


def steps(engine: LLMEngine, prompt: list[int], tokens: int) -> Iterator[RequestOutput]:
    """Runs one request, and yields its output after each step that adds a token."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    engine.add_request("only", {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        yield from engine.step()


def held_bytes(engine: LLMEngine) -> int:
    """What running sequences hold. The prefix cache keeps more, and gives that up on demand."""
    (scheduler,) = engine.engine.replicas.schedulers
    page_bytes = engine.engine.ranks.runner.kv_cache.layout.page_bytes
    return sum(scheduler.kv_cache.pools[group].in_use * size for group, size in page_bytes.items())


def measure_decode(engine: LLMEngine, prompt: list[int]) -> tuple[float, int]:
    """The median seconds of a step, and the most bytes held."""
    times = []
    held = []
    for _ in steps(engine, prompt, WARM_UP_STEPS + DECODE_STEPS):
        times.append(time.perf_counter())
        held.append(held_bytes(engine))
    seconds = [later - earlier for earlier, later in pairwise(times)]
    return statistics.median(seconds[WARM_UP_STEPS:]), max(held[WARM_UP_STEPS:])


def recomputed_tokens(engine: LLMEngine, prompt_tokens: int, answer_tokens: int, *, keeps_answer: bool) -> int:
    prompt = random_tokens(prompt_tokens)
    *_, first_turn = steps(engine, prompt, answer_tokens)
    shared = prompt + list(first_turn.outputs[0].token_ids)[:-1]  # The last token was sampled, and never computed.
    if not keeps_answer:
        shared = prompt[:-REWRITTEN_TOKENS]
    (second_turn,) = steps(engine, shared + random_tokens(NEW_TOKENS), 1)
    return len(shared) - second_turn.num_cached_tokens


def report(name: str, engine: LLMEngine) -> None:
    longest = random_tokens(CONTEXTS[-1])  # Each context then finds the one before it in the prefix cache.
    for context in CONTEXTS:
        seconds, held = measure_decode(engine, longest[:context])
        print(f"{name}, {context} tokens: {1000 * seconds:.3f} ms a step, {held / 2**20:.2f} MiB")
    for keeps_answer, template in ((True, "keeps"), (False, "rewrites")):
        counts = [recomputed_tokens(engine, *turn, keeps_answer=keeps_answer) for turn in TURNS]
        print(f"{name}, second turns whose template {template} the answer: {counts} tokens computed again")


def main() -> None:
    random.seed(0)
    for name, layer in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(NARROW | layer))
            engine = LLMEngine.from_engine_args(EngineArgs(folder, load_format="dummy", skip_tokenizer_init=True))
            report(name, engine)
            engine.shutdown()


if __name__ == "__main__":
    main()
