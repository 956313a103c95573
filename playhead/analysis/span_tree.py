"""Puts a run's OpenTelemetry spans into its tree of steps."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from playhead.analysis.formatting import format_count, format_duration, shorten
from playhead.analysis.outline import OutlineRow
from playhead.schemas.runs import Run
from playhead.schemas.spans import Span
from playhead.schemas.steps import Step, steps_by_id


class SpanRow(NamedTuple):
    """A span that is not a step, such as a retrieval or an agent, in the tree of a run."""

    span: Span
    depth: int


def outline_with_spans(run: Run, rows: Iterable[OutlineRow]) -> Iterator[OutlineRow | SpanRow]:
    """Add each span before the first step that began after it, and indent each step under the spans around it."""
    span_depths = _measure_depths(run.spans)
    steps = steps_by_id(run.steps)
    first_spans = {steps[span.step].id: span for span in reversed(run.spans) if span.step and span.step in steps}
    step_depths = {step: span_depths[span.key] for step, span in first_spans.items()}
    waiting = deque(SpanRow(span, span_depths[span.key]) for span in run.spans if not span.step)

    for row in rows:
        step = row.step
        while waiting and waiting[0].span.started_at <= first_spans.get(step.id, step).started_at:
            yield waiting.popleft()
        yield row._replace(depth=max(row.depth, _find_step_depth(step, step_depths)))
    yield from waiting


def _find_step_depth(step: Step, depths: dict[str, int]) -> int:
    """Return the depth of a step's span. A tool call that has none is as deep as its model call."""
    return depths.get(step.id, depths.get(step.parent or "", 0))


def _measure_depths(spans: Iterable[Span]) -> dict[str, int]:
    """Count the ancestors of each span. A parent begins before its children, so one pass in time order is enough."""
    depths: dict[str, int] = {}
    for span in spans:
        depths[span.key] = depths.get(f"{span.trace}-{span.parent}", -1) + 1
    return depths


def span_facts(span: Span) -> list[str]:
    """List short phrases for what a span did."""
    facts: list[str] = []
    if span.kind != "other":
        facts.append(span.kind)
    if span.documents:
        facts.append(format_count(len(span.documents), "document"))
    facts.append(format_duration(span.duration_ms))
    if span.error:
        facts.append(f"failed: {shorten(span.error, 200)}")
    return facts
