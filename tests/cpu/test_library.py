import os
import re
import subprocess
import sys

import pytest
import torch
from support.backends import foreign_build

from headrace.backends import Place, create_backend
from headrace.backends.cpu import library
from headrace.backends.cpu.memory import Arena, BufferPool
from headrace.backends.cpu.target import ISA_VARIABLE, Target, pick_isa
from headrace.backends.cpu.weights import PanelMatrix


@pytest.mark.slow
def test_the_bf16_products_keep_their_sums_in_registers():
    for unit in ("projection", "attention"):
        assembly = (foreign_build("avx512_bf16-bfloat16") / f"{unit}.s").read_text()
        loops = [block for block in re.split(r"\n\.LBB\w+:", assembly) if "vdpbf16ps" in block]
        assert {loop.count("vdpbf16ps") for loop in loops} >= {4 * rows for rows in range(1, 7)}
        assert not any(re.search(r"zmm\d+, -?\d*\(%r[sb]p\)", loop.split("\tj")[0]) for loop in loops)


@pytest.mark.slow
def test_the_integer_products_use_vnni_where_there_is_some():
    assembly = (foreign_build("avx512_bf16-bfloat16") / "quantized.s").read_text()
    assert "vpdpbusd" in assembly and "vpmaddubsw" not in assembly


@pytest.mark.slow
def test_the_kernels_compile_for_arm_with_vector_instructions():
    folder = foreign_build("plain-bfloat16")
    for unit in ("projection", "attention", "sampling"):
        assert re.search(r"fmla\s+v\d+\.4s", (folder / f"{unit}.s").read_text())
    assert "ldar" in (folder / "team.s").read_text()


@pytest.mark.slow
def test_a_later_start_imports_neither_numba_nor_torchs_compiler(tiny):
    program = f"""
import sys
from headrace import LLM
LLM({str(tiny("llama")[0])!r}, skip_tokenizer_init=True).generate({{"prompt_token_ids": [3, 4]}})
assert not {{"numba", "torch._dynamo"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_kernels_compile_with_no_writable_cache_and_no_c_compiler(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(library.CACHE_VARIABLE, str(tmp_path / "file" / "kernels"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert library.PendingLibrary(Target(pick_isa(), torch.float32), 1, ["team"]).wait().address("Lead")
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.slow
def test_a_failed_compilation_says_why_and_leaves_no_object_file(tmp_path, monkeypatch):
    monkeypatch.setenv(library.CACHE_VARIABLE, str(tmp_path))
    with pytest.raises(RuntimeError, match=r"(?s)compiling the CPU kernels .* No module named .*absent"):
        library.PendingLibrary(Target(pick_isa(), torch.float32), 1, ["absent"]).wait()
    assert not list(tmp_path.rglob("*.o"))


def test_an_instruction_set_that_the_machine_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "amx")
    with pytest.raises(ValueError, match=r"HEADRACE_CPU_ISA is 'amx', and this machine runs only .*plain"):
        create_backend(Place(torch.device("cpu")), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows, columns, gated", [(128, 64, False), (130, 7, True), (1, 1, False), (64, 2, True)])
def test_packing_keeps_every_weight(dtype, rows, columns, gated):
    weight = torch.randn(rows, columns + 1).to(dtype)[:, 1:]
    packed = PanelMatrix.pack(weight, Arena(), gated=gated)
    assert packed.shape == weight.shape and torch.equal(packed.unpack(), weight)
    if not gated:
        assert torch.equal(packed[: rows // 2 + 1].unpack(), weight[: rows // 2 + 1])


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    pool = BufferPool()
    view = pool.empty(10, 10, dtype=torch.float32)[2:]
    address = view.untyped_storage().data_ptr()
    other = pool.empty(100, dtype=torch.int32)
    assert other.data_ptr() != address
    del view
    assert pool.empty(400, dtype=torch.uint8).data_ptr() == address
