"""Finds the failures that only a run's OpenTelemetry spans show: the agent's own crash, and a failed retrieval.

A model's or a tool's span is a step, which has findings of its own. Any other span that fails inside the agent's span,
such as an HTTP request that the SDK then retried, counts only if the agent's span fails too.
"""

from collections.abc import Iterator

from playhead.analysis.digests import finding_signature, normalize_error
from playhead.analysis.formatting import shorten
from playhead.analysis.reading.tool_errors import summarize_error
from playhead.schemas.runs import Finding
from playhead.schemas.spans import Span


class FailedSpans:
    """Tracks the spans of one run, in any order."""

    def __init__(self) -> None:
        self._agent_ids: set[str] = set()
        self._failed: dict[str, Span] = {}
        self._latest_retrievals: dict[str, Span] = {}  # by name

    def add(self, span: Span) -> None:
        if span.kind == "agent":
            self._agent_ids.add(span.id)
        if span.kind == "retrieval":
            latest = self._latest_retrievals.get(span.name, span)
            self._latest_retrievals[span.name] = max(span, latest, key=lambda one: one.started_at)
        if span.error and not span.step:
            self._failed[span.key] = span

    @property
    def has_crashed(self) -> bool:
        """Whether the trace's root or its outermost agent has failed."""
        return any(map(self._is_outermost, self._failed.values()))

    def findings(self) -> Iterator[Finding]:
        """Yield the retrievals that did not succeed later, and then the crash that may follow from them."""
        for span in self._latest_retrievals.values():
            if span.error and not self._is_outermost(span):
                yield _build_finding(span)
        yield from map(_build_finding, filter(self._is_outermost, self._failed.values()))

    def _is_outermost(self, span: Span) -> bool:
        return span.parent is None or (span.kind == "agent" and span.parent not in self._agent_ids)


def _build_finding(span: Span) -> Finding:
    error = summarize_error(span.error or "")
    return Finding(
        kind="failed_span",
        class_="strategy",
        message=f"the span '{shorten(span.name, 100)}' failed: {shorten(error, 200)}",
        evidence=span.error or "",
        signature=finding_signature("failed_span", span.name, normalize_error(error)),
    )
