import random
from dataclasses import fields

import pytest
import torch
from plugin.host import CPU, PAGE, common_metadata

from headrace import ops
from headrace.vllm_plugin import batch

KINDS = {
    "decode": lambda rng: (rng.randint(1, 40), 1),
    "extend": lambda rng: (rng.randint(1, 40), rng.randint(2, 40)),
    "prefill": lambda rng: (0, rng.randint(2, 40)),
    "one-token prompt": lambda rng: (0, 1),
}


def random_batches(kinds, shuffle=False, device=CPU):
    rng = random.Random(0)
    for _ in range(40):
        requests = [KINDS[kind](rng) for kind in kinds for _ in range(rng.randint(1, 5))]
        if shuffle:
            rng.shuffle(requests)
        starts, counts = map(list, zip(*requests))
        table = [rng.sample(range(1000), 80 // PAGE) for _ in requests]
        padding = rng.randint(0, 3) if max(counts) == 1 else 0
        yield common_metadata(starts, counts, table, padding, device), starts, counts, table


def step_of(described, common):
    tokens = torch.arange(common.num_actual_tokens, dtype=torch.int32, device=common.positions.device)
    return described.step(tokens, common.positions)


@pytest.mark.parametrize(
    ("fast_path", "kinds"),
    [
        (batch.decodes_only, ["decode"]),
        (batch.decodes_only, ["decode", "one-token prompt"]),
        (batch.prefills_only, ["prefill"]),
    ],
)
def test_a_fast_path_equals_the_general_one_field_by_field(fast_path, kinds):
    for common, *_ in random_batches(kinds):
        fast, general = step_of(fast_path(common), common), step_of(batch.any_mix(common), common)
        for field in fields(ops.Step):
            ours, theirs = getattr(fast, field.name), getattr(general, field.name)
            if isinstance(ours, torch.Tensor):
                assert ours.dtype == theirs.dtype == torch.int32 and torch.equal(ours, theirs), field.name
            else:
                assert ours == theirs, field.name


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kinds", [list(KINDS), ["extend", "prefill"], ["prefill", "one-token prompt"], ["decode"]])
def test_every_request_keeps_its_tokens_and_pages_and_decodes_lead(kinds, shuffle):
    for common, starts, counts, table in random_batches(kinds, shuffle):
        described = batch.describe(common)
        step, decodes = step_of(described, common), counts.count(1)
        assert step.shape == (sum(counts), decodes, len(counts) - decodes) and step.counts[:decodes] == [1] * decodes
        found = []
        for request, tokens, start, end in step.spans():
            pages = step.page_table[request].tolist()
            assert step.query_starts[request] == tokens.start and step.last_tokens[request] == tokens.stop - 1
            assert step.lengths[request] == end and step.positions[tokens].tolist() == list(range(start, end))
            assert step.slots[tokens].tolist() == [pages[at // PAGE] * PAGE + at % PAGE for at in range(start, end)]
            found.append((start, end - start, pages))
        assert sorted(found) == sorted(zip(starts, counts, table))
        returned = described.in_callers_order(step.tokens[:, None], sum(counts) + 2)
        assert returned[:, 0].tolist() == [*range(sum(counts)), 0, 0]


def test_a_batch_that_has_to_be_reordered_becomes_decode_extend_prefill():
    starts, counts = [0, 7, 0, 9, 0], [4, 3, 1, 1, 2]
    described = batch.describe(common_metadata(starts, counts, [[request] for request in range(5)]))
    assert (described.starts, described.counts) == ([9, 0, 7, 0, 0], [1, 1, 3, 4, 2])


@pytest.mark.parametrize("kinds", [["decode"], ["prefill"], ["decode", "extend", "prefill"], list(KINDS)])
def test_nothing_is_read_from_the_device(kinds):
    """Tensors on "meta" have no values, so a read would raise."""
    for common, _, counts, _ in random_batches(kinds, device=torch.device("meta")):
        assert sorted(step_of(batch.describe(common), common).counts) == sorted(counts)
