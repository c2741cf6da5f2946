import functools
import importlib
import os
import pkgutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from support import chat_models, servers, tiny_models

# The test models are too small to share out, and threads that wait for each other crawl on a busy machine.
torch.set_num_threads(1)

# Compiled CPU kernels are kept between runs, and out of the user's cache.
os.environ.setdefault("HEADRACE_KERNEL_CACHE", str(Path(__file__).parents[1] / "build" / "kernels"))

if not torch.cuda.is_available():
    # Triton decides between compiler and interpreter as each kernel is imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        kernels = importlib.import_module("headrace.backends.triton")
        for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
            importlib.import_module(module.name)


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """The notes on hashed weights stay out of the user's cache, and models that are there are still found."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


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


@pytest.fixture(scope="session")
def harmony_model(chat_model, tmp_path_factory):
    """The folder of that checkpoint with gpt-oss's special tokens."""
    return chat_models.copy_for_harmony(chat_model[0], tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="session")
def server(chat_model):
    """The real engine on that checkpoint. It runs 4 sequences and queues 8."""
    with servers.Server(chat_model[0], *servers.SMALL_SERVER_FLAGS) as started:
        yield started.ready()


@pytest.fixture(scope="session")
def scripted(chat_model, tmp_path_factory):
    """A server whose engine says what each request tells it to, with a template saved as Windows would."""
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    pry = "{%- if pry %}{{ ''.__class__.__mro__ }}{% endif %}\n"
    template.write_text(pry + chat_models.TEMPLATE.replace(":{{", ">{{"), encoding="utf-8-sig", newline="\r\n")
    flags = "--chat-template", template, "--literal-markers", "--served-model-name", "tiny"
    with servers.Server(chat_model[0], *flags, scripted=True) as started:
        yield started.ready()
