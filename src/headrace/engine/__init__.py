"""Joins the scheduler to the runner."""

from headrace.engine.core import Engine

__all__ = ["Engine"]
