"""On the first start with a card and a model, runs each kernel beside its reference, and graphs beside eager steps."""

from headrace.runner.self_check.check import SelfCheck

__all__ = ["SelfCheck"]
