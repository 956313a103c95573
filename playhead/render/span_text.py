"""Formats the tree of a run's OpenTelemetry spans for the terminal."""

from collections.abc import Iterator

from playhead.analysis.formatting import shorten
from playhead.analysis.outline import outline
from playhead.analysis.span_tree import SpanRow, outline_with_spans, span_facts
from playhead.analysis.step_formatting import step_name
from playhead.schemas.runs import Run

_MAX_DEPTH = 8
_MAX_QUERY_LENGTH = 100


def format_span_tree(run: Run) -> Iterator[str]:
    """Yield a line for each span and each step. Yields nothing if the transcript already shows every span."""
    if all(span.step for span in run.spans):
        return
    yield "\nspans"
    for row in outline_with_spans(run, outline(run)):
        margin = "  " * (min(row.depth, _MAX_DEPTH) + 1)
        if not isinstance(row, SpanRow):
            yield f"{margin}{row.step.n}. {step_name(row.step)}"
            continue
        name = shorten(row.span.name, _MAX_QUERY_LENGTH)
        if row.span.query:
            name += f" “{shorten(row.span.query, _MAX_QUERY_LENGTH)}”"
        yield f"{margin}{name}: {', '.join(span_facts(row.span))}"
