"""Prometheus metrics. No label holds a stream's name, so their number is fixed."""

import collections
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from tfmcache.server.messages import Operation, Result

_GAUGES = {
    "streams": "Streams in the store.",
    "resident_streams": "Streams in memory.",
    "resident_bytes": "Bytes of the caches in memory.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.operations = Counter(
            "tfmcache_operations", "Operations answered.", ["op", "status"], registry=registry
        )
        self.seconds = Histogram(
            "tfmcache_request_seconds", "From queueing a request to its commit.", registry=registry
        )
        self.gauges = {
            name: Gauge(f"tfmcache_{name}", text, ["shard"], registry=registry)
            for name, text in _GAUGES.items()
        }

    def observe(self, operations: Sequence[Operation], results: Sequence[Result], seconds: float) -> None:
        self.seconds.observe(seconds)
        kinds = (
            (operation.op, result["status"]) for operation, result in zip(operations, results, strict=True)
        )
        for labels, count in collections.Counter(kinds).items():
            self.operations.labels(*labels).inc(count)

    def render(self, usage_by_shard: Sequence[dict[str, int]]) -> bytes:
        for shard, usage in enumerate(usage_by_shard):
            for name, value in usage.items():
                self.gauges[name].labels(shard).set(value)
        return generate_latest(self.registry)
