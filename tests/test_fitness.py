"""An unfit card or host is refused before any weights are read. Only the card's answers are made up."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from support.reference import load

from headrace.backends import Backend, fitness
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.errors import UserError
from headrace.runner import runner

T4 = (7, 5)
A100 = (8, 0)
L4 = (8, 9)


class Accepted(Exception):
    """Every check has passed, and the back end is about to be made."""


@pytest.fixture
def start_on(tiny, monkeypatch):
    """A sound host, and a function that starts an engine on a card of some compute capability."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test Card")
    monkeypatch.setattr(runner, "create_backend", Mock(side_effect=Accepted))
    monkeypatch.setattr(fitness, "torch", SimpleNamespace(**vars(torch) | {"ones": Mock()}))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=Mock()))
    monkeypatch.setenv("CC", "sh")

    def start(capability, **options):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        options = {"device": "cuda:0", "dtype": "bfloat16", "skip_tokenizer_init": True} | options
        Engine(Checkpoint(EngineConfig.from_options(model=tiny("llama")[0], **options)))

    return start


@pytest.fixture(autouse=True)
def headers(tmp_path, monkeypatch):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(fitness, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "capability, options, refusal, way_out",
    [
        (T4, {"dtype": "float16"}, "capability 7.5.*kernels=torch", {"kernels": "torch"}),
        (T4, {"kernels": "torch"}, "bfloat16 need 8.0.*dtype=float16", {"dtype": "float16"}),
        (A100, {"kv_cache_dtype": "fp8"}, "FP8 cache needs 8.9.*kv_cache_dtype=auto", {"kv_cache_dtype": "auto"}),
    ],
)
def test_an_old_card_is_refused_and_the_way_out_is_accepted(start_on, capability, options, refusal, way_out):
    with pytest.raises(UserError, match=refusal):
        start_on(capability, **options)
    with pytest.raises(Accepted):
        start_on(capability, **options | way_out)
    with pytest.raises(Accepted):
        start_on(L4, **options)


def test_a_card_without_fp8_takes_fp8_weights(start_on):
    with pytest.raises(Accepted):
        start_on(A100, quantization="fp8")


@pytest.mark.parametrize("missing", ["apt install gcc", "python3-dev", "TRITON_LIBCUDA_PATH"])
def test_a_host_on_which_triton_cannot_build_is_refused(start_on, headers, monkeypatch, missing):
    if missing == "apt install gcc":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(headers))
    elif missing == "python3-dev":
        (headers / "Python.h").unlink()
    else:
        triton.runtime.driver.active.get_current_target.side_effect = AssertionError("libcuda.so cannot found!")
    with pytest.raises(UserError, match=missing):
        start_on(L4)
    with pytest.raises(Accepted):
        start_on(L4, kernels="torch")


def test_a_pytorch_that_lacks_the_card_is_refused(start_on):
    fitness.torch.ones.side_effect = RuntimeError("CUDA error: no kernel image is available\nadvice on debugging")
    with pytest.raises(UserError, match=r"\(CUDA error: no kernel image is available\).*install a build"):
        start_on((12, 0))


def test_a_model_too_large_for_the_card_is_refused_with_the_remedies(tiny, monkeypatch):
    monkeypatch.setattr(Backend, "new_weight", Mock(side_effect=torch.OutOfMemoryError("Tried to allocate 2 GiB")))
    with pytest.raises(UserError, match=r"tensor_parallel_size.*Tried to allocate 2 GiB"):
        load(tiny("llama")[0], kernels="torch")


def test_weights_that_leave_no_room_for_a_step_are_refused_with_the_remedies(tiny, monkeypatch):
    monkeypatch.setattr(Backend, "warm_up", Mock(side_effect=torch.OutOfMemoryError("Tried to allocate 2 GiB")))
    with pytest.raises(UserError, match=r"lower max_num_batched_tokens.*Tried to allocate 2 GiB"):
        load(tiny("llama")[0], kernels="torch")


def test_a_mooncake_without_cuda_is_refused_for_a_prefill_instance_on_a_gpu(start_on, monkeypatch):
    engine = pytest.importorskip("mooncake.engine", exc_type=ImportError)
    options = {"kv_role": "kv_producer", "kv_transport": "mooncake"}
    monkeypatch.setattr(engine, "SUPPORT_CUDA", False)
    with pytest.raises(UserError, match="mooncake-cuda13"):
        start_on(L4, **options)
    monkeypatch.setattr(engine, "SUPPORT_CUDA", True)
    with pytest.raises(Accepted):
        start_on(L4, **options)
