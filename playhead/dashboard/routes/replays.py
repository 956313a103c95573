"""The routes that replay a run from one of its steps, and that show two runs side by side.

A replay that starts here can change only the model and some texts. It cannot name a command, a Python mock or a URL,
and the URL in a recording is never called.
"""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import msgspec
from fastapi import Query, Response
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.formatting import format_duration, run_facts
from playhead.dashboard.replay_work import ForkPoint, ReplayWork
from playhead.dashboard.routes.jobs import quote_response
from playhead.dashboard.routing import AppServices, PostedBody, RouteRegistry, StepId, json_response
from playhead.dashboard.services import Services
from playhead.formats.recording import Recording
from playhead.replay.diff import DiffInput, RunDiffer, RunDifference, is_not_checked_again
from playhead.replay.diff_rows import DiffRow, build_diff_rows
from playhead.replay.fork import (
    FROM_STEP_TAG,
    EditableTexts,
    ForkCost,
    ForkRequest,
    ForkRequested,
    UpstreamOption,
)
from playhead.replay.recordings import read_run_as_paid, with_recorded_rules
from playhead.replay.report import ReplayReport, Verdict
from playhead.replay.run import REPORT_KIND
from playhead.schemas.callers import Permission
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import parse_posted_body
from playhead.schemas.readings import get_exchange_id
from playhead.schemas.runs import Run, RunSummary
from playhead.schemas.settings import Config, Rules
from playhead.store.read import get_events, get_recording, get_recordings, get_run, get_stored_step
from playhead.store.runs import find_run_id, get_summary

routes = RouteRegistry("Replays")


class ReplayForm(Struct, frozen=True):
    """What a replay from one step can change."""

    run: RunSummary
    step: str
    n: int
    live_from: int
    """The number of the first step that is sent to the model again."""
    is_the_end: bool
    """Whether the run ends at this tool call. If you supply its result, the model continues from there."""
    recorded_model: str
    texts: EditableTexts
    offers: list[UpstreamOption]
    cost: ForkCost | None
    """The likely cost of a replay that changes nothing."""
    problem: str | None
    """Why the recorded model cannot be called."""


class StartedReplay(Struct, frozen=True):
    """A replay that has started."""

    run: str
    """The id of the new run that records the replay."""


class SideBySide(Struct, frozen=True):
    """Two runs, `a` and `b`, with their steps aligned. Usually `b` is a replay of `a`."""

    a: RunSummary
    b_id: str
    b: RunSummary | None = None
    """Null until the start of the replay is stored."""
    outcome: Verdict | None = None
    """Null while `b` is running."""
    headline: str = "The replay is running."
    is_running: bool = True
    can_stop: bool = True
    from_step: str | None = None
    """The step of `a` from which `b` was started, if it was."""
    report: ReplayReport | None = None
    """The replay's report, if `b` is a replay of `a` and has ended."""
    open_call: str | None = None
    """The tool step of `b` at which the replay stopped because the recording has no result for that call."""
    ending: RunDifference | None = None
    """How the runs' failures differ, if they do."""
    is_unchecked: bool = False
    """Whether `b` could not have had the failure of `a`, and so does not show that the failure is fixed."""
    simulated_steps: Sequence[str] = ()
    """The ids of the steps, in either run, with a tool result or a user's turn that a model made up."""
    rows: Sequence[DiffRow] = ()
    a_totals: Sequence[str] = ()
    """The calls, tokens and cost of `a`, in words. They count every step, also one that a tape answered."""
    b_totals: Sequence[str] = ()
    """The same for `b`."""
    has_taped_steps: bool = False
    """Whether a tape answered a step of either run. Such a step counts at its recorded cost."""


class EarlierReplay(Struct, frozen=True):
    """What a replay was asked to change."""

    request: ForkRequest


@routes.page("/steps/{id}/replay", "replay.html", needs=Permission.MANAGE)
def replay_form(services: AppServices, id: StepId) -> ReplayForm:
    """Get the texts that a replay from a step can change, and the models that it can use."""
    point = _find_fork_point(services, id)
    cost = None
    problem = None
    try:
        cost = ReplayWork(point, ForkRequest()).fork.cost()
    except PlayheadError as error:
        problem = str(error)

    start = point.start
    return ReplayForm(
        run=point.run.summary(),
        step=start.step.id,
        n=start.step.n,
        live_from=start.turn.step.n,
        is_the_end=start.goes_past_the_end,
        recorded_model=point.recorded_model,
        texts=start.texts(),
        offers=point.upstreams,
        cost=cost,
        problem=problem,
    )


@routes.private("POST", "steps/{id}/estimate")
def estimate(services: AppServices, id: str, body: PostedBody) -> Response:
    """Return the likely cost of a replay from a step, without calling any model."""
    return quote_response(lambda: _prepare_replay(services, id, body))


@routes.post("/api/steps/{id}/replay", takes=ForkRequest, status=202)
def replay(services: AppServices, id: StepId, body: PostedBody) -> StartedReplay:
    """Start a replay from a step.

    The replay calls a model with the server's API key, and runs no tool. Anything that the body leaves out stays as it
    was recorded. Follow the replay's progress at `/api/diff?b=RUN`.
    """
    return StartedReplay(services.jobs.start(_prepare_replay(services, id, body)).id)


@routes.private("GET", "replays/{id:path}")
def earlier_replay(services: AppServices, id: str) -> Response:
    """Return the request of an earlier replay, for the form to start from. The stored copy is redacted, but it
    outlasts a restart.
    """
    database = services.database()
    get_summary(database, id)  # a deleted run's edits are not served
    job = services.jobs.find(id)
    if job and isinstance(job.request, ForkRequest):
        return json_response(EarlierReplay(job.request))
    stored = ForkRequested.find_latest(get_events(database, [id]))
    if not stored:
        raise NotFoundError(f"run {id[:100]} has no edits from the dashboard.")
    return json_response(EarlierReplay(stored.request))


@routes.page("/diff", "diff.html")
def diff(
    services: AppServices,
    b: Annotated[str, Query(description="The id of the second run, which is usually a replay.")],
    a: Annotated[str, Query(description="The id of the first run. The default is the run that `b` replays.")] = "",
) -> SideBySide:
    """Get two runs side by side, with their differences."""
    # Look this up before reading the store, so that a replay which ends in between is not shown as complete too early.
    job = services.jobs.find(b)
    running_original = job.run if job and job.state == "running" else None
    database = services.database()
    b = find_run_id(database, b) or b
    if a:
        a = find_run_id(database, a) or a
    try:
        run_b = get_run(database, b)
    except NotFoundError:
        if job and job.error:
            raise PlayheadError(f"the replay could not start: {job.error}") from None
        if not running_original:
            raise
        original = get_summary(database, a or running_original)
        return SideBySide(original, b, a_totals=run_facts(original))  # nothing of the replay is stored yet

    a_id = a or run_b.replay_of
    if not a_id:
        raise PlayheadError(f"run {b} is not a replay, so it has no original. Name the other run with a=ID.")
    run_a = get_run(database, a_id)
    recordings = get_recordings(database, list({a_id, b}), verify=False)
    rules = with_recorded_rules(services.recorder.config, recordings[a_id]).rules or Rules()
    input_a = DiffInput(run_a, recordings[a_id])
    input_b = DiffInput(run_b, recordings[b])
    differ = RunDiffer(input_a, input_b, (), rules)
    view = _build_side_by_side(run_a, run_b, differ, _find_report(recordings[b]), can_stop=bool(running_original))
    view = _with_totals(view, input_a, input_b, services.recorder.config)
    if job and job.error:
        return replace(view, headline=f"The replay could not finish: {job.error}")
    return view


def _find_fork_point(services: Services, step_id: str) -> ForkPoint:
    database = services.database()
    run_id = get_stored_step(database, get_exchange_id(step_id)).run
    return ForkPoint(services, get_run(database, run_id), get_recording(database, run_id, verify=False), step_id)


def _prepare_replay(services: Services, step_id: str, body: bytes) -> ReplayWork:
    request = parse_posted_body(body or b"{}", ForkRequest)
    return ReplayWork(_find_fork_point(services, step_id), request)


def _find_report(recording: Recording) -> ReplayReport | None:
    """Return the latest report that a replay stored with its run."""
    for event in reversed(recording.events):
        if event.kind == REPORT_KIND:
            with contextlib.suppress(msgspec.ValidationError):  # an edited tape may hold anything
                return msgspec.convert(event.data, ReplayReport)
    return None


def _build_side_by_side(a: Run, b: Run, differ: RunDiffer, report: ReplayReport | None, can_stop: bool) -> SideBySide:
    is_running = can_stop or b.status == "running"
    rows = build_diff_rows(a, b, differ.step_pairs, differ.diff, report, is_running)
    view = SideBySide(a.summary(), b.id, b.summary(), is_running=is_running, can_stop=can_stop, rows=rows)
    view = replace(view, simulated_steps=[step.id for step in (*a.steps, *b.steps) if step.simulated])
    if b.replay_of == a.id:
        view = replace(view, report=report, from_step=_find_fork_step(a, b))

    if is_running:
        return view if b.replay_of else replace(view, headline="The second run is still going.")

    if not b.cause and is_not_checked_again(a, b):
        view = replace(view, is_unchecked=True)
    if headline := _explain_unfinished_replay(view):
        open_call = _find_unanswered_call(b) if report and _has_stopped_for_a_result(report) else None
        return replace(view, outcome="inconclusive", headline=headline, open_call=open_call)

    if not view.is_unchecked:
        failure_changes = (difference for difference in differ.diff.partings if difference.what == "error")
        view = replace(view, ending=next(failure_changes, None))
    if headline := _explain_difference(view):
        return replace(view, outcome="different", headline=headline)
    return replace(view, outcome="same", headline="The two have the same prompts, calls, results and answers.")


def _with_totals(view: SideBySide, a: DiffInput, b: DiffInput, config: Config) -> SideBySide:
    """Add totals that can be compared. A step from a tape is free and instant, which would flatter a replay."""
    if not any(step.replayed for step in (*a.run.steps, *b.run.steps)):
        return replace(view, a_totals=run_facts(a.run), b_totals=run_facts(b.run))
    a_totals = _list_totals_as_paid(a, config)
    b_totals = _list_totals_as_paid(b, config)
    return replace(view, a_totals=a_totals, b_totals=b_totals, has_taped_steps=True)


def _list_totals_as_paid(side: DiffInput, config: Config) -> list[str]:
    """List a run's totals as if no tape had answered it. How long that would have taken is not known."""
    paid: Run = side.run
    if any(step.replayed for step in paid.steps):
        paid = read_run_as_paid(side.recording, config)
    return [fact for fact in run_facts(paid) if fact != format_duration(paid.duration_ms)]


def _find_fork_step(original: Run, fork: Run) -> str | None:
    number = fork.tags.get(FROM_STEP_TAG)
    return next((step.id for step in original.steps if str(step.n) == number), None)


def _has_stopped_for_a_result(report: ReplayReport) -> bool:
    """Return whether the replay could have gone on with a tool's result. At a limit, it could not."""
    return report.lacks_tool_result or bool(report.simulation and report.simulation.failure)


def _find_unanswered_call(run: Run) -> str | None:
    """Return the id of a run's last tool call that has no result."""
    for step in reversed(run.steps):
        if step.tool and step.tool.state == "unanswered":
            return step.id
    return None


def _explain_unfinished_replay(view: SideBySide) -> str | None:
    if view.report and view.report.verdict == "inconclusive":
        return f"The replay could not finish: {view.report.reason.rstrip('.')}."
    if view.from_step and not view.report:
        return "The replay was stopped before its end. If nobody stopped it, see the server's log."
    return None


def _explain_difference(view: SideBySide) -> str | None:
    first = next((row for row in view.rows if row.is_first), None)
    if first and first.a:
        return f"The first difference is at step {first.a.n}."
    if first and first.b:
        return f"The first difference is at step {first.b.n} of the second."
    if view.ending:
        return "The two take the same steps, and end differently."
    return None
