import functools
import importlib
import pkgutil

import pytest
import torch
from support import chat_models, tiny_models

# The test models are too small to share out, and threads that wait for each other crawl on a busy machine.
torch.set_num_threads(1)

if not torch.cuda.is_available():
    # Triton decides between compiler and interpreter as each kernel is imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        kernels = importlib.import_module("headrace.ops.kernels")
        for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
            importlib.import_module(module.name)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's name -> the folder of a small random checkpoint, and transformers' model of it."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, tiny_models.save(family, folder)

    return make


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a small random checkpoint that has a tokenizer, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("chat")
    return folder, chat_models.save(folder)
