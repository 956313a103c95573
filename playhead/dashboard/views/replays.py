"""Two runs side by side."""

import contextlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from playhead.dashboard.services import Services
from playhead.replay.from_here.fork import FROM_STEP_TAG
from playhead.replay.judging.diff import RunDifference, diff_and_twins, is_not_checked_again
from playhead.replay.judging.side_by_side import DiffRow, pairings_of
from playhead.replay.recordings import with_recorded_rules
from playhead.replay.replaying import REPORT_KIND
from playhead.replay.report import ReplayReport, Verdict
from playhead.schemas.config import Rules
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, RunSummary
from playhead.store import reading
from playhead.store.database import Database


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
