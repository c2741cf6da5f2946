"""Decides what each step computes. It sees only integers, so its tests need no model."""

from headrace.scheduler.replicas import Replicas
from headrace.scheduler.scheduler import Scheduler

__all__ = ["Replicas", "Scheduler"]
