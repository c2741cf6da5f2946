"""Runs plans on the device."""

from headrace.runner.runner import Runner

__all__ = ["Runner"]
