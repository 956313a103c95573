"""The routes for the stored reports of `playhead experiment`."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Path, Query, Response
from msgspec import Struct
from msgspec.structs import replace

from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.evals.experiments.report import ExperimentReport, Recommendation, Trial
from playhead.render.experiment_text import format_markdown
from playhead.replay.budget import TotalCost
from playhead.schemas.errors import NotFoundError
from playhead.schemas.jsontext import replace_surrogates
from playhead.store.read import get_report, list_reports

_TRIALS_PER_PAGE = 200

_ExperimentId = Annotated[str, Path(description="An experiment's id.")]

routes = RouteRegistry("Experiments")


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
    spent_at_least_usd: float = 0.0
    time: datetime | None = None

    @property
    def spending(self) -> TotalCost:
        return TotalCost(self.spent_usd, self.spent_at_least_usd)


class ExperimentList(Struct, frozen=True):
    """A list of experiments, newest first."""

    experiments: list[ExperimentSummary]


class ExperimentPage(Struct, frozen=True):
    """An experiment's latest report, and when it was stored."""

    time: datetime
    experiment: ExperimentReport
    has_trials: bool
    """Whether the trials behind its figures can be listed. They are stored once the command has ended."""


class TrialList(Struct, frozen=True, kw_only=True):
    """One page of the trials that a figure of an experiment counted."""

    id: str
    """The experiment's id."""
    name: str
    """The experiment's name."""
    trials: list[Trial]
    total: int
    """The number of such trials on all pages."""
    next: int | None
    """The `start` of the next page, if there is one."""


_TrialSelection = Literal["all", "judged", "passed", "tokens", "cost", "judged_cost"]
_TRIAL_SELECTIONS: dict[_TrialSelection, Callable[[Trial], bool]] = {
    "all": lambda trial: True,
    "judged": lambda trial: trial.passed is not None,
    "passed": lambda trial: trial.passed is True,
    "tokens": lambda trial: trial.tokens is not None,
    "cost": lambda trial: trial.cost_usd is not None,
    "judged_cost": lambda trial: trial.passed is not None and trial.cost_usd is not None,
}


@routes.page("/experiments", "experiments.html")
def experiments(services: AppServices) -> ExperimentList:
    """List the results of `playhead experiment`, newest first."""
    reports = list_reports(services.database(), ExperimentReport.KIND, ExperimentSummary)
    return ExperimentList([replace(summary, time=time) for time, summary in reports])


@routes.page("/experiments/{id}", "experiment.html")
def experiment(services: AppServices, id: _ExperimentId) -> ExperimentPage:
    """Get an experiment's report, which covers the trials that have finished so far."""
    time, report = get_report(services.database(), ExperimentReport.KIND, id, ExperimentReport)
    return ExperimentPage(time, replace(report, results=[]), has_trials=bool(report.results))


@routes.page("/experiments/{id}/trials", "experiment_trials.html")
def experiment_trials(
    services: AppServices,
    id: _ExperimentId,
    variant: Annotated[str, Query(description="Only the trials of this variant.")] = "",
    tier: Annotated[str, Query(description="Only the trials of this tier.")] = "",
    only: Annotated[
        _TrialSelection,
        Query(description="Only the trials that were `judged`, that `passed`, or whose `tokens` or `cost` are known."),
    ] = "all",
    start: Annotated[int, Query(ge=0, description="The position of the first trial to return, from 0.")] = 0,
) -> TrialList:
    """List up to 200 of the trials behind a figure of an experiment.

    Trials that were cut short, or were run again later, count in no figure and are left out.
    """
    _, report = get_report(services.database(), ExperimentReport.KIND, id, ExperimentReport)
    if report.trials and not report.results:
        raise NotFoundError(
            "this report has no list of trials, which is stored once its command ends. "
            f"The runs with the tag experiment={report.id} are its trials."
        )
    trials = list(filter(_TRIAL_SELECTIONS[only], report.results))
    if variant:
        trials = [trial for trial in trials if trial.variant == variant]
    if tier:
        trials = [trial for trial in trials if trial.tier == tier]
    end = start + _TRIALS_PER_PAGE
    next_start = end if end < len(trials) else None
    return TrialList(id=report.id, name=report.name, trials=trials[start:end], total=len(trials), next=next_start)


@routes.get("/api/experiments/{id}/report.md")
def experiment_markdown(services: AppServices, id: _ExperimentId) -> Response:
    """Get an experiment's report as Markdown."""
    markdown = format_markdown(experiment(services, id).experiment)
    return Response(replace_surrogates(markdown), media_type="text/plain")
