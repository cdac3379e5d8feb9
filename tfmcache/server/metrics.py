"""Prometheus metrics. No label holds a stream's name, so their number is fixed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tfmcache.server.dispatcher import ShardQueue

_GAUGES = {
    "streams": "Streams in the store.",
    "damaged_streams": "Streams found damaged.",
    "resident_streams": "Streams in memory.",
    "resident_bytes": "Bytes of the caches in memory.",
}
_TOTALS = {  # fields of Hits, Errors and Coverage; not those in a stream's own units
    "scored_rows": "Predictions whose label has come.",
    "correct_rows": "Those that were right.",
    "no_change_correct_rows": "Those where the newest label would have been right.",
    "majority_correct_rows": "Those where the commonest label would have been right.",
    "log_loss": "Their summed log-loss.",
    "forecast_rows": "Predictions of regression streams whose label has come.",
    "covered_rows": "Those whose 90% interval held it.",
    "checked_rows": "Rows whose features were counted.",
    "features": "Features in those rows.",
    "unknown_features": "Those that their stream had not learned.",
    "missing_features": "Learned features that had no value in those rows.",
}


class Metrics(Collector):
    def __init__(self, queues: Sequence[ShardQueue]) -> None:
        self.queues, self.registry = queues, CollectorRegistry()
        self.requests: Counter[int] = Counter()  # by status
        self.operations: Counter[tuple[str, int]] = Counter()  # by kind and status
        about = "From queueing a request to its commit."
        self.seconds = Histogram("tfmcache_request_seconds", about, registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "tfmcache_requests", "Requests answered or refused.", labels=["status"]
        )
        for status, count in self.requests.items():
            requests.add_metric([str(status)], count)
        operations = CounterMetricFamily(
            "tfmcache_operations", "Operations answered.", labels=["op", "status"]
        )
        for (op, status), count in self.operations.items():
            operations.add_metric([op, str(status)], count)
        yield from (requests, operations)
        for name, about in _TOTALS.items():
            yield CounterMetricFamily(f"tfmcache_{name}", about, sum(q.counted[name] for q in self.queues))
        for name, about in _GAUGES.items():
            gauge = GaugeMetricFamily(f"tfmcache_{name}", about, labels=["shard"])
            for shard, queue in enumerate(self.queues):
                gauge.add_metric([str(shard)], queue.report.gauges[name])
            yield gauge

    def render(self) -> bytes:
        return generate_latest(self.registry)
