"""The routes for the people whom an agent serves: the lists of users and sessions, and a session as one conversation.

So that a very long session opens quickly, a page has only its latest messages, and links to the earlier ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

from fastapi import Depends, Query
from msgspec import Struct

from playhead.analysis.conversation import ConversationEntry, read_conversation
from playhead.analysis.runs import LongResults, assemble_run
from playhead.analysis.transcript import TranscriptLine
from playhead.dashboard.routes.filters import FigureScope
from playhead.dashboard.routing import AppServices, ProjectQuery, RouteRegistry
from playhead.formats.recording import Recording
from playhead.schemas.errors import NotFoundError
from playhead.schemas.exchange import now
from playhead.schemas.runs import Run, RunSummary, Score
from playhead.schemas.stats import SessionPage, SessionStats, UserPage
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.filters import RunFilter, Scope, format_cursor
from playhead.store.read import get_readings, get_recordings
from playhead.store.runs import get_summary, list_runs
from playhead.store.users import SORTS, GroupFilter, list_sessions, list_users

_RUNS_PER_PAGE = 20
_STEPS_PER_PAGE = 200
_MESSAGES_PER_PAGE = 100
_MAX_MESSAGE_CHARS = 4000

routes = RouteRegistry("Users and sessions")


def _parse_group_filter(
    scope: FigureScope,
    sort: Annotated[str, Query(description=f"The order: {', '.join(SORTS)}.")] = "last_seen",
    limit: Annotated[int, Query(description="Return at most this many, from 1 to 1000.")] = 50,
    cursor: Annotated[str, Query(description="Return the page after the one that had this value as `next`.")] = "",
) -> GroupFilter:
    return GroupFilter(**asdict(scope), sort=sort or "last_seen", limit=limit, cursor=cursor)


_GroupFilterQuery = Annotated[GroupFilter, Depends(_parse_group_filter)]


@routes.page("/users", "users.html", stable=True)
def users(services: AppServices, group_filter: _GroupFilterQuery) -> UserPage:
    """List users, with the number of their runs, their cost and their pass rate.

    Replays, trials and judges' runs do not count.
    """
    return list_users(services.database(), group_filter)


@routes.page("/sessions", "sessions.html", stable=True)
def sessions(services: AppServices, group_filter: _GroupFilterQuery) -> SessionPage:
    """List sessions, with the number of their runs, their cost and their pass rate.

    Replays, trials and judges' runs do not count.
    """
    return list_sessions(services.database(), group_filter)


class SessionMessage(Struct, frozen=True):
    """Something that the user or the agent said."""

    line: TranscriptLine
    """The text. Its `kind` is `user` or `assistant`."""
    step: str
    """The id of the step that has the text."""
    n: int
    """That step's number in its run."""


class SessionRun(Struct, frozen=True):
    """One run of a session, with some or all of its messages."""

    run: RunSummary
    """The run."""
    scores: Sequence[Score]
    """The scores of the run and of its steps."""
    messages: Sequence[SessionMessage]
    """What was said, in order."""
    start: int
    """How many of the run's messages come before these."""


class SessionPlace(Struct, frozen=True):
    """Where a page of a session ends."""

    run: str
    """The value for the parameter `run`."""
    end: int | None = None
    """The value for the parameter `end`."""


class SessionView(Struct, frozen=True):
    """A stretch of a session."""

    totals: SessionStats
    """The figures of the whole session."""
    runs: list[SessionRun]
    """The runs, oldest first."""
    earlier: SessionPlace | None
    """What to ask for to get the stretch before this one. Null at the start of the session."""


@routes.page("/session", "session.html")
def session(
    services: AppServices,
    id: Annotated[str, Query(description="The session's id.", min_length=1)],
    project: ProjectQuery,
    user: Annotated[str, Query(description="Only this user's runs, if several users share the session's id.")] = "",
    run: Annotated[str, Query(description="End with this run, and not with the session's latest.")] = "",
    end: Annotated[int | None, Query(description="Return only this many of that run's first messages.", ge=1)] = None,
) -> SessionView:
    """Get a session as one conversation, across its runs.

    A response has up to 100 of the latest messages, from up to 20 runs. Replays and trials are left out.
    """
    database = confine(services.database(), project)
    scope = GroupFilter(session=services.stored_id(id), user=services.stored_id(user))
    found = list_sessions(database, scope).sessions
    if not found:
        raise NotFoundError(f"there is no session '{id[:200]}'. The page /sessions lists them.")

    summaries = _list_latest_runs(database, scope, run)
    run_ids = _choose_runs_to_read(summaries)
    shown: list[SessionRun] = []
    room = _MESSAGES_PER_PAGE
    for whole_run, recording in _read_runs(database, run_ids):
        part = _take_messages(whole_run, recording, end, room)
        shown.insert(0, part)
        room -= len(part.messages)
        end = None  # it applies only to the run that ends the page
        if room == 0:
            break

    earlier = None
    if shown and shown[0].start:
        earlier = SessionPlace(shown[0].run.id, shown[0].start)
    elif len(summaries) > len(shown):
        earlier = SessionPlace(summaries[len(shown)].id)
    return SessionView(found[0], shown, earlier)


def _list_latest_runs(database: Database, scope: Scope, last_run: str) -> list[RunSummary]:
    """Return a session's runs from `last_run` backwards: enough for a page, and to tell whether there are more."""
    runs = []
    cursor = ""
    if last_run:
        runs.append(get_summary(database, last_run))
        cursor = format_cursor(runs[0])
        if runs[0].session != scope.session:
            raise NotFoundError(f"run {last_run} is not part of this session. Leave out `run` to see its latest runs.")

    older = RunFilter(session=scope.session, user=scope.user, real=True, cursor=cursor, limit=_RUNS_PER_PAGE + 1)
    return runs + list_runs(database, older).runs


def _choose_runs_to_read(summaries: Sequence[RunSummary]) -> list[str]:
    """Return the first few runs, which probably fill a page. Long runs are slow to read, so fewer of them fit."""
    run_ids = []
    steps = 0
    for summary in summaries[:_RUNS_PER_PAGE]:
        run_ids.append(summary.id)
        steps += summary.step_count
        if steps >= _STEPS_PER_PAGE:
            break
    return run_ids


def _read_runs(database: Database, run_ids: Sequence[str]) -> Iterator[tuple[Run, Recording]]:
    """Yield each run with its recording. The number of queries does not grow with the number of runs."""
    readings = defaultdict(list)
    for reading in get_readings(database, run_ids):
        readings[reading.step.run].append(reading)
    recordings = get_recordings(database, run_ids, verify=False)
    for run_id in run_ids:
        recording = recordings[run_id]
        long_results = LongResults(recording.pieces())
        yield assemble_run(run_id, readings[run_id], recording.events, long_results, now()), recording


def _take_messages(run: Run, recording: Recording, end: int | None, limit: int) -> SessionRun:
    """Take up to `limit` messages of a run: the last ones before position `end`."""
    entries = read_conversation(run, recording).entries[:end]
    start = max(0, len(entries) - limit)
    numbers = run.numbers
    messages = [SessionMessage(_as_line(entry), entry.step, numbers[entry.step]) for entry in entries[start:]]
    return SessionRun(run.summary(), run.scores, messages, start)


def _as_line(entry: ConversationEntry) -> TranscriptLine:
    text = entry.text[:_MAX_MESSAGE_CHARS]
    return TranscriptLine(entry.role, text, clipped=len(entry.text) - len(text))
