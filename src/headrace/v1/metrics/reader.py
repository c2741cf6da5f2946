"""Where vLLM's scripts import the kinds of metric from."""

from headrace.frontend.offline_metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
