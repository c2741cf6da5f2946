"""The router's own metrics, one of each for every instance, and its line of load."""

from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from headrace.router.instances import Instance

_GAUGES: list[tuple[str, str, Callable[[Instance], int]]] = [
    ("healthy", "1 while the instance gets new requests.", lambda each: each.healthy),
    ("requests_running", "Requests that the instance is answering.", lambda each: each.num_in_progress),
]
_COUNTERS: list[tuple[str, str, Callable[[Instance], int]]] = [
    ("requests", "Requests sent to the instance.", lambda each: each.num_served),
    ("failures", "Requests for which it could not be reached, or broke off.", lambda each: each.num_failures),
    ("prefix_queries", "Blocks of the prompts sent to it.", lambda each: each.num_blocks),
    ("prefix_hits", "Those of them that it had been sent before.", lambda each: each.num_known_blocks),
]


class RouterMetrics:
    def __init__(self, instances: list[Instance]) -> None:
        self._instances = instances
        self._served_before = 0

    def collect(self) -> Iterator[Metric]:
        """Called by the registry, on each scrape."""
        for kind, series in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description, read in series:
                # Prometheus keeps the label `instance` for the target that it scrapes.
                family = kind(f"headrace:router_{name}", description, labels=["worker", "role"])
                for instance in self._instances:
                    family.add_metric([instance.name, instance.role], read(instance))
                yield family

    def describe_load(self, seconds: float) -> tuple[str, bool]:
        served = sum(each.num_served for each in self._instances)
        rate = (served - self._served_before) / seconds
        self._served_before = served
        running = sum(each.num_in_progress for each in self._instances)
        healthy = sum(each.healthy for each in self._instances)
        line = f"Sent: {rate:.1f} reqs/s, Running: {running} reqs, Healthy: {healthy} of {len(self._instances)}"
        return line, bool(rate or running)
