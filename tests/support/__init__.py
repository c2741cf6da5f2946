import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def exhaustive(*values):
    """A costly case that mostly repeats others. Only `make test-all` and a GPU run it."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
