"""Runs plans on the device."""

from headrace.runner.pending_step import PendingStep
from headrace.runner.runner import Runner

__all__ = ["PendingStep", "Runner"]
