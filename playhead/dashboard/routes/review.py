"""The review queue, in which a person scores runs one after another, and the evaluators' agreement with people."""

from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse
from msgspec import Struct

from playhead.analysis.conversation import read_conversation
from playhead.analysis.formatting import format_call
from playhead.analysis.transcript import TranscriptLine, clip_lines
from playhead.dashboard.permissions import check_permission
from playhead.dashboard.routes.filters import FigureScope
from playhead.dashboard.routing import (
    AppServices,
    FormFields,
    RouteRegistry,
    ScopeQuery,
)
from playhead.dashboard.services import Services
from playhead.formats.recording import Recording
from playhead.recorder import interventions
from playhead.schemas.callers import Permission
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_NOTE_LENGTH, Scored, ScoreRemoved
from playhead.schemas.runs import Run, RunSummary, Score
from playhead.schemas.steps import Step
from playhead.store.filters import RunFilter
from playhead.store.read import get_recording, get_run
from playhead.store.review import EvaluatorAgreement, Queue, find_run_to_review, measure_agreement

_MAX_MESSAGES = 300
_MAX_MESSAGE_LENGTH = 5000
_MAX_RESULT_LENGTH = 2000

routes = RouteRegistry("Review")


class ReviewMessage(Struct, frozen=True):
    """Something that the user or the agent said, or a tool call that the agent made."""

    step: str
    n: int
    line: TranscriptLine
    """The text. For a tool call, its kind is `result` or `error`, and its name is the call with its arguments."""


class ReviewedRun(Struct, frozen=True):
    """What a person needs to judge a run."""

    run: RunSummary
    scores: tuple[Score, ...]
    messages: list[ReviewMessage]
    omitted: int
    """The number of earlier messages that are left out."""
    overruled_by_pass: list[str]
    """The evaluators that have failed the run. To pass it overrules them."""


class ReviewPage(Struct, frozen=True):
    """One place in a review queue."""

    queue: Queue
    position: int
    total: int
    """The number of runs in the queue."""
    current: ReviewedRun | None
    """Null past the queue's end."""


class EvaluatorList(Struct, frozen=True):
    """The evaluators that have scored runs."""

    evaluators: list[EvaluatorAgreement]
    """Each evaluator, by name."""


@routes.page("/review", "review.html")
def review(
    services: AppServices,
    scope: ScopeQuery,
    queue: Annotated[
        Queue,
        Query(
            description="`open` has unscored runs and those on which a judge is unsure. `judged` has all judged runs."
        ),
    ] = "open",
    position: Annotated[int, Query(ge=0, le=10**9, description="The place in the queue, from 0.")] = 0,
) -> ReviewPage:
    """Get the next run that no person has given a verdict, with its conversation."""
    database = services.database()
    wanted = RunFilter(**vars(scope))
    found = find_run_to_review(database, wanted, queue, position)
    if found.run is None:
        return ReviewPage(queue, position, found.total, None)

    run = get_run(database, found.run)
    messages = _list_messages(run, get_recording(database, run.id, verify=False))
    shown = messages[-_MAX_MESSAGES:]
    current = ReviewedRun(run.summary(), run.scores, shown, len(messages) - len(shown), run.overruled_by_pass)
    return ReviewPage(queue, position, found.total, current)


@routes.page("/evaluators", "evaluators.html", stable=True)
def evaluators(
    services: AppServices,
    scope: FigureScope,
) -> EvaluatorList:
    """List how often each evaluator agrees with people.

    An evaluator's verdict on a run is compared with a person's verdict of the same name, or else with a person's
    verdict named `default`.
    """
    wanted = RunFilter(**vars(scope))
    return EvaluatorList(measure_agreement(services.database(), wanted))


@routes.unlisted("POST", "/review", needs=Permission.READ)
def submit_review(request: Request, services: AppServices, form: FormFields) -> Response:
    """Give or take back a verdict, and return to the same place in the queue."""
    check_permission(services.caller, Permission.SCORE)
    run = get_run(services.database(), form.get("run", ""))
    query = [(name, value) for name, value in parse_qsl(request.url.query) if name != "reviewed"]
    action = form.get("action")
    if action == "undo":
        _remove_verdicts(services, run)
    elif action in ("pass", "fail"):
        _give_verdict(services, run, action == "pass", form.get("note", ""))
        query.append(("reviewed", run.id))
    else:
        raise PlayheadError("the form names no action. Use one of its buttons.")
    return RedirectResponse(f"/review?{urlencode(query)}", 303)


def _give_verdict(services: Services, run: Run, passed: bool, note: str) -> None:
    if len(note) > MAX_NOTE_LENGTH:
        raise PlayheadError(f"a note may have {MAX_NOTE_LENGTH:,} characters. Go back, and shorten it.")
    names = ["default"]
    if passed:  # Otherwise an evaluator would keep a run failed that a person has just passed.
        names += run.overruled_by_pass
    for name in names:
        score = Scored(passed, name, note)
        interventions.record_score(
            services.recorder.home, run.id, score, services.recorder.config.redact, services.caller
        )


def _remove_verdicts(services: Services, run: Run) -> None:
    """Remove the verdicts that a review has given. A run in the queue had none from a person before."""
    for score in run.scores:
        if score.source == "person" and score.step is None and score.ok is not None:
            removal = ScoreRemoved(score.name)
            interventions.remove_score(
                services.recorder.home, run.id, removal, services.recorder.config.redact, services.caller
            )


def _list_messages(run: Run, recording: Recording) -> list[ReviewMessage]:
    """List the conversation with the tool calls between its messages, since a claim is judged against their results."""
    numbers = run.numbers
    messages = []
    for entry in read_conversation(run, recording).entries:
        [line] = clip_lines([TranscriptLine(entry.role, entry.text)], _MAX_MESSAGE_LENGTH)
        messages.append(ReviewMessage(entry.step, numbers[entry.step], line))
    messages += [ReviewMessage(step.id, step.n, _tool_line(step)) for step in run.steps if step.tool]
    return sorted(messages, key=lambda message: message.n)


def _tool_line(step: Step) -> TranscriptLine:
    assert step.tool
    call = format_call(step.tool.name, step.tool.arguments)
    kind = "error" if step.error else "result"
    [line] = clip_lines([TranscriptLine(kind, step.tool.result or "", call)], _MAX_RESULT_LENGTH)
    return line
