"""The routes for the stored reports of `playhead compare` and `playhead experiment`."""

from datetime import datetime
from typing import Annotated

from fastapi import Path, Query, Response
from msgspec import Struct
from msgspec.structs import replace

from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.evals.comparison import SELECTIONS, Comparison, MetricRatio, Rate
from playhead.evals.experiments.report import ExperimentReport, Recommendation
from playhead.render.experiment_text import format_markdown
from playhead.replay.report import VerdictCounts
from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import replace_surrogates
from playhead.store.read import get_report, list_reports

_RUNS_PER_PAGE = 100

_ExperimentId = Annotated[str, Path(description="An experiment's id.")]

comparison_routes = RouteRegistry("Replays")
experiment_routes = RouteRegistry("Experiments")


class ComparisonSummary(Struct, frozen=True):
    """The fields of a comparison's report that the list shows, and when the report was stored."""

    id: str
    model: str
    runs: int
    counts: VerdictCounts
    agreement: Rate
    cost_usd: MetricRatio | None
    latency_ms: MetricRatio | None
    time: datetime | None = None


class ComparisonList(Struct, frozen=True):
    """A list of comparisons, newest first."""

    comparisons: list[ComparisonSummary]


class ComparisonPage(Struct, frozen=True):
    """A comparison, with one page of the runs in a selection."""

    time: datetime
    comparison: Comparison
    """The report, whose `results` has only this page's runs."""
    only: str
    title: str
    """What the selected runs have in common."""
    selected: int
    """The number of selected runs on all pages."""
    start: int
    next: int | None
    """The `start` of the next page, if there is one."""


@comparison_routes.page("/comparisons", "comparisons.html")
def comparisons(services: AppServices) -> ComparisonList:
    """List the results of `playhead compare`, newest first."""
    reports = list_reports(services.database(), Comparison.KIND, ComparisonSummary)
    return ComparisonList([replace(summary, time=time) for time, summary in reports])


@comparison_routes.page("/comparisons/{id}", "comparison.html")
def comparison(
    services: AppServices,
    id: Annotated[str, Path(description="A comparison's id.")],
    only: Annotated[str, Query(description=f"Which runs to include: {', '.join(SELECTIONS)}.")] = "",
    start: Annotated[int, Query(description="The position of the first run to return, from 0.")] = 0,
) -> ComparisonPage:
    """Get a comparison, with up to 100 of the runs behind one of its numbers."""
    database = services.database()
    selection = SELECTIONS.get(only or "all")
    if selection is None or start < 0:
        raise PlayheadError(f"only is one of {', '.join(SELECTIONS)}, and start counts from 0.")

    time, report = get_report(database, Comparison.KIND, id, Comparison)
    selected = list(filter(selection.includes, report.results))
    selected.sort(key=lambda result: result.trial.verdict == "same")  # the runs that need a look come first
    end = start + _RUNS_PER_PAGE
    return ComparisonPage(
        time=time,
        comparison=replace(report, results=selected[start:end]),
        only=only,
        title=selection.title,
        selected=len(selected),
        start=start,
        next=end if end < len(selected) else None,
    )


class VariantSummary(Struct, frozen=True):
    """The recommendation for one variant of an experiment."""

    verdict: Recommendation


class ExperimentSummary(Struct, frozen=True):
    """The fields of an experiment's report that the list shows, and when the report was stored."""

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


class ExperimentList(Struct, frozen=True):
    """A list of experiments, newest first."""

    experiments: list[ExperimentSummary]


class ExperimentPage(Struct, frozen=True):
    """An experiment's latest report, and when it was stored."""

    time: datetime
    experiment: ExperimentReport


@experiment_routes.page("/experiments", "experiments.html")
def experiments(services: AppServices) -> ExperimentList:
    """List the results of `playhead experiment`, newest first."""
    reports = list_reports(services.database(), ExperimentReport.KIND, ExperimentSummary)
    return ExperimentList([replace(summary, time=time) for time, summary in reports])


@experiment_routes.page("/experiments/{id}", "experiment.html")
def experiment(services: AppServices, id: _ExperimentId) -> ExperimentPage:
    """Get an experiment's report, which covers the trials that have finished so far."""
    time, report = get_report(services.database(), ExperimentReport.KIND, id, ExperimentReport)
    return ExperimentPage(time, report)


@experiment_routes.get("/api/experiments/{id}/report.md")
def experiment_markdown(services: AppServices, id: _ExperimentId) -> Response:
    """Get an experiment's report as Markdown."""
    markdown = format_markdown(experiment(services, id).experiment)
    return Response(replace_surrogates(markdown), media_type="text/plain")
