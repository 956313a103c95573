"""Replays from a step, and two runs side by side.

Two runs side by side.

What a replay from a step can be asked to do.
"""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import msgspec
from fastapi import Query, Response
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.reading.steps import final_destination
from playhead.dashboard.routes.parameters import Posted
from playhead.dashboard.routing import RouteRegistry, as_json
from playhead.dashboard.services import Services
from playhead.formats.recording import Recording
from playhead.replay.diff import DiffRow, RunDifference, diff_and_twins, is_not_checked_again, pairings_of
from playhead.replay.fork import (
    FROM_STEP_TAG,
    Fork,
    ForkCost,
    ForkRequest,
    Texts,
    UpstreamOption,
    offers_of,
    opening_at,
)
from playhead.replay.options import ReplayContext
from playhead.replay.recordings import check_playable, with_recorded_rules
from playhead.replay.report import ReplayReport, Verdict
from playhead.replay.run import REPORT_KIND
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import parse_posted_body
from playhead.schemas.readings import get_exchange_id
from playhead.schemas.runs import Run, RunSummary
from playhead.schemas.settings import Rules
from playhead.store import read as reading
from playhead.store.database import Database
from playhead.store.runs import served_models


class ReplayForm(Struct, frozen=True):
    run: RunSummary
    step: str
    n: int
    live_from: int  # the first step to be asked anew
    is_the_end: bool  # the run ends at this call; given a result, the model goes on from it instead
    recorded_model: str
    texts: Texts
    offers: list[UpstreamOption]
    cost: ForkCost | None  # with no change
    problem: str | None  # why the recorded model cannot be asked


class ForkPoint:
    def __init__(self, services: Services, step: str) -> None:
        database, self._services = services.recorder.current(), services
        self._run = reading.get_run(database, reading.stored_step(database, get_exchange_id(step)).run)
        self._recording = reading.get_recording(database, self._run.id, verify=False)
        check_playable(self._recording)
        self._opening = opening_at(self._run, self._recording, step)
        self._offers = offers_of(services.recorder.config, services.environment, served_models(database))

    def fork(self, wish: ForkRequest) -> Fork:
        recorder = self._services.recorder
        surroundings = ReplayContext({**self._services.environment, "PLAYHEAD_HOME": str(recorder.home.path)})
        return Fork(self._recording, self._opening, wish, surroundings, recorder.config, self._offers)

    def form(self) -> ReplayForm:
        opening, turn, cost, problem = self._opening, self._opening.turn, None, None
        try:
            cost = self.fork(ForkRequest()).cost()
        except PlayheadError as error:
            problem = str(error)
        return ReplayForm(
            self._run.summary(),
            opening.step.id,
            opening.step.n,
            turn.step.n,
            opening.goes_past_the_end,
            "/".join(filter(None, final_destination(turn.exchange, turn.step.requested_model))),
            opening.texts(),
            self._offers,
            cost,
            problem,
        )


class SideBySide(Struct, frozen=True):
    a: RunSummary
    b_id: str
    b: RunSummary | None = None  # None until the first of a replay is stored
    outcome: Verdict | None = None  # None while b is running
    headline: str = "The replay is running."
    is_running: bool = True
    can_stop: bool = True
    from_step: str | None = None  # of a, if b was started there
    report: ReplayReport | None = None  # if b is a replay of a, and has ended
    open_call: str | None = None  # the step of b that a replay broke off at, for want of its result
    ending: RunDifference | None = None  # if their failures differ
    is_unchecked: bool = False  # b could not have had a's failure, so it does not show that to be gone
    rows: Sequence[DiffRow] = ()


def side_by_side(services: Services, a: str, b: str) -> SideBySide:
    # Asked before the store is read, so that a replay which has ended is read whole.
    original, database = services.replays.original_of(b), services.recorder.current()
    if not (theirs := _run_so_far(database, b, may_lack=bool(original))):
        return SideBySide(reading.get_run(database, a or original or "").summary(), b)
    if not (a := a or theirs.replay_of or ""):
        raise PlayheadError(f"run {b} is no replay, so it has no original. Name the other run with a=ID.")
    ours, recordings = reading.get_run(database, a), reading.get_recordings(database, list({a, b}), verify=False)
    rules = with_recorded_rules(services.recorder.config, recordings[a]).rules or Rules()
    diff, twins = diff_and_twins((ours, recordings[a]), (theirs, recordings[b]), (), rules)
    report = _report_in(recordings[b])
    is_running = bool(original) or theirs.status == "running"
    ending = next((one for one in diff.partings if one.what == "error" and not is_running), None)
    rows = pairings_of(ours, theirs, twins, diff, report, is_running)
    view = SideBySide(ours.summary(), b, theirs.summary(), is_running=is_running, can_stop=bool(original), rows=rows)
    if theirs.replay_of == a:
        origin = next((step.id for step in ours.steps if str(step.n) == theirs.tags.get(FROM_STEP_TAG)), None)
        view = replace(view, report=report, from_step=origin)
    if is_running:
        return view if theirs.replay_of else replace(view, headline="The second run is still going.")
    if not theirs.cause and is_not_checked_again(ours, theirs):
        view, ending = replace(view, is_unchecked=True), None
    outcome, headline = _judged(view, ending)
    if outcome != "inconclusive":
        return replace(view, outcome=outcome, headline=headline, ending=ending)
    open_calls = (step.id for step in reversed(theirs.steps) if step.tool and step.tool.state == "unanswered")
    return replace(view, outcome=outcome, headline=headline, open_call=next(open_calls, None) if report else None)


def _judged(view: SideBySide, ending: RunDifference | None) -> tuple[Verdict, str]:
    if view.report and view.report.verdict == "inconclusive":
        return "inconclusive", f"The replay could not finish: {view.report.reason.rstrip('.')}."
    if view.from_step and not view.report:
        return "inconclusive", "The replay was stopped before its end. If nobody stopped it, see the server's log."
    if first := next((row for row in view.rows if row.is_first), None):
        where = f"step {first.a.n}" if first.a else f"step {first.b and first.b.n} of the second"
        return "different", f"The first difference is at {where}."
    if ending:
        return "different", "The two take the same steps, and end differently."
    return "same", "The two have the same prompts, calls, results and answers."


def _run_so_far(database: Database, id: str, may_lack: bool) -> Run | None:
    with contextlib.suppress(*[NotFoundError] * may_lack):
        return reading.get_run(database, id)
    return None


def _report_in(recording: Recording) -> ReplayReport | None:
    for event in reversed(recording.events):
        if event.kind == REPORT_KIND:
            with contextlib.suppress(msgspec.ValidationError):  # an edited tape may hold anything
                return msgspec.convert(event.data, ReplayReport)
    return None


class StartedReplay(Struct, frozen=True):
    run: str


def add_replays(site: RouteRegistry, services: Services) -> None:
    @site.page("/steps/{id}/replay", "replay.html", "Replays")
    def replay_form(id: str) -> ReplayForm:
        """Get what a replay from a step can change, and the models that it can use."""
        return ForkPoint(services, id).form()

    @site.private("POST", "steps/{id}/estimate")
    def estimate(id: str, body: Posted) -> Response:
        """The likely cost of a replay from a step. Nothing is sent."""
        wish = parse_posted_body(body or b"{}", ForkRequest)
        return as_json(ForkPoint(services, id).fork(wish).cost())

    @site.post("/api/steps/{id}/replay", "Replays", ForkRequest, 202)
    def replay(id: str, body: Posted) -> StartedReplay:
        """Start a replay from a step.

        It calls a model with the server's key, and runs no tool. Follow it at /api/diff?b=RUN.
        """
        wish = parse_posted_body(body or b"{}", ForkRequest)
        return StartedReplay(services.replays.start(ForkPoint(services, id).fork(wish).replay))

    @site.page("/diff", "diff.html", "Replays")
    def diff(
        b: Annotated[str, Query(description="A run's id.")],
        a: Annotated[str, Query(description="Another. The default is the run that b replays.")] = "",
    ) -> SideBySide:
        """Get two runs side by side."""
        return side_by_side(services, a, b)
