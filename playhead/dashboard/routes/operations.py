"""The private routes through which commands reach the engine while `serve` has it open.

What a load balancer and Prometheus ask.
"""

import secrets
from collections.abc import Callable, Iterator

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Struct
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.concurrency import run_in_threadpool

from playhead.dashboard.routing import RouteRegistry, as_json
from playhead.dashboard.services import Services
from playhead.recorder.service import RecorderService
from playhead.schemas.errors import PlayheadError
from playhead.store.owner import ROUTES, SECRET_HEADER, QueryRequest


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


def store_routes(recorder: RecorderService, secret: str) -> APIRouter:
    router, read = APIRouter(), msgspec.msgpack.Decoder(QueryRequest).decode

    def query(body: bytes) -> bytes:
        question = read(body)
        return msgspec.msgpack.encode(recorder.current().query(question.sql, question.parameters))

    ways: dict[str, Callable[[bytes], bytes]] = {
        "query": query,
        "read-only": lambda body: recorder.current().read_only(read(body).sql),
        "delete": lambda body: msgspec.msgpack.encode(recorder.delete(msgspec.msgpack.decode(body, type=list[str]))),
    }

    @router.post(ROUTES + "{way}")
    async def answer(request: Request, way: str) -> Response:
        is_ours = secrets.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), secret.encode())
        if not is_ours or way not in ways:
            raise HTTPException(401, "this route is for Playhead's own commands.")
        try:
            return Response(await run_in_threadpool(ways[way], await request.body()))
        except PlayheadError as error:
            return Response(str(error), 503)

    return router
