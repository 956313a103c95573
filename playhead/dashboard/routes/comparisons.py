"""The routes for comparisons: starting and resuming them, and their stored reports."""

from datetime import datetime
from typing import Annotated

from fastapi import Path, Query, Request, Response
from fastapi.responses import RedirectResponse
from msgspec import Struct, field
from msgspec.structs import replace

from playhead.dashboard.compare_work import (
    CompareRequest,
    ResumeRequest,
    explain_resuming_elsewhere,
    find_first_call,
    prepare_comparison,
    prepare_resuming,
)
from playhead.dashboard.jobs import Job, PaidWork
from playhead.dashboard.routes.filters import RunFilterQuery
from playhead.dashboard.routes.jobs import quote_response
from playhead.dashboard.routing import AppServices, PostedBody, RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import quote_segment, render_page
from playhead.evals.compare_progress import (
    CompareProgress,
    ComparisonStatus,
    is_being_run,
    list_unfinished,
    lock_comparison,
)
from playhead.evals.comparison import (
    SELECTIONS,
    Comparison,
    MetricName,
    MetricRatio,
    Rate,
    describe_candidate,
    format_spent,
)
from playhead.replay.report import VerdictCounts
from playhead.schemas.callers import Permission
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import parse_posted_body
from playhead.schemas.exchange import now
from playhead.store.filters import MAX_RUNS, RunFilter
from playhead.store.read import get_report, list_reports
from playhead.store.runs import find_finished_runs, get_summaries

_RUNS_PER_PAGE = 100

_ComparisonId = Annotated[str, Path(description="A comparison's id.")]

routes = RouteRegistry("Replays")


# Starting a comparison


@routes.post("/api/comparisons", takes=CompareRequest, status=202, stable=False)
def start_comparison(services: AppServices, run_filter: RunFilterQuery, body: PostedBody) -> Job:
    """Start a job that replays the runs of a filtered list on another model, or with an edit.

    It takes the filters of the list of runs, and leaves out replays, trials and runs that have not ended. The replays
    use the server's API keys, and run no tool. The job's result has the id of the `comparison`.
    """
    return services.jobs.start(_prepare_new(services, run_filter, body))


@routes.private("POST", "comparisons")
def estimate_comparison(services: AppServices, run_filter: RunFilterQuery, body: PostedBody) -> Response:
    """Return the likely cost of a comparison, without calling any model."""
    return quote_response(lambda: _prepare_new(services, run_filter, body))


def _prepare_new(services: Services, run_filter: RunFilter, body: bytes) -> PaidWork:
    return prepare_comparison(services, run_filter, parse_posted_body(body or b"{}", CompareRequest))


@routes.unlisted("GET", "/comparisons/new", needs=Permission.MANAGE)
def comparison_form(request: Request, services: AppServices, run_filter: RunFilterQuery) -> Response:
    # The form keeps to the runs that it showed, even if more are recorded before it is sent.
    until = run_filter.until or now().isoformat()
    run_ids = find_finished_runs(services.database(), run_filter, MAX_RUNS + 1)
    return render_page(
        request,
        "comparison_form.html",
        until=until,
        matching=len(run_ids),
        most=MAX_RUNS,
        defaults=CompareRequest(),
        first_call=find_first_call(services, run_ids),
        offers=services.upstream_options(),
        evaluators=list(services.recorder.config.evaluators),
    )


# Unfinished comparisons


class UnfinishedComparison(Struct, frozen=True, kw_only=True):
    """A comparison that is running or was interrupted."""

    id: str
    """The comparison's id."""
    candidate: str
    """The model and the edits that it tries, in words."""
    runs: int
    """How many runs it compares."""
    started_at: datetime
    """When it was last started or resumed."""
    is_running: bool
    """Whether a job or a terminal is running it."""
    job: str | None
    """The id of the server's job that is running it, if one is."""
    status: ComparisonStatus
    """How far it has got."""
    budget: float | None
    """The budget that it last had, in US dollars."""
    obstacle: str | None
    """Why the dashboard cannot resume it. Null if it can."""
    command_line: str | None
    """The command line that resumes it, if a terminal started it."""


def _describe_unfinished(services: Services, progress: CompareProgress) -> UnfinishedComparison:
    plan = progress.plan
    assert plan
    job = services.jobs.find_running(progress.path)
    is_running = job is not None or is_being_run(progress.path)
    return UnfinishedComparison(
        id=progress.id,
        candidate=plan.candidate,
        runs=len(progress.runs),
        started_at=plan.started_at,
        is_running=is_running,
        job=job.id if job else None,
        status=progress.status(is_running),
        budget=plan.budget,
        obstacle=None if plan.replay_options else explain_resuming_elsewhere(plan),
        command_line=plan.invocation.command_line if plan.invocation else None,
    )


def _list_progresses(services: Services) -> list[CompareProgress]:
    """Return the unfinished comparisons that the caller may see. They are files in the home, and not in the store."""
    unfinished = list_unfinished(services.recorder.home.comparisons)
    return [progress for progress in unfinished if services.caller.can_reach(progress.project)]


def _find_progress(services: Services, comparison_id: str) -> CompareProgress | None:
    return next((progress for progress in _list_progresses(services) if progress.id == comparison_id), None)


def _get_progress(services: Services, comparison_id: str) -> CompareProgress:
    progress = _find_progress(services, comparison_id)
    if not progress:
        raise NotFoundError(f"there is no unfinished comparison '{comparison_id[:100]}'. Comparisons lists them.")
    return progress


@routes.post("/api/comparisons/{id}/resume", takes=ResumeRequest, status=202, stable=False)
def resume_comparison(services: AppServices, id: _ComparisonId, body: PostedBody) -> Job:
    """Start a job that makes the replays which an interrupted comparison still lacks, on the same runs."""
    return services.jobs.start(_prepare_rest(services, id, body))


@routes.private("POST", "comparisons/{id}/resume")
def estimate_rest(services: AppServices, id: str, body: PostedBody) -> Response:
    """Return the likely cost of the rest of a comparison, without calling any model."""
    return quote_response(lambda: _prepare_rest(services, id, body))


def _prepare_rest(services: Services, comparison_id: str, body: bytes) -> PaidWork:
    request = parse_posted_body(body or b"{}", ResumeRequest)
    return prepare_resuming(services, _get_progress(services, comparison_id), request)


@routes.unlisted("GET", "/comparisons/{id}/resume", needs=Permission.MANAGE)
def resume_form(request: Request, services: AppServices, id: str) -> Response:
    progress = _find_progress(services, id)
    if not progress:  # it has finished meanwhile
        return RedirectResponse(f"/comparisons/{quote_segment(id)}", 303)
    unfinished = _describe_unfinished(services, progress)
    if unfinished.job:
        return RedirectResponse(f"/jobs/{unfinished.job}", 303)
    return render_page(request, "comparison_resume.html", comparison=unfinished)


@routes.unlisted("POST", "/comparisons/{id}/discard")
def discard(services: AppServices, id: str) -> Response:
    """Carry out the Discard button: forget a comparison's progress. Its replays and any report stay."""
    progress = _get_progress(services, id)
    with lock_comparison(progress.path):
        progress.remove()
    return RedirectResponse("/comparisons", 303)


# Reports


class ComparisonSummary(Struct, frozen=True):
    """The fields of a comparison's report that the list shows, and when the report was stored."""

    id: str
    model: str
    runs: int
    counts: VerdictCounts
    agreement: Rate
    cost_usd: MetricRatio | None
    tokens: MetricRatio | None
    latency_ms: MetricRatio | None
    spent_usd: float | None
    spent_is_a_bound: bool
    spent_at_least_usd: float = 0.0
    edited: list[str] = field(default_factory=list)
    time: datetime | None = None

    @property
    def candidate(self) -> str:
        return describe_candidate(self.model, self.edited)

    @property
    def spent_text(self) -> str:
        return format_spent(self.spent_usd, self.spent_at_least_usd, self.spent_is_a_bound)


class ComparisonList(Struct, frozen=True):
    """Lists of comparisons, newest first."""

    comparisons: list[ComparisonSummary]
    """Those that have a report."""
    unfinished: list[UnfinishedComparison]
    """Those that are running or were interrupted. One that ran out of budget has a report too."""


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
    deleted: int
    """How many runs were deleted since. The figures still count them, but they have no row."""
    is_unfinished: bool
    """Whether it has replays left, for which it can be resumed."""
    failed_originals: list[str]
    """The ids of this page's recorded runs that went wrong. A replay that does the same as one is no success."""


@routes.page("/comparisons", "comparisons.html")
def comparisons(services: AppServices) -> ComparisonList:
    """List the comparisons, newest first, including those that are running or were interrupted."""
    # These are read first, so that one which ends meanwhile is in either list.
    unfinished = [_describe_unfinished(services, progress) for progress in _list_progresses(services)]
    unfinished.sort(key=lambda comparison: comparison.started_at, reverse=True)
    reports = list_reports(services.database(), Comparison.KIND, ComparisonSummary)
    return ComparisonList([replace(summary, time=time) for time, summary in reports], unfinished)


@routes.page("/comparisons/{id}", "comparison.html")
def comparison(
    services: AppServices,
    id: _ComparisonId,
    only: Annotated[str, Query(description=f"Which runs to include: {', '.join(SELECTIONS)}.")] = "",
    start: Annotated[int, Query(description="The position of the first run to return, from 0.")] = 0,
    sort: Annotated[MetricName | None, Query(description="Put the replays with the most of this first.")] = None,
) -> ComparisonPage:
    """Get a comparison, with up to 100 of the runs behind one of its numbers."""
    database = services.database()
    selection = SELECTIONS.get(only or "all")
    if selection is None or start < 0:
        raise PlayheadError(f"only is one of {', '.join(SELECTIONS)}, and start counts from 0.")

    time, report = get_report(database, Comparison.KIND, id, Comparison)
    selected = list(filter(selection.includes, report.results))
    selected.sort(key=lambda result: result.trial.verdict == "same")  # the runs that need a look come first
    if sort:
        selected.sort(key=lambda result: result.trial.before_and_after(sort)[1] or 0, reverse=True)
    end = start + _RUNS_PER_PAGE
    originals = get_summaries(database, [result.run for result in selected[start:end]])
    return ComparisonPage(
        time=time,
        comparison=replace(report, results=selected[start:end]),
        only=only,
        title=selection.title,
        selected=len(selected),
        start=start,
        next=end if end < len(selected) else None,
        deleted=report.runs - len(report.results),
        is_unfinished=_find_progress(services, report.id) is not None,
        failed_originals=sorted(run.id for run in originals if run.cause and not run.passed),
    )
