import os

import huggingface_hub
import pytest
import torch
from support import REAL_MODEL


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def real_model():
    """A small trained model that is already on this host. Its folder may be named in REAL_MODEL."""
    if folder := os.environ.get("REAL_MODEL"):
        return folder
    weights = huggingface_hub.try_to_load_from_cache(REAL_MODEL, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"needs {REAL_MODEL} in Hugging Face's cache, or its folder in REAL_MODEL")
    return os.path.dirname(weights)
