"""The metrics that a server and a router both have: HTTP responses as vLLM counts them, and the process."""

from aiohttp import hdrs, web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from headrace.server.apis import HEALTH_PATH, METRICS_PATH

_NOT_COUNTED = (HEALTH_PATH, METRICS_PATH, "/version")  # Probes would dilute the share of errors.
_COARSE_SECONDS = (0.1, 0.5, 1)
_FINE_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60)


class HttpMetrics:
    """Other collectors join `registry`. `labels` go on each HTTP series."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.registry = CollectorRegistry()
        self._labels = labels
        self._responses = Counter(
            "http_requests",
            "HTTP responses.",
            labelnames=[*labels, "handler", "method", "status", "code"],
            registry=self.registry,
        )
        self._seconds_by_route = Histogram(
            "http_request_duration_seconds",
            "From a request's arrival to the end of its response, by route.",
            labelnames=[*labels, "handler", "method"],
            buckets=_COARSE_SECONDS,
            registry=self.registry,
        )
        self._seconds = Histogram(
            "http_request_duration_highr_seconds",
            "The same for all routes together, in finer buckets.",
            buckets=_FINE_SECONDS,
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)

    def count(self, request: web.Request, status: int, seconds: float) -> None:
        if resource := request.match_info.route.resource:
            route = {"handler": resource.canonical, "method": request.method}
        else:  # A client must not be able to make up labels.
            route = {"handler": "none", "method": "other"}
        if route["handler"] in _NOT_COUNTED:
            return
        self._responses.labels(**self._labels, **route, status=f"{status // 100}xx", code=status).inc()
        self._seconds_by_route.labels(**self._labels, **route).observe(seconds)
        self._seconds.observe(seconds)

    async def scrape(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.registry), headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_LATEST})
