"""`AsyncLLM`, `LLMEngine`, and the imports of vLLM's scripts."""

import asyncio
import weakref
from contextlib import aclosing
from dataclasses import asdict, replace

import pytest
from safetensors.torch import load_file
from support.reference import greedy, load

from headrace import LLM, AsyncLLMEngine, LLMEngine, StructuredOutputsParams
from headrace.distributed import cleanup_dist_env_and_memory
from headrace.engine.arg_utils import AsyncEngineArgs, EngineArgs
from headrace.errors import UserError
from headrace.inputs import TextPrompt, TokensPrompt
from headrace.sampling_params import RequestOutputKind
from headrace.utils.argparse_utils import FlexibleArgumentParser
from headrace.v1.engine.async_llm import AsyncLLM
from headrace.v1.metrics.reader import Counter

pytestmark = pytest.mark.slow

OPTIONS = {"dtype": "float32", "device": "cpu", "num_gpu_blocks_override": 32}
PROMPTS = ["one", TextPrompt(prompt="two and more"), TokensPrompt(prompt_token_ids=[20, 30, 40])]
SETTINGS = {"n": 2, "temperature": 1, "seed": 3, "logprobs": 1, "prompt_logprobs": 1}


@pytest.fixture(scope="module")
def expected(chat_model):
    with load(chat_model[0], skip_tokenizer_init=False, **OPTIONS) as llm:
        return llm.generate(PROMPTS, greedy(**SETTINGS), lora_request=None)


@pytest.fixture(scope="module")
def engine(chat_model):
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=chat_model[0], **OPTIONS)) as started:
        yield started


async def collect(stream):
    return [output async for output in stream]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_concurrent_streams_give_what_llm_gives(engine, expected, kind):
    async def main():
        params = greedy(output_kind=kind, **SETTINGS)
        streams = [engine.generate(prompt, params, request_id=str(n)) for n, prompt in enumerate(PROMPTS)]
        return await asyncio.gather(*map(collect, streams))

    for outputs, whole in zip(asyncio.run(main()), expected, strict=True):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
        if kind is not RequestOutputKind.DELTA:
            assert outputs[-1].outputs == whole.outputs
            assert outputs[-1].prompt_logprobs == whole.prompt_logprobs
            continue
        assert [each.prompt_logprobs for each in outputs if each.prompt_logprobs] == [whole.prompt_logprobs]
        for choice in whole.outputs:
            deltas = [delta for output in outputs for delta in output.outputs if delta.index == choice.index]
            assert "".join(delta.text for delta in deltas) == choice.text
            assert [token for delta in deltas for token in delta.token_ids] == choice.token_ids
            assert [entry for delta in deltas for entry in delta.logprobs] == choice.logprobs


def test_an_abort_a_closed_stream_and_a_bad_request_end_only_themselves(engine):
    async def main():
        survivor = asyncio.create_task(collect(engine.generate("a", greedy(30), "survivor")))
        aborted = engine.generate("b", greedy(None), "aborted")
        await anext(aborted)
        with pytest.raises(UserError, match="already has the id"):
            await anext(engine.generate("b", greedy(), "aborted"))
        await engine.abort(["aborted", "unknown"])
        assert (await collect(aborted))[-1].outputs[0].finish_reason == "abort"
        for _ in range(2):  # Its id is free at once.
            async with aclosing(engine.generate("c", greedy(None), "closed")) as closed:
                await anext(closed)
        with pytest.raises(UserError, match="outside the vocabulary"):
            await anext(engine.generate({"prompt_token_ids": [10**6]}, greedy(), "bad"))
        with pytest.raises(UserError):
            await anext(engine.generate("d", greedy(structured_outputs=StructuredOutputsParams(regex="(")), "bad"))
        assert len((await survivor)[-1].outputs[0].token_ids) == 30
        assert await engine.reset_prefix_cache()

    asyncio.run(main())


def test_an_update_comes_between_requests_and_a_request_waits_out_a_sleep(engine, chat_model):
    name = "model.norm.weight"
    norm = load_file(chat_model[0] / "model.safetensors")[name]

    async def tokens(stream):
        return (await collect(stream))[-1].outputs[0].token_ids

    async def main():
        old = await tokens(engine.generate("a", greedy(20), "old"))
        running = engine.generate("a", greedy(20), "running")
        await anext(running)
        _, new = await asyncio.gather(
            engine.update_weights({name: -norm}), tokens(engine.generate("a", greedy(20), "new"))
        )
        assert await tokens(running) == old != new

        endless = engine.generate("a", greedy(None), "endless")
        await anext(endless)
        await engine.sleep()
        assert (await collect(endless))[-1].outputs[0].finish_reason == "abort"
        waiting = asyncio.create_task(tokens(engine.generate("a", greedy(20), "waiting")))
        await engine.wake_up(["weights"])
        await engine.update_weights(chat_model[0])
        assert await engine.is_sleeping() and not waiting.done()
        await engine.wake_up()
        assert await waiting == old

    asyncio.run(main())


@pytest.mark.parametrize("cause", ["shut down", "a kernel failed"])
def test_a_stopped_engine_fails_its_requests_with_the_cause(chat_model, cause):
    def fail():
        raise RuntimeError(cause)

    async def main(engine):
        stream = engine.generate("a", greedy(None), "a")
        await anext(stream)
        if cause == "shut down":
            engine.shutdown()
        else:
            engine._engine.engine.step = fail
        for each in (stream, engine.generate("a", greedy(), "b")):
            with pytest.raises(RuntimeError, match=cause):
                await collect(each)

    with AsyncLLMEngine.from_engine_args(EngineArgs(chat_model[0], **OPTIONS)) as engine:
        asyncio.run(main(engine))


def test_a_script_parses_engine_flags_and_steps_an_engine(chat_model, expected):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(chat_model[0]))
    args = parser.parse_args(
        ["--dtype", "float32", "--device=cpu", "--num_gpu_blocks_override=32", "--trust-remote-code"]
    )
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
    engine.add_request("a", PROMPTS[0], greedy(**SETTINGS))
    assert not engine.reset_prefix_cache()
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    engine.shutdown()
    assert outputs[-1].finished and outputs[-1].outputs == expected[0].outputs
    with LLM(**vars(args)) as llm:
        assert llm.engine.num_pages == 32
        with pytest.raises(UserError, match="lora_request"):
            llm.generate("a", lora_request="an adapter")


def test_engine_args_is_a_dataclass_whose_defaults_contradict_no_option():
    args = EngineArgs(
        "model",
        device_memory_utilization=0.5,
        data_parallel_size=2,
        data_parallel_size_local=1,
        data_parallel_start_rank=1,
        headless=True,
        data_parallel_address="localhost",
        data_parallel_rpc_port=1234,
        kv_transfer_config={"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"},
    )
    config = replace(args, max_num_seqs=3).create_engine_config()
    assert (config.max_num_seqs, config.nnodes, config.master_port, config.seed) == (3, 2, 1234, 0)
    assert asdict(args)["tensor_parallel_size"] == 1


def test_metrics_add_up_over_calls_and_outlast_the_prefix_cache(chat_model):
    drafts = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 1}
    args = EngineArgs(chat_model[0], block_size=4, speculative_config=drafts, **OPTIONS)
    prompt = TokensPrompt(prompt_token_ids=[20] * 9)
    params = greedy(6, logit_bias={20: 100})

    def metrics():
        return {each.name: each.value for each in llm.get_metrics() if isinstance(each, Counter)}

    with LLM(**asdict(args)) as llm:
        for _ in range(2):
            llm.generate(prompt, params)
        accepted = metrics()["vllm:spec_decode_num_accepted_tokens"]
        llm.reset_prefix_cache()
        llm.generate(prompt, params)
        assert metrics()["vllm:spec_decode_num_accepted_tokens"] > accepted > 0
        expected = {"vllm:prompt_tokens": 27, "vllm:generation_tokens": 18, "vllm:prefix_cache_hits": 8}
        assert expected.items() <= metrics().items()


def test_the_clean_up_frees_a_deleted_engine(chat_model):
    llm = LLM(chat_model[0], **OPTIONS)
    cache = weakref.ref(llm.engine.ranks.runner.cache)
    del llm
    cleanup_dist_env_and_memory()
    assert cache() is None
