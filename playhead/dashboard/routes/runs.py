"""The routes for one run and its page.

A run's page initially has only about 50 steps around the cause, so that even a very large run opens quickly. The page's
script loads the other steps as they scroll into view.
"""

import itertools
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Annotated, NamedTuple

from fastapi import Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct

from playhead.analysis.error_path import findings_off_the_path
from playhead.analysis.outline import OutlineRow, outline
from playhead.analysis.runs import step_numbers
from playhead.analysis.span_tree import SpanRow, outline_with_spans
from playhead.analysis.transcript import Transcript, Turn, build_transcript, required_exchanges
from playhead.analysis.why.explain import has_failed
from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import quote_segment, render_page
from playhead.evals.suites.file import tape_name
from playhead.formats.tape import serialize_tape
from playhead.replay.recordings import apply_redaction
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.evaluations import Evaluated
from playhead.schemas.exchange import now
from playhead.schemas.runs import Run, RunSummary, Score
from playhead.schemas.steps import Step
from playhead.store.database import Database
from playhead.store.filters import RunFilter
from playhead.store.read import get_calls, get_events, get_run
from playhead.store.runs import find_run_id, get_summary, list_runs, resolve_run
from playhead.store.versions import get_playable
from playhead.store.why import explain_run

routes = RouteRegistry("Runs")

_STEPS_PER_SECTION = 25
_MAX_STEPS_PER_LOAD = 100
_MAX_REPLAYS_LISTED = 5
_MAX_STEPS_EXPLAINED_AT_ONCE = 100
_MAX_CHAT_PAUSE = timedelta(hours=1)

RunId = Annotated[
    str,
    Path(
        description="A run's whole id, percent-encoded including any slashes, or `last`. "
        "You can leave out its `@PROJECT:` unless several of your projects have such a run."
    ),
]


@routes.get("/api/runs/{id:path}/transcript", stable=False)
def transcript(
    services: AppServices,
    id: RunId,
    start: Annotated[int, Query(description="The position of the first step to return, from 0.")] = 0,
    count: Annotated[
        int | None, Query(description="How many steps to return. With fewer steps, texts are shortened less.")
    ] = None,
) -> Transcript:
    """Get a run's transcript, as its page shows it.

    It has only what is new at each step, in the order of the run's tree. Long texts are shortened.
    """
    database = services.database()
    if start < 0 or (count is not None and count < 1):
        raise PlayheadError("start counts from 0, and count must be 1 or more.")
    found = read_run(database, id)
    rows = list(outline(found))[start:]
    return read_transcript(database, found, rows[:count])


@routes.get("/api/runs/{id:path}/tape")
def tape(services: AppServices, id: RunId) -> Response:
    """Download a run as a tape, as `playhead export` writes it.

    The [redact] settings apply to it.
    """
    run_id = read_summary(services, id).id
    headers = {"content-disposition": f'attachment; filename="{tape_name(run_id)}.jsonl"'}
    return StreamingResponse(read_tape_lines(services, run_id), headers=headers, media_type="application/jsonl")


def read_tape_lines(services: Services, run_id: str) -> Iterator[bytes]:
    """Read a run, and return the lines of its tape, to which the [redact] settings have applied."""
    recording = get_playable(services.database(), run_id)
    return serialize_tape(apply_redaction(recording, services.recorder.config.redact), step_numbers(recording))


class MissingVerdict(Struct, frozen=True):
    """An evaluator whose latest attempt at a run gave no verdict."""

    name: str
    """The evaluator's name."""
    reason: str
    """Why it gave no verdict."""
    time: datetime
    """When the attempt ended."""


class ScoreList(Struct, frozen=True):
    """What people, evaluators and checks have said about a run."""

    scores: Sequence[Score]
    """The scores of the run and of its steps."""
    no_verdicts: Sequence[MissingVerdict]
    """The evaluators that tried to score the run, and could not."""


@routes.get("/api/runs/{id:path}/scores")
def scores(services: AppServices, id: RunId) -> ScoreList:
    """Get a run's scores, and the evaluators that gave it no verdict."""
    database = services.database()
    found = read_run(database, id)
    return ScoreList(found.scores, _find_no_verdicts(database, found.id))


def _find_no_verdicts(database: Database, run_id: str) -> list[MissingVerdict]:
    by_name = {}
    for event in get_events(database, [run_id]):
        attempt = Evaluated.from_event(event)
        if attempt and attempt.state == "no_verdict":
            by_name[attempt.name] = MissingVerdict(attempt.name, attempt.reason, event.time)
        elif attempt and attempt.state == "scored":
            by_name.pop(attempt.name, None)
    return list(by_name.values())


# This comes after the routes above, because its path matches theirs too.
@routes.get("/api/runs/{id:path}")
def run(services: AppServices, id: RunId) -> Run:
    """Get a run, with its steps and findings."""
    return read_run(services.database(), id)


@routes.unlisted("GET", "/runs/{id:path}")
def run_page(request: Request, services: AppServices, id: str) -> Response:
    database = services.database()
    detail = _read_run_detail(database, id)
    # Explaining a run reads it again, along with its passing runs. So a long run's page loads the answer afterwards.
    explanation = None
    if has_failed(detail.run) and detail.run.step_count <= _MAX_STEPS_EXPLAINED_AT_ONCE:
        explanation = explain_run(database, detail.run.id)
    return render_page(
        request,
        "run.html",
        f"/api/runs/{quote_segment(id)}/transcript",
        detail=detail,
        shown_project=detail.run.project if services.projects_to_tell_apart() else "",
        has_failed=has_failed(detail.run),
        explanation=explanation,
        jobs=[job for job in services.jobs.newest_first() if job.run == detail.run.id and job.kind != "replay"],
        steps={step.id: step for step in detail.run.steps},
        no_verdicts=_find_no_verdicts(database, detail.run.id),
        other_findings=findings_off_the_path(detail.run),
        has_original=_has_original(database, detail.run),
        has_replays=bool(list_runs(database, RunFilter(replay_of=detail.run.id, limit=1)).runs),
        # The many replays of a proof would push out those that the user made.
        replays=list_runs(database, RunFilter(replay_of=detail.run.id, batches=False, limit=_MAX_REPLAYS_LISTED)),
    )


def _has_original(database: Database, replay: Run) -> bool:
    """Return whether a run replays a stored run. Its original may have been deleted, or may be only on a tape."""
    if not replay.replay_of:
        return False
    try:
        get_summary(database, replay.replay_of)
    except NotFoundError:
        return False
    return True


@routes.private("GET", "runs/{id:path}")
def transcript_section(request: Request, services: AppServices, id: str, start: int, count: int) -> Response:
    """Render some steps of a long run, for its page to insert when they scroll into view."""
    view = transcript(services, id, start, min(count, _MAX_STEPS_PER_LOAD))
    return render_page(request, "transcript_section.html", view=view)


def resolve_run_id(database: Database, name: str) -> str:
    """Resolve `last`, or an id without its project, to a run's id.

    Prefixes are not resolved, since a deleted run's URL must not lead to another run.
    """
    if name == "last":
        return resolve_run(database, name)
    return find_run_id(database, name) or name


def read_run(database: Database, name: str) -> Run:
    return get_run(database, resolve_run_id(database, name))


def read_summary(services: Services, name: str) -> RunSummary:
    database = services.database()
    return get_summary(database, resolve_run_id(database, name))


class TranscriptSection(NamedTuple):
    """Consecutive steps of a run's page, which are loaded and refreshed together."""

    start: int
    rows: Sequence[OutlineRow]
    turns: Sequence[Turn]
    """The steps' content. It is empty if the page's script is to load it."""
    is_before_cause: bool

    @property
    def fingerprint(self) -> str:
        """A value that changes when the page must load this section again."""
        states = tuple((row.step.n, _is_unfinished(row.step)) for row in self.rows)
        return f"{hash(states) % 2**32:x}"


def _is_unfinished(step: Step) -> bool:
    awaits_result = step.tool is not None and step.tool.result is None
    return step.in_flight or awaits_result


class RunDetail(NamedTuple):
    """What a run's page shows. `rows` has every step, and `transcript` has only the steps that load with the page."""

    run: Run
    transcript: Transcript
    rows: list[OutlineRow]
    sections: list[TranscriptSection]

    @property
    def rows_with_spans(self) -> list[OutlineRow | SpanRow]:
        return list(outline_with_spans(self.run, self.rows))

    @property
    def may_continue(self) -> bool:
        """Whether the run may get more steps. Between two turns of a chat, a run looks as if it had ended."""
        if self.run.status == "running":
            return True
        return self.run.command is None and now() - self.run.ended_at < _MAX_CHAT_PAUSE

    @property
    def replay_step(self) -> Step | None:
        """The best step to replay a failed run from."""
        cause = self.run.cause
        if cause is None:
            return None
        steps: dict[str | None, Step] = {step.id: step for step in self.run.steps}
        cause_step = steps.get(cause.step)
        if cause_step is None:  # the cause is not in any step, as with a failing score
            api_calls = [step for step in self.run.steps if step.api]
            return api_calls[-1] if api_calls and self.run.model_calls else None
        if cause_step.tool and cause.kind in ("bad_arguments", "unknown_tool", "failed_score"):
            return steps.get(cause_step.parent, cause_step)  # the model call that made the wrong tool call
        return cause_step


def _read_run_detail(database: Database, name: str) -> RunDetail:
    found = read_run(database, name)
    rows = list(outline(found))
    cause_index = _find_cause_row(found, rows)

    # The page comes with two sections: the one with the cause and the next, or else the last two.
    last_section = (len(rows) - 1) // _STEPS_PER_SECTION
    first_section = max(0, min(cause_index // _STEPS_PER_SECTION, last_section - 1))
    first_loaded = first_section * _STEPS_PER_SECTION
    loaded = read_transcript(database, found, rows[first_loaded : first_loaded + 2 * _STEPS_PER_SECTION])

    # A section also starts at the cause, so that the page can fold away everything before it.
    boundaries = sorted({*range(0, len(rows), _STEPS_PER_SECTION), cause_index, len(rows)})
    sections = []
    for start, end in itertools.pairwise(boundaries):
        turns = loaded.turns[start - first_loaded : end - first_loaded] if start >= first_loaded else []
        sections.append(TranscriptSection(start, rows[start:end], turns, is_before_cause=end <= cause_index))
    return RunDetail(found, loaded, rows, sections)


def _find_cause_row(found: Run, rows: Sequence[OutlineRow]) -> int:
    """Return the index of the row with the run's cause, or 0 if there is none."""
    if found.cause is None:
        return 0
    return next((index for index, row in enumerate(rows) if row.step.id == found.cause.step), 0)


def read_transcript(database: Database, found: Run, rows: Sequence[OutlineRow]) -> Transcript:
    """Build the transcript of some rows, reading only the calls that they need."""
    recording = get_calls(database, found.id, required_exchanges(rows), verify=False)
    recording.events += get_events(database, [found.id])
    return build_transcript(found, recording, rows)
