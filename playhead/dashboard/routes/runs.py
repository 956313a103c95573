"""One run, and what a person can do to it.

What a form on a page and its twin in the API both do. Each returns the run as it then stands.

The list of runs.

A run's transcript: whole, in stretches, and one step of it.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Annotated, NamedTuple, get_args
from urllib.parse import urlencode

from fastapi import Depends, Query, Request, Response
from fastapi.responses import RedirectResponse

from playhead.analysis.outline import OutlineRow, outline
from playhead.analysis.runs import findings_off_the_path
from playhead.analysis.transcript import Transcript, Turn, calls_behind, transcript_of, whole_turn
from playhead.dashboard.routes.parameters import Form, Posted, RunName, Since, Tags
from playhead.dashboard.routing import RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import segment
from playhead.evals.suites.file import bundle_of
from playhead.recorder import interventions
from playhead.recorder.on_demand import record_score
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import Resolved, Scored, Stopped, parse_posted_body
from playhead.schemas.exchange import now
from playhead.schemas.runs import Run, RunPage, RunSummary, Status, Step
from playhead.store import read as reading
from playhead.store.database import Database
from playhead.store.runs import (
    MOST_WORDS,
    Choices,
    RunFilter,
    get_choices,
    list_runs,
    list_runs_within,
    resolve_run,
    summary_of,
)
from playhead.store.versions import get_playable

_STRETCH = 25  # steps; a page comes with two stretches, and loads the others when they come into view
_MOST_FORKS = 20
_LONGEST_PAUSE = timedelta(hours=1)


class TranscriptPage(NamedTuple):
    start: int
    rows: Sequence[OutlineRow]
    turns: Sequence[Turn]  # empty if the page is to load them
    is_earlier: bool  # than the cause

    @property
    def stamp(self) -> str:
        """It changes when a loaded stretch is out of date."""
        return format(hash(tuple((row.step.n, _is_open(row.step)) for row in self.rows)) % 2**32, "x")


class RunDetail(NamedTuple):
    run: Run
    transcript: Transcript
    rows: list[OutlineRow]
    stretches: list[TranscriptPage]

    @property
    def may_go_on(self) -> bool:
        """Between two turns of a chat, a run looks as if it had ended."""
        run = self.run
        return run.status == "running" or (run.command is None and now() - run.ended_at < _LONGEST_PAUSE)


def run_id(database: Database, name: str) -> str:
    """`name` is a whole id or `last`. A prefix would let one run's address lead to another once the first is gone."""
    return resolve_run(database, name) if name == "last" else name


def named_run(database: Database, name: str) -> Run:
    return reading.get_run(database, run_id(database, name))


def run_transcript(database: Database, name: str, start: int = 0, count: int | None = None) -> Transcript:
    if start < 0 or (count is not None and count < 1):
        raise PlayheadError("start counts from 0, and count must be 1 or more.")
    run = named_run(database, name)
    return _transcript(database, run, list(outline(run))[start:][:count])


def run_sheet(database: Database, name: str) -> RunDetail:
    run = named_run(database, name)
    rows = list(outline(run))
    cause = next((at for at, row in enumerate(rows) if run.cause and row.step.id == run.cause.step), 0)
    first = max(0, min(cause // _STRETCH, (len(rows) - 1) // _STRETCH - 1)) * _STRETCH
    transcript = _transcript(database, run, rows[first : first + 2 * _STRETCH])
    stretches = [
        TranscriptPage(
            start, rows[start:end], transcript.turns[start - first : end - first] * (start >= first), end <= cause
        )
        for start, end in itertools.pairwise(sorted({*range(0, len(rows), _STRETCH), cause, len(rows)}))
    ]
    return RunDetail(run, transcript, rows, stretches)


def _transcript(database: Database, run: Run, rows: Sequence[OutlineRow]) -> Transcript:
    recording = reading.get_calls(database, run.id, calls_behind(rows), verify=False)
    recording.events += reading.events_of(database, [run.id])
    return transcript_of(run, recording, rows)


def _is_open(step: Step) -> bool:
    return step.in_flight or bool(step.tool and step.tool.result is None)


def step_turn(database: Database, id: str) -> Turn:
    step = reading.get_step(database, id)
    return whole_turn(step, reading.get_recording(database, step.run, id, verify=False))


def command_behind(database: Database, run: RunSummary) -> list[str]:
    """A replay with no agent has the command of the run that it came from."""
    with contextlib.suppress(NotFoundError):
        for _ in range(_MOST_FORKS):
            if run.command or not run.replay_of:
                break
            run = summary_of(database, run.replay_of)
    return run.command or []


def _run_filter(
    status: Annotated[str, Query(description=f"One of {', '.join(get_args(Status))}.")] = "",
    tag: Tags = None,
    q: Annotated[str, Query(description="Text in any message or tool description, in any case.")] = "",
    since: Since = "",
    until: Since = "",
    limit: Annotated[int, Query(description="From 1 to 1000.")] = 50,
    cursor: Annotated[str, Query(description="The `next` of an earlier answer.")] = "",
    cause: Annotated[str, Query(description="A cause's signature.")] = "",
    attention: Annotated[bool, Query(description="Only those that need a person.")] = False,
    model: str = "",
    tool: str = "",
    module: str = "",
    route: str = "",
    replay_of: Annotated[str, Query(description="Only the replays of this run.")] = "",
    real: Annotated[bool, Query(description="Leave out replays and the trials of experiments.")] = False,
    batches: Annotated[bool, Query(description="If false, leave out trials and the replays of comparisons.")] = True,
    words: Annotated[str, Query(description="Words that must each be somewhere in the run.")] = "",
) -> RunFilter:
    return RunFilter(
        status=status,
        tags=tuple(filter(None, tag or ())),
        q=q,
        since=since,
        until=until,
        limit=limit,
        cursor=cursor,
        cause=cause,
        attention=attention,
        model=model,
        tool=tool,
        module=module,
        route=route,
        replay_of=replay_of,
        real=real,
        batches=batches,
        words=words,
    )


_PATIENCE = 0.3  # seconds for a search, since the page repeats it to stay live
_Wanted = Annotated[RunFilter, Depends(_run_filter)]


def _as_words(wanted: RunFilter) -> str:
    """What to search for if no run has the phrase. The first page chooses, and its links keep to that."""
    words = [*wanted.q.split(), *wanted.words.split()]
    return " ".join(words) if len(wanted.q.split()) > 1 and len(words) <= MOST_WORDS and not wanted.cursor else ""


def add_listing(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.get("/api/runs", "Runs")
    def runs(wanted: _Wanted) -> RunPage:
        """List runs, newest first."""
        return list_runs(recorder.current(), wanted)

    @site.get("/api/choices", "Runs")
    def choices() -> Choices:
        """List the models, tools, tags and causes that runs can be filtered by."""
        return get_choices(recorder.current())

    @site.router.get("/", include_in_schema=False)
    def page(request: Request, wanted: _Wanted, thorough: bool = False) -> Response:
        database, query = recorder.current(), request.query_params.multi_items()
        query = [pair for pair in query if pair[0] != "thorough"]
        is_filtered = wanted != RunFilter(limit=wanted.limit, batches=wanted.batches)
        # One comparison would fill the page. A tag or an original is how its runs are asked for.
        if not (wanted.tags or wanted.replay_of or "batches" in request.query_params):
            wanted, query = replace(wanted, batches=False), [*query, ("batches", "false")]
        patience = math.inf if thorough else _PATIENCE
        view, back_to = list_runs_within(database, wanted, patience)
        if by_words := "" if view.runs else _as_words(wanted):
            view, words_back_to = list_runs_within(database, replace(wanted, q="", words=by_words), patience)
            back_to = max(filter(None, [back_to, words_back_to]), default=None)
            query = [("words", by_words), *(pair for pair in query if pair[0] not in ("q", "words"))]
        return site.templates.page(
            request,
            "runs.html",
            f"/api/runs?{urlencode(query)}".rstrip("?"),
            view=view,
            by_words=by_words,
            back_to=back_to,
            is_live=not (wanted.cursor or thorough),
            wanted=wanted,
            is_filtered=is_filtered,
            choices=get_choices(database),
            statuses=get_args(Status),
        )


_CANCEL_SECONDS = 1.0  # for the proxies to end its calls in flight


def press(services: Services, name: str, button: str, note: str) -> RunSummary:
    if button == "stop":
        return _stop_run(services, name, note)
    if button in ("resolve", "resume"):
        return _resolve_run(services, name, note, resume=button == "resume")
    if button in ("pass", "fail"):
        return _score_run(
            services, name, parse_posted_body(jsontext.dumps({"ok": button == "pass", "note": note}), Scored)
        )
    raise PlayheadError("the form names no action. Use one of its buttons.")


def _stop_run(services: Services, name: str, note: str) -> RunSummary:
    if services.replays.original_of(name):
        services.replays.stop(name)
        return _named(services, name)
    run = _named(services, name)
    if why := interventions.why_it_cannot_stop(run):
        raise PlayheadError(why)
    interventions.stop_run(services.recorder.home, run.id, note, services.recorder.config.redact)
    deadline = time.monotonic() + _CANCEL_SECONDS
    while (run := _named(services, run.id)).status == "running" and time.monotonic() < deadline:
        time.sleep(0.1)
    return run


def _resolve_run(services: Services, name: str, note: str, resume: bool) -> RunSummary:
    id = _named(services, name).id
    interventions.resolve(services.recorder.home, id, note, resume, services.recorder.config.redact)
    return _named(services, id)


def _score_run(services: Services, name: str, said: Scored) -> RunSummary:
    id = _named(services, name).id
    record_score(services.recorder.home, id, said, services.recorder.config.redact)
    return _named(services, id)


def _named(services: Services, name: str) -> RunSummary:
    database = services.recorder.current()
    return summary_of(database, run_id(database, name))


_MOST_REPLAYS = 5
_LONGEST_STRETCH = 100


def add_run_api(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.get("/api/runs/{id:path}/transcript", "Runs")
    def transcript(
        id: RunName,
        start: Annotated[int, Query(description="The first turn, from 0.")] = 0,
        count: Annotated[int | None, Query(description="How many turns. Fewer are cut less.")] = None,
    ) -> Transcript:
        """Get a run as its page shows it: at each step, only what is new."""
        return run_transcript(recorder.current(), id, start, count)

    @site.get("/api/runs/{id:path}/test.zip", "Runs")
    def test(id: RunName) -> Response:
        """Download a run as a test: a zip of its tape and a suite with its case."""
        database = recorder.current()
        run = named_run(database, id)
        command = command_behind(database, run)
        name, data = bundle_of(get_playable(database, run.id), command, recorder.config.redact, services.environment)
        return Response(data, 200, {"content-disposition": f'attachment; filename="{name}"'}, "application/zip")

    @site.post("/api/runs/{id:path}/scores", "Runs", Scored)
    def score(id: RunName, body: Posted) -> RunSummary:
        """Score a run."""
        return _score_run(services, id, parse_posted_body(body, Scored))

    @site.post("/api/runs/{id:path}/stop", "Runs", Stopped)
    def stop(id: RunName, body: Posted) -> RunSummary:
        """Cancel a run's calls, and refuse more."""
        return _stop_run(services, id, parse_posted_body(body or b"{}", Stopped).note)

    @site.post("/api/runs/{id:path}/resolve", "Runs", Resolved)
    def resolve(id: RunName, body: Posted) -> RunSummary:
        """Note that a person has seen to a run."""
        said = parse_posted_body(body, Resolved)
        return _resolve_run(services, id, said.note, said.resume)

    @site.get("/api/runs/{id:path}", "Runs")
    def run(id: RunName) -> Run:
        """Get a run, with its steps and findings."""
        return named_run(recorder.current(), id)


def add_run_pages(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.router.get("/runs/{id:path}", include_in_schema=False)
    def page(request: Request, id: str) -> Response:
        database, twin = recorder.current(), f"/api/runs/{segment(id)}/transcript"
        sheet = run_sheet(database, id)
        return site.templates.page(
            request,
            "run.html",
            twin,
            sheet=sheet,
            steps={step.id: step for step in sheet.run.steps},
            others=findings_off_the_path(sheet.run),
            replays=list_runs(database, RunFilter(replay_of=sheet.run.id, limit=_MOST_REPLAYS)),
        )

    @site.private("GET", "runs/{id:path}")
    def stretch(request: Request, id: str, start: int, count: int) -> Response:
        """Some turns of a long run, which its page loads when they come into view."""
        view = run_transcript(recorder.current(), id, start, min(count, _LONGEST_STRETCH))
        return site.templates.page(request, "stretch.html", None, view=view)

    @site.router.post("/runs/{id:path}", include_in_schema=False)
    def act(id: str, form: Form) -> Response:
        run = segment(press(services, id, form.get("action", ""), form.get("note", "")).id)
        places = {"failures": "/failures", "diff": f"/diff?b={run}"}
        return RedirectResponse(places.get(form.get("back", ""), f"/runs/{run}"), 303)
