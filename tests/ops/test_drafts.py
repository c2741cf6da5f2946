import pytest
import torch
from support import mtp
from support.reference import greedy, load, poison_cache, tokens_of
from support.steps import DEVICE, Batch

from headrace import SamplingParams, ops
from headrace.messages import DROPPED, Plan, Sampling
from headrace.runner.request_table import pack_batch

WIDTH = 4


@pytest.mark.parametrize("vocab, lengths", [(2, [1, 2, 3, 40]), (3, [9, 5000]), (1000, [6, 300])])
def test_ngram_drafts(kernels, vocab, lengths):
    batch = Batch([(length - 1, 1) for length in lengths], vocab=vocab)
    rows, starts = (
        [row for row in batch.plan.rows for _ in range(WIDTH)],
        [s + j for s in batch.plan.starts for j in range(WIDTH)],
    )
    buffer = batch.buffer.new_zeros(1 + 4 * len(rows))
    pack_batch(Plan(rows, starts, [1] * len(rows), [0] * len(rows)), buffer)
    expected = []
    for known in batch.tokens:
        ends = [
            (max(n for n in range(min(3, end) + 1) if known[end - n : end] == known[len(known) - n :]), end)
            for end in range(len(known))
        ]
        expected += [-1, *(known[max(ends)[1] :] * WIDTH)[: WIDTH - 1]]
    for propose in (ops.propose_ngrams.reference, kernels.propose_ngrams):
        tokens = torch.full((len(rows) + WIDTH,), -1, dtype=torch.int32, device=DEVICE)
        propose(batch.rows, buffer, WIDTH, 3, tokens)
        assert tokens.tolist() == expected + [-1] * WIDTH


def test_accepting_drafts_and_rebasing_the_next_step(kernels):
    drafts = [[9, 1, 2, 3], [9, 1, 2, 3], [9, 1, 2, 3]]
    drawn = [[1, 2, 3, 4], [1, 7, 3, 4], [7, 2, 3, 4]]
    results = []
    for accept, rebase in [
        (ops.accept_drafts.reference, ops.rebase_entries.reference),
        (kernels.accept_drafts, kernels.rebase_entries),
    ]:
        batch = Batch([(12, 1)] * 3, samplings=[Sampling(frequency_penalty=1.0)] * 3)
        rows = [row for row in batch.plan.rows for _ in range(WIDTH)]
        buffer = batch.buffer.new_zeros(1 + 4 * len(rows))
        pack_batch(Plan(rows, [8, 9, 10, 11] * 3, [1] * len(rows), [0] * len(rows)), buffer)
        inputs, sampled = (torch.tensor(each, dtype=torch.int32, device=DEVICE).flatten() for each in (drafts, drawn))
        accept(batch.rows, buffer, WIDTH, inputs, sampled)
        rebase(batch.rows, buffer)
        results.append((sampled.tolist(), buffer.tolist(), batch.rows.seen[batch.plan.rows].tolist()))
    assert results[0] == results[1]
    assert results[0][0] == [1, 2, 3, 4, 1, 7, DROPPED, DROPPED, 7, DROPPED, DROPPED, DROPPED]


@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_drafts_in_padded_and_overlapped_steps(tiny, tmp_path, method):
    folder = tiny("qwen3")[0] if method == "ngram" else mtp.save("deepseek-v3.2", tmp_path) and tmp_path
    bias = dict.fromkeys([5, 6], 30.0)
    params = [greedy(n, logit_bias=bias) for n in (5, 9)] + [
        SamplingParams(seed=1, max_tokens=9, logit_bias=bias, frequency_penalty=0.4)
    ]
    prompts, config = (
        [{"prompt_token_ids": [5, 6, 5, 5, 6][:n]} for n in (5, 3, 4)],
        {"num_speculative_tokens": 2, "prompt_lookup_min": 1},
    )
    if method == "mtp":
        prompts, params = prompts[:1], params[:1]
    small = {
        "block_size": 3,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 16,
        "max_model_len": 32,
        "num_gpu_blocks_override": 40,
    }
    with load(folder, device=DEVICE.type, speculative_config=config | {"method": method}, **small) as llm:
        if DEVICE.type == "cpu":
            llm.engine.ranks.runner.capture(lambda work: work)
        llm.engine.max_in_flight = 2
        poison_cache(llm)
        tokens, load_after = tokens_of(llm.generate(prompts, params)), llm.engine.stats
    assert tokens == tokens_of(load(folder, kernels="torch").generate(prompts, params))
    assert (method == "ngram") <= load_after.accepted_tokens < load_after.draft_tokens
