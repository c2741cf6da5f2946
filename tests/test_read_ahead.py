"""Weights are fetched one layer before they are read."""

import os

import pytest
import torch
from safetensors.torch import save_file

from headrace.models import read_ahead
from headrace.models.sources import FileWeights
from headrace.parallel import Shard


def test_a_read_fetches_this_ranks_rows_of_the_next_layer_and_nothing_else(tmp_path, monkeypatch):
    names = [f"model.layers.{layer}.mlp.experts.{expert}.weight" for layer in (9, 10) for expert in (0, 1)]
    tensors = {name: torch.randn(12, 5) for name in [*names, "lm_head.weight"]}
    path = tmp_path / "model.safetensors"
    save_file(tensors, path, {"format": "pt"})
    fetched = []
    monkeypatch.setattr(read_ahead, "fetch", lambda _, span: fetched.append(span))
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 32)

    weights = FileWeights({path: set(tensors)})
    for name in (names[1], names[3], "lm_head.weight"):
        weights.read_into(name, [Shard(4, 8, 12), Shard.all_of(5)], torch.empty(4, 5))
    weights._read_ahead._threads.shutdown()

    stored = path.read_bytes()
    pieces = [stored[span.start : span.stop] for span in sorted(fetched, key=lambda span: span.start)]
    assert len(pieces) == 3
    assert b"".join(pieces) == tensors[names[3]][4:8].numpy().tobytes()


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="only Linux sends a file to any descriptor")
def test_a_fetch_reads_the_whole_span(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_bytes(bytes(2**20))
    sendfile = os.sendfile
    counts = []
    monkeypatch.setattr(os, "sendfile", lambda *arguments: counts.append(sendfile(*arguments)))
    read_ahead.fetch(path, range(100, 2**20))
    assert counts == [2**20 - 100]
