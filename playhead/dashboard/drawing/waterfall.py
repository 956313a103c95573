"""Where each step's bar lies on a run's time, and how a context's bar is shared out. Both are in percent."""

from collections.abc import Iterator
from typing import NamedTuple

from playhead.analysis.context_fill import ContextUsage
from playhead.schemas.runs import RunSummary, Step

_NARROWEST = 1.5


class Bar(NamedTuple):
    x: float
    width: float


class Share(NamedTuple):
    name: str
    characters: int
    x: float
    width: float


def bar_of(step: Step, run: RunSummary) -> Bar:
    whole, offset = max(run.duration_ms, 1), (step.started_at - run.started_at).total_seconds() * 1000
    x = max(0.0, min(100 - _NARROWEST, 100 * offset / whole))
    width = 100 if step.in_flight else max(_NARROWEST, 100 * (step.latency_ms or 0) / whole)
    return Bar(round(x, 1), round(min(width, 100 - x), 1))


def shares_of(fill: ContextUsage) -> Iterator[Share]:
    sizes = {"system": fill.system, "tools": fill.tools, "history": fill.history, "results": fill.results}
    whole, x = sum(sizes.values()), 0.0
    for name, size in sizes.items():
        if size:
            yield Share(name, size, round(x, 1), round(100 * size / whole, 1))
            x += 100 * size / whole
