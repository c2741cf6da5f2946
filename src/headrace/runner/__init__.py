"""Runs plans on the device."""

from headrace.runner.runner import PendingStep, Runner

__all__ = ["PendingStep", "Runner"]
