"""Times each interface and feature, and models and sizes that nothing was tuned to. Then lists the worst gaps.

    python benchmarks/everywhere.py [PART ...]

interfaces  Each interface at each batch size, as a share of `LLM`. All but `LLM` stream.
features    Each feature through each interface that has it, as a share of plain `LLM`.
shapes      Prefill and decode of a dense model, one with experts and one with MLA, in each precision.
prompts     Prefill and decode of ever longer prompts, on two layers of the dense model.
ranks       Tensor and data parallelism over two ranks, beside one rank.

The models are small, with odd widths and dummy weights, so the host's share of a step is larger than with a real model.
The last three parts step an `LLMEngine`, and are given as shares of the limit that `limits.py` counts. A share can pass
100%: integer products outrun the peak of floats, bf16 weights may be stored in 12 bits, and a CPU's caches hold some.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import NamedTuple

from interfaces import FEATURES, INTERFACES, open_interfaces
from limits import Limit
from support import REAL_MODEL

from headrace import EngineArgs, LLMEngine, RequestOutputKind, SamplingParams

SHAPES = Path(__file__).parent / "shapes"
PRECISIONS = {
    "bf16": {"dtype": "bfloat16"},
    "fp16": {"dtype": "float16"},
    "fp32": {"dtype": "float32"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
}
LAYOUTS = {"one rank": {}, "TP 2": {"tensor_parallel_size": 2}, "DP 2": {"data_parallel_size": 2}}
# For long prompts, whose attention takes a CPU many seconds in each layer
SHALLOW = {"num_hidden_layers": 2, "num_attention_heads": 6}
PREFILL_TOKENS = 1000  # in a whole batch. They fit in one step, so no decode starts before the last prompt ends.
WARM_UP_STEPS = 4
FEATURE_BATCH = 24
WORST = 8  # gaps that are listed for each kind of share


class Cell(NamedTuple):
    name: str
    tokens_per_s: float
    shares: dict[str, float]  # by what they are shares of


def time_interfaces(args):
    with open_interfaces(**chat_model(args)) as tokens_per_second:
        for batch in args.batches or (3, 24, 200):
            output_len = args.output_len or min(max(1200 // batch, 16), 200)
            cases = [(interface, "plain") for interface in INTERFACES]
            speeds = take_turns(tokens_per_second, cases, batch=batch, output_len=output_len, turns=args.turns)
            for (interface, _), speed in speeds.items():
                yield Cell(f"{interface}, batch {batch}", speed, {"LLM": speed / speeds["LLM", "plain"]})


def time_features(args):
    cases = [(interface, feature) for feature, interfaces in FEATURES.items() for interface in interfaces]
    output_len = args.output_len or 32
    with open_interfaces(**chat_model(args)) as tokens_per_second:
        for batch in args.batches or (FEATURE_BATCH,):
            speeds = take_turns(tokens_per_second, cases, batch=batch, output_len=output_len, turns=args.turns)
            for (interface, feature), speed in speeds.items():
                name = f"{feature}, {interface}, batch {batch}"
                yield Cell(name, speed, {"plain LLM": speed / speeds["LLM", "plain"]})


def chat_model(args):
    if args.model:
        return {"model": args.model}
    return {"model": str(SHAPES / "odd-dense"), "load_format": "dummy", "tokenizer": REAL_MODEL}


def take_turns(tokens_per_second, cases, *, batch, output_len, turns):
    """Each case's best speed. They take turns, so that a noisy moment falls on all."""
    for interface, feature in cases:
        tokens_per_second(interface, feature=feature, batch=min(batch, FEATURE_BATCH), output_len=WARM_UP_STEPS)
    speeds = dict.fromkeys(cases, 0.0)
    for _ in range(turns):
        for interface, feature in cases:
            speed = tokens_per_second(interface, feature=feature, batch=batch, output_len=output_len)
            speeds[interface, feature] = max(speed, speeds[interface, feature])
    return speeds


def time_shapes(args):
    for shape in args.shapes:
        for precision in args.precisions:
            for cell in time_engine(args, shape, batch_sizes(args), **PRECISIONS[precision]):
                yield cell._replace(name=f"{shape}, {precision}, {cell.name}")


def time_prompts(args):
    sizes = [(1, length) for length in args.lengths]
    yield from time_engine(args, "odd-dense", sizes, hf_overrides=SHALLOW, **PRECISIONS["bf16"])


def time_ranks(args):
    alone = {}
    for layout, options in LAYOUTS.items():
        for cell in time_engine(args, "odd-dense", batch_sizes(args), **options, **PRECISIONS["bf16"]):
            one_rank = alone.setdefault(cell.name, cell.tokens_per_s)
            shares = cell.shares | {"one rank": cell.tokens_per_s / one_rank}
            yield Cell(f"{layout}, {cell.name}", cell.tokens_per_s, shares)


def batch_sizes(args):
    return [(batch, max(PREFILL_TOKENS // batch, 1)) for batch in args.batches or (1, 3, 24, 200)]


def time_engine(args, shape, sizes, **options):
    """Yields a prefill and a decode for each batch size and prompt length."""
    config = json.loads((SHAPES / shape / "config.json").read_text()) | options.get("hf_overrides", {})
    limit = Limit(
        config,
        dtype=options["dtype"],
        quantization=options.get("quantization"),
        gflops=args.gflops,
        gbytes=args.gbytes,
    )
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    engine = LLMEngine.from_engine_args(EngineArgs(str(SHAPES / shape), **options))
    try:
        prefill(engine, *sizes[0])  # warms up
        for batch, length in sizes:
            size = f"{batch} x {length} tokens"
            laps = []
            while sum(laps) < args.seconds:
                laps.append(prefill(engine, batch, length))
            share = limit.prefill_seconds(batch, length) / min(laps)
            yield Cell(f"prefill of {size}", batch * length / min(laps), {"the limit": share})

            tokens, seconds = decode(engine, args.seconds)
            steps = tokens / batch
            share = steps * limit.decode_seconds(batch, context=length + WARM_UP_STEPS + steps / 2) / seconds
            yield Cell(f"decode after {size}", tokens / seconds, {"the limit": share})
    finally:
        engine.shutdown()


def prefill(engine, batch, length):
    """Replace the engine's requests with new ones. Returns the seconds until each has its first token."""
    engine.abort_request(list(engine.requests))
    params = SamplingParams(temperature=0, max_tokens=8000, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    token_ids = range(engine.engine.checkpoint.config.vocab_size)
    prompts = {str(number): random.choices(token_ids, k=length) for number in range(batch)}
    started_at = time.perf_counter()
    for request_id, prompt in prompts.items():
        engine.add_request(request_id, {"prompt_token_ids": prompt}, params)
    waiting = set(prompts)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    return time.perf_counter() - started_at


def decode(engine, least_seconds):
    """Go on with the engine's requests. Returns their new tokens, and the seconds that those took."""
    for _ in range(WARM_UP_STEPS):
        engine.step()
    tokens = 0
    started_at = time.perf_counter()
    while time.perf_counter() - started_at < least_seconds:
        if not engine.has_unfinished_requests():
            raise SystemExit("The requests ended before the time was up.")
        tokens += sum(len(output.outputs[0].token_ids) for output in engine.step())
    return tokens, time.perf_counter() - started_at


def print_worst_gaps(cells):
    shares = {}
    for cell in cells:
        for whole, share in cell.shares.items():
            shares.setdefault(whole, []).append((share, cell.name))
    for whole, named_shares in shares.items():
        print(f"The worst shares of {whole}")
        for share, name in sorted(named_shares)[:WORST]:
            print(f"  {share:4.0%}  {name}")


PARTS = {
    "interfaces": time_interfaces,
    "features": time_features,
    "shapes": time_shapes,
    "prompts": time_prompts,
    "ranks": time_ranks,
}


def main():
    shapes = ["odd-dense", "odd-experts", "odd-mla"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--batches", nargs="+", type=int, help="in place of each part's own")
    chats = parser.add_argument_group("interfaces and features")
    chats.add_argument("--model", help="a real model, in place of the dense one")
    chats.add_argument("--output-len", type=int, help="default: by the batch size")
    chats.add_argument("--turns", type=int, default=2, help="runs of each cell, of which the best counts")
    steps = parser.add_argument_group("shapes, prompts and ranks")
    steps.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    steps.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    steps.add_argument("--lengths", nargs="+", type=int, default=[50, 300, 2000, 9000, 30_000], help="of the prompts")
    steps.add_argument("--seconds", type=float, default=0.8, help="the least time for each cell")
    steps.add_argument("--gflops", type=float, default=205, help="the hardware's peak, in GFLOP/s")
    steps.add_argument("--gbytes", type=float, default=50, help="the memory's peak, in GB/s")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}; choose from {', '.join(PARTS)}")

    cells = []
    for part in args.parts or PARTS:
        print(part)
        for cell in PARTS[part](args):
            shares = ", ".join(f"{share:4.0%} of {whole}" for whole, share in cell.shares.items())
            print(f"  {cell.name:52}{cell.tokens_per_s:9,.1f} tokens/s, {shares}", flush=True)
            cells.append(cell._replace(name=f"{part}: {cell.name}"))
    print_worst_gaps(cells)


if __name__ == "__main__":
    main()
