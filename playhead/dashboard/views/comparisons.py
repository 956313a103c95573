"""Comparisons, and the runs behind each of their numbers."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from playhead.replay.comparing.report import Comparison, MetricRatio, Rate
from playhead.replay.comparing.selections import SELECTIONS
from playhead.replay.report import CallCounts
from playhead.schemas.errors import PlayheadError
from playhead.store.database import Database
from playhead.store.reports import get_report, list_reports

_PAGE = 100


class ComparisonSummary(Struct, frozen=True):
    id: str
    model: str
    runs: int
    counts: CallCounts
    agreement: Rate
    cost_usd: MetricRatio | None
    latency_ms: MetricRatio | None
    time: datetime | None = None


class Comparisons(Struct, frozen=True):
    comparisons: list[ComparisonSummary]


class ComparisonPage(Struct, frozen=True):
    time: datetime
    comparison: Comparison  # with only these of its results
    only: str
    title: str  # of the selection
    selected: int
    start: int
    next: int | None


def comparisons_in(database: Database) -> Comparisons:
    found = list_reports(database, Comparison.KIND, ComparisonSummary)
    return Comparisons([replace(summary, time=time) for time, summary in found])


def comparison_page(database: Database, id: str, only: str, start: int) -> ComparisonPage:
    if not (selection := SELECTIONS.get(only or "all")) or start < 0:
        raise PlayheadError(f"only is one of {', '.join(SELECTIONS)}, and start counts from 0.")
    time, whole = get_report(database, Comparison.KIND, id, Comparison)
    results = sorted(filter(selection.has, whole.results), key=lambda one: one.trial.verdict == "same")
    end = start + _PAGE
    shown = replace(whole, results=results[start:end])
    return ComparisonPage(time, shown, only, selection.title, len(results), start, end if end < len(results) else None)
