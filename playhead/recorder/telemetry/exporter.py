"""Starts the export if the OTEL_* variables ask for it. The SDK is imported only once there is something to send."""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from playhead.recorder.observers import StoredBatch
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.recorder.telemetry.spans import SpanBuilder

log = logging.getLogger(__name__)

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def _setting(environment: Mapping[str, str], name: str) -> str:
    """The one for traces goes before the one for all signals."""
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (environment.get(one, "").strip() for one in names)), "")


def endpoint_in(environment: Mapping[str, str]) -> str | None:
    """None unless spans are asked for."""
    exporters = environment.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or (exporters and "otlp" not in exporters):
        return None
    return _setting(environment, "ENDPOINT") or ("http://localhost:4318" if exporters else None)


def protocol_problem(environment: Mapping[str, str]) -> str | None:
    if _setting(environment, "PROTOCOL").lower() != "grpc":
        return None
    return (
        "spans go over OTLP/HTTP, and not gRPC. Set the protocol to http/protobuf, and use the collector's port 4318."
    )


def wants_content(environment: Mapping[str, str]) -> bool:
    return environment.get(CONTENT, "").strip().lower() in ("true", "span_only", "span_and_event")


class Telemetry:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._is_wanted = endpoint_in(environment) is not None
        self._traces: SpanBuilder | None = None

    def observe(self, stored: StoredBatch) -> None:
        if self._is_wanted:
            self._is_wanted, self._traces = False, self._start()
        if self._traces:
            self._traces.observe(stored)

    def end_runs(self, even_early: bool) -> None:
        """Call it while the store is open. If the store is down, the runs wait for the next call."""
        with contextlib.suppress(PlayheadError):
            if self._traces:
                self._traces.end_runs(even_early)

    def close(self) -> None:
        if self._traces:
            self._traces.sender.close()

    def _start(self) -> "SpanBuilder | None":
        if not (problem := protocol_problem(self._environment)):
            try:
                from playhead.recorder.telemetry.spans import Sender, SpanBuilder

                has_content = wants_content(self._environment)
                return SpanBuilder(Sender(self._environment, has_content), has_content)
            except (ValueError, OSError, RuntimeError) as error:
                problem = f"an OTEL_* variable cannot be used: {error}"
        log.error("no spans are exported: %s", problem)
        return None
