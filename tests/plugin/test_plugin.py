"""Runs the check_*.py files beside this one against vLLM's official wheels, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import vllm_plugin

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WHEELS = ROOT / "build" / "vllm"  # `make test` fills it.
RELEASES = [f"{major}.{minor}.0" for major, minor in (vllm_plugin.OLDEST, vllm_plugin.NEWEST)]


def python_with_vllm(release, tmp_path, *arguments):
    if not (WHEELS / release / "installed").exists() and not os.environ.get("CI"):
        pytest.skip(f"vLLM {release} is not in {WHEELS}; `make test` puts it there")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", WHEELS / release, WHEELS / "imports"])),
        "CUDA_VISIBLE_DEVICES": "-1",  # Left empty, it tells vLLM that a GPU will come later.
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_contract_holds(release, tmp_path):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'checks'}"
    python_with_vllm(release, tmp_path, "-m", "pytest", *options, *sorted(HERE.glob("check_*.py")))


@pytest.mark.slow
def test_until_it_is_chosen_the_plugin_loads_neither_our_engine_nor_our_ops(tmp_path):
    script = """
import sys, vllm.plugins
vllm.plugins.load_general_plugins()
assert "HeadraceForCausalLM" in vllm.ModelRegistry.get_supported_archs()
assert not {"headrace.engine", "headrace.ops"} & sys.modules.keys()
"""
    python_with_vllm(RELEASES[-1], tmp_path, "-c", script)


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0rc1.dev5+gabc", "1.26.0"])
def test_a_release_outside_the_range_is_refused_by_name(version):
    with pytest.raises(ValueError, match=r"serves vLLM 0\.26 to 0\.36, and this is vLLM " + version[:4]):
        vllm_plugin.check_version(version)
