"""`make gpu-report`, at toy sizes."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def test_every_command_of_the_report_runs(tmp_path):
    file = tmp_path / "new folder" / "report.md"
    command = ["make", "gpu-report", f"PYTHON={sys.executable}", f"REPORT={file}", "PARTS=--toy"]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode
    report = file.read_text()
    assert status == 0, report
    for finding in ('"startup_s"', "tests/gpu/test_engine.py", "36 layers to a page: ran", '"gqa_decode": {'):
        assert finding in report


def test_a_part_goes_on_after_a_command_that_fails_and_one_that_hangs(tmp_path):
    script = runpy.run_path(str(ROOT / "benchmarks/gpu_report.py"))
    report = script["Report"](tmp_path / "report.md")

    def shell(title, line):
        return script["Command"](title, ["sh", "-c", line], {})

    report.run_part("first", [shell("hangs", "sleep 600")], seconds=0)
    report.run_part("second", [shell("fails", "exit 3"), shell("works", "echo $((6 * 7))")])
    assert report.failures == ["hangs", "fails"]
    text = (tmp_path / "report.md").read_text()
    assert "Ran out of time" in text and "Failed with status 3" in text and "\n42\n" in text
