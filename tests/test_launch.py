"""The path from `launch` to the driver, with kernels that are really compiled."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen():
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).parent / "support/launch_probe.py"]))


def test_a_repeated_launch_gives_the_driver_what_triton_does_in_fewer_calls(seen):
    found = seen["repeated_launches"]
    first, other_value, misaligned, constant, repeated, by_triton = found["launched"]
    assert first == repeated == by_triton
    assert other_value == [*first[:6], 6, *first[7:]]
    assert len({first[4], misaligned[4], constant[4]}) == 3  # the variants' hashes
    assert found["calls"] < found["calls_by_triton"]


def test_a_dry_run_zeroes_only_what_it_allocates_and_skips_repeats(seen):
    found = seen["dry_run"]
    assert found["weights"] == [1] * 8
    assert found["fresh"] == [0] * 8
    first, repeated = found["calls"]
    assert 5 * repeated < first


def test_kernels_that_fail_are_named_by_their_ops_and_later_launches_work(seen):
    reasons = seen["failures"]["reasons"]
    assert set(reasons) == {"rms_norm", "merge_parts"}
    assert "power of 2" in reasons["rms_norm"]
    assert seen["failures"]["later_launches"] == 1
