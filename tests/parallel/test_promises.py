"""The layouts of docs/scaling.md at DeepSeek-V3.2's sizes, on tensors without data."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.layouts import options_of

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/scaling.md"
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}


def row_of(heading):
    """The cells of the page's table."""
    (section,) = [part for part in PAGE.read_text().split("\n## ") if part.startswith("DeepSeek-V3.2")]
    (row,) = re.findall(rf"^\| {heading} \| (.*) \|$", section, re.MULTILINE)
    return row.split(" | ")


def layout_of(cell):
    """From text such as "DP 8, EP"."""
    return {name.lower(): int(size) if size else True for name, size in re.findall(r"([A-Z]+) ?(\d*)", cell)}


PROMISED = row_of("Layout")
DRAFTING = [*PROMISED, "TP 8", "DP 8", "TP 8, EP", "TP 4, DP 2, EP", "PCP 2", "TP 2, DCP 2, PCP 2, DP 2, EP"]


@pytest.fixture(scope="module")
def found():
    """By layout, and by whether the model is the whole one. The other has two layers, and drafts."""
    cases = {(layout, True): {"whole": True} for layout in PROMISED} | {(layout, False): MTP for layout in DRAFTING}
    arguments = [json.dumps(options | options_of(layout_of(layout))) for (layout, _), options in cases.items()]
    output = subprocess.check_output(
        [sys.executable, "-m", "support.dry_layouts", *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    return dict(zip(cases, map(json.loads, output.splitlines()), strict=True))


def test_every_layout_captures_without_a_host_read_and_gets_the_cache_that_is_promised(found):
    for layout in DRAFTING:
        assert 0 < found[layout, False]["drafting_graphs"] < found[layout, False]["graphs"], layout
    for column, layout in enumerate(PROMISED):
        weights, cache, tokens = (
            float(row_of(heading)[column].split()[0])
            for heading in ("Weights and tables on a GPU", "Cache on a GPU", "Tokens cached in all")
        )
        whole = found[layout, True]
        assert whole["loaded_bytes"] / 1e9 == pytest.approx(weights, abs=1), layout
        assert cache <= whole["cache_bytes"] / 1e9 < 1.1 * cache, layout
        assert tokens <= whole["tokens"] / 1e6 < 1.1 * tokens, layout
