"""Read the OTEL_* environment variables, and start to export spans if those variables enable it.

The OpenTelemetry SDK is slow to import, so it is loaded only once there is something to send.
"""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from playhead.recorder.observers import StoredBatch
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.recorder.telemetry.spans import SpanBuilder

log = logging.getLogger(__name__)

CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_DEFAULT_ENDPOINT = "http://localhost:4318"


class Telemetry:
    """The recorder's observer for spans. It does nothing unless the environment enables span export."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._should_start = find_endpoint(environment) is not None
        self._spans: SpanBuilder | None = None

    def observe(self, stored: StoredBatch) -> None:
        if self._should_start:
            self._spans = self._start()
            self._should_start = False
        if self._spans:
            self._spans.observe(stored)

    def end_runs(self, force: bool) -> None:
        """Send the spans of the runs that have ended, or with `force` of all open runs.

        This reads the store, so call it while the store is open. If the store is down, the runs wait for the next call.
        """
        if self._spans:
            with contextlib.suppress(PlayheadError):
                self._spans.end_runs(force)

    def close(self) -> None:
        if self._spans:
            self._spans.sender.close()

    def _start(self) -> "SpanBuilder | None":
        if problem := find_protocol_problem(self._environment):
            log.error("no spans are exported: %s", problem)
            return None
        try:
            from playhead.recorder.telemetry.spans import SpanBuilder, SpanSender

            include_content = wants_content(self._environment)
            return SpanBuilder(SpanSender(self._environment, include_content), include_content)
        except (ValueError, OSError, RuntimeError) as error:
            log.error("no spans are exported: an OTEL_* variable cannot be used: %s", error)
            return None


def find_endpoint(environment: Mapping[str, str]) -> str | None:
    """Return the collector's URL, or None if the environment does not ask for spans."""
    if environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    endpoint = _get_otlp_setting(environment, "ENDPOINT")
    exporters = environment.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if not exporters:
        return endpoint or None
    if "otlp" in exporters:
        return endpoint or _DEFAULT_ENDPOINT
    return None


def find_protocol_problem(environment: Mapping[str, str]) -> str | None:
    """Return a message if the environment asks for a protocol that Playhead cannot send."""
    if _get_otlp_setting(environment, "PROTOCOL").lower() != "grpc":
        return None
    return (
        "Playhead sends spans over OTLP/HTTP, and not gRPC. "
        "Set the protocol to http/protobuf, and use the collector's port 4318."
    )


def wants_content(environment: Mapping[str, str]) -> bool:
    """Return whether spans may contain prompts, responses, tool data and error messages."""
    return environment.get(CAPTURE_CONTENT_VARIABLE, "").strip().lower() in ("true", "span_only", "span_and_event")


def _get_otlp_setting(environment: Mapping[str, str], name: str) -> str:
    """Return an exporter setting. The variable for traces takes precedence over the one for all signals."""
    for_traces = environment.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or environment.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()
