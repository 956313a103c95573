"""What `playhead experiment` has found.

What `playhead compare` has found.

The list of experiments.

Comparisons, and the runs behind each of their numbers.
"""

from datetime import datetime
from typing import Annotated

from fastapi import Query, Response
from msgspec import Struct
from msgspec.structs import replace

from playhead.dashboard.routing import RouteRegistry
from playhead.dashboard.services import Services
from playhead.evals.compare import SELECTIONS, Comparison, MetricRatio, Rate
from playhead.evals.experiments.report import ExperimentReport, Verdict
from playhead.render.experiment_text import markdown_of
from playhead.replay.report import CallCounts
from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import replace_surrogates
from playhead.store.database import Database
from playhead.store.read import get_report, list_reports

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


class VariantSummary(Struct, frozen=True):
    verdict: Verdict


class ExperimentSummary(Struct, frozen=True):
    id: str
    name: str
    description: str
    complete: bool
    baseline: str
    tasks: int
    planned: int
    trials: int
    spent_usd: float | None
    variants: dict[str, VariantSummary]
    time: datetime | None = None


class Experiments(Struct, frozen=True):
    experiments: list[ExperimentSummary]


class ExperimentPage(Struct, frozen=True):
    time: datetime
    experiment: ExperimentReport


def experiments_in(database: Database) -> Experiments:
    found = list_reports(database, ExperimentReport.KIND, ExperimentSummary)
    return Experiments([replace(summary, time=time) for time, summary in found])


def experiment_page(database: Database, id: str) -> ExperimentPage:
    return ExperimentPage(*get_report(database, ExperimentReport.KIND, id, ExperimentReport))


def add_comparisons(site: RouteRegistry, services: Services) -> None:
    @site.page("/comparisons", "comparisons.html", "Replays")
    def comparisons() -> Comparisons:
        """List what `playhead compare` has found, newest first."""
        return comparisons_in(services.recorder.current())

    @site.page("/comparisons/{id}", "comparison.html", "Replays")
    def comparison(
        id: str, only: Annotated[str, Query(description=f"One of {', '.join(SELECTIONS)}.")] = "", start: int = 0
    ) -> ComparisonPage:
        """Get a comparison, with the runs behind one of its numbers."""
        return comparison_page(services.recorder.current(), id, only, start)


def add_experiments(site: RouteRegistry, services: Services) -> None:
    @site.page("/experiments", "experiments.html", "Experiments")
    def experiments() -> Experiments:
        """List what `playhead experiment` has found, newest first."""
        return experiments_in(services.recorder.current())

    @site.page("/experiments/{id}", "experiment.html", "Experiments")
    def experiment(id: str) -> ExperimentPage:
        """Get an experiment's report, as far as it has got."""
        return experiment_page(services.recorder.current(), id)

    @site.get("/api/experiments/{id}/report.md", "Experiments")
    def experiment_markdown(id: str) -> Response:
        """Get an experiment's report as Markdown."""
        text = markdown_of(experiment_page(services.recorder.current(), id).experiment)
        return Response(replace_surrogates(text), media_type="text/plain")
