"""What a load balancer and Prometheus ask."""

from collections.abc import Iterator

from fastapi import Response
from msgspec import Struct
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry, as_json


class BacklogView(Struct, frozen=True):
    pending: int
    dropped: int


class _State(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        recorder, pulse = self._services.recorder, self._services.proxy.pulse
        gauges = (
            ("store_up", "Whether the store takes what the recorder writes.", not recorder.problem),
            ("journal_pending_entries", "Entries that are not yet stored.", recorder.backlog.pending()),
            ("journal_lag_seconds", "How long the oldest entry has waited.", recorder.lag()),
            ("journal_bytes", "The size of the journal.", recorder.folder.size()),
            ("journal_cap_bytes", "The size at which calls are dropped.", recorder.config.journal.max_bytes),
            ("journal_damaged_entries", "Entries that were set aside.", recorder.folder.set_aside()),
            ("proxy_connections", "Open connections of clients.", pulse.connections),
        )
        yield from (GaugeMetricFamily(f"playhead_{name}", about, value) for name, about, value in gauges)
        dropped = self._services.drops().count
        yield CounterMetricFamily("playhead_dropped_calls", "Calls that were relayed and not recorded.", dropped)
        yield CounterMetricFamily("playhead_proxy_calls", "Calls that the proxy took, stored or not.", pulse.relayed)
        refused = CounterMetricFamily("playhead_proxy_refusals", "Requests that it did not take.", labels=["reason"])
        for reason, count in pulse.refused.items():
            refused.add_metric([reason], count)
        yield refused


def add_operations(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder
    disable_created_metrics()  # type: ignore[no-untyped-call]
    recorder.traffic.registry.register(_State(services))

    @site.get("/healthz", "Operations", is_vital=True)
    def health() -> BacklogView:
        """Get how much of the journal is not yet stored, and how many calls were dropped.

        The status is 503 while the store cannot be reached, migrated or written to.
        """
        is_storing = recorder.is_storing()
        if waiting := recorder.backlog.pending():
            recorder.hurry()
        backlog = BacklogView(waiting, services.drops().count)
        return backlog if is_storing else as_json(backlog, 503)  # type: ignore[return-value]

    @site.get("/metrics", "Operations", is_vital=True)
    def metrics() -> Response:
        """Get this instance's traffic, errors, tokens, lag and drops, for Prometheus."""
        return Response(generate_latest(recorder.traffic.registry), media_type="text/plain; version=0.0.4")
