import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
HOPPER_SHARED_BYTES = 232_448


@pytest.mark.parametrize("shape", sorted(path.name for path in (ROOT / "benchmarks/shapes").iterdir()))
def test_every_kernel_compiles_for_hopper_at_start_up_without_spills(shape):
    command = [
        sys.executable,
        ROOT / "tests/support/compile_for_hopper.py",
        ROOT / "benchmarks/shapes" / shape,
    ]
    kernels = [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]
    assert {"_build_step", "_linear", "_plan_work", "_choose"} <= {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= HOPPER_SHARED_BYTES, kernel
        assert kernel["waits_for_inputs"] and kernel["at_start"], kernel
