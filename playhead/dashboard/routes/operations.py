"""The routes for operating a server: health, Prometheus metrics, and store access for Playhead's own commands."""

from collections.abc import Callable, Iterator

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Struct
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.concurrency import run_in_threadpool

from playhead.dashboard.auth import has_store_secret
from playhead.dashboard.routing import AppServices, RouteRegistry, json_response
from playhead.dashboard.services import Services
from playhead.recorder.service import RecorderService
from playhead.schemas.errors import PlayheadError
from playhead.store.owner import ROUTES, QueryRequest

routes = RouteRegistry("Operations")


class BacklogView(Struct, frozen=True):
    """How far recording is behind, and what it has lost."""

    pending: int
    """The number of journal entries that are not in the store yet."""
    dropped: int
    """The number of calls that Playhead relayed but could not record."""


@routes.get("/healthz", own_threads=True)
def health(services: AppServices) -> BacklogView:
    """Check whether the server is storing what it records.

    The status is 503 while the store cannot be reached, migrated or written to. This route needs no token.
    """
    recorder = services.recorder
    is_storing = recorder.is_storing()
    pending = recorder.backlog.pending()
    if pending:
        recorder.request_batch()
    backlog = BacklogView(pending, services.drops().count)
    if not is_storing:
        return json_response(backlog, 503)  # type: ignore[return-value]  # the annotation documents the body
    return backlog


@routes.get("/metrics", own_threads=True)
def metrics(services: AppServices) -> Response:
    """Get this instance's traffic, errors, tokens, lag and dropped calls, in Prometheus's text format.

    They count all projects together, so a project's key cannot read them.
    """
    if services.caller.project is not None:
        raise HTTPException(403, "the metrics count every project. Read them with PLAYHEAD_TOKEN.")
    return Response(generate_latest(services.recorder.metrics.registry), media_type="text/plain; version=0.0.4")


def register_metrics(services: Services) -> None:
    """Add the state of the journal, the store and the proxy to the recorder's metrics on traffic."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    services.recorder.metrics.registry.register(_StateCollector(services))


class _StateCollector(Collector):
    """Reads the current state of the server each time that Prometheus scrapes it."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        yield from self._journal_metrics()
        yield from self._proxy_metrics()

    def _journal_metrics(self) -> Iterator[Metric]:
        recorder = self._services.recorder
        folder = recorder.folder
        max_bytes = recorder.config.journal.max_bytes
        yield _gauge("store_up", "Whether the store accepts the recorder's writes.", not recorder.problem)
        yield _gauge("journal_pending_entries", "Entries that are not stored yet.", recorder.backlog.pending())
        yield _gauge("journal_lag_seconds", "How long the oldest entry has waited.", recorder.lag())
        yield _gauge("journal_bytes", "The size of the journal.", folder.size())
        yield _gauge("journal_cap_bytes", "The size of the journal at which calls are dropped.", max_bytes)
        yield _gauge("journal_damaged_entries", "Damaged entries that were set aside.", folder.count_damaged())

    def _proxy_metrics(self) -> Iterator[Metric]:
        status = self._services.proxy.status
        dropped = self._services.drops().count
        yield _gauge("proxy_connections", "Open client connections.", status.connections)
        yield CounterMetricFamily("playhead_dropped_calls", "Calls that were relayed but not recorded.", dropped)
        yield CounterMetricFamily("playhead_proxy_calls", "Calls that the proxy accepted.", status.relayed)

        refusals = CounterMetricFamily("playhead_proxy_refusals", "Requests that the proxy refused.", labels=["reason"])
        for reason, count in status.refused.items():
            refusals.add_metric([reason], count)
        yield refusals


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"playhead_{name}", description, value)


def build_store_router(recorder: RecorderService, secret: str) -> APIRouter:
    """Build the private routes through which commands use the embedded store, which only one process can open."""
    router = APIRouter()

    @router.post(ROUTES + "{action}")
    async def use_store(request: Request, action: str) -> Response:
        if not has_store_secret(request, secret) or action not in _STORE_ACTIONS:
            raise HTTPException(401, "this route is for Playhead's own commands.")
        try:
            return Response(await run_in_threadpool(_STORE_ACTIONS[action], recorder, await request.body()))
        except PlayheadError as error:
            return Response(str(error), 503)

    return router


def _run_query(recorder: RecorderService, body: bytes) -> bytes:
    query = msgspec.msgpack.decode(body, type=QueryRequest)
    return msgspec.msgpack.encode(recorder.current_database().query(query.sql, query.parameters, query.filters))


def _run_read_only_query(recorder: RecorderService, body: bytes) -> bytes:
    query = msgspec.msgpack.decode(body, type=QueryRequest)
    return recorder.current_database().read_only(query.sql, query.filters)


def _delete_runs(recorder: RecorderService, body: bytes) -> bytes:
    run_ids = msgspec.msgpack.decode(body, type=list[str])
    return msgspec.msgpack.encode(recorder.delete(run_ids))


_STORE_ACTIONS: dict[str, Callable[[RecorderService, bytes], bytes]] = {
    "query": _run_query,
    "read-only": _run_read_only_query,
    "delete": _delete_runs,
}
