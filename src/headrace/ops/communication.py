"""A collective as an op, so that a back end that records steps can repeat it."""

from functools import partial

from headrace.ops.dispatch import Op


@Op
def communicate(collective: partial) -> None:
    """Run a collective, which is bound to its tensors and writes in place."""
    collective()
