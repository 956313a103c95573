"""Runs a replay from start to end: picks its agent, judges the result, and keeps the report and the tape."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from playhead.analysis.runs import step_numbers
from playhead.formats.recording import Recording
from playhead.formats.tape import starts_like_a_tape, write_tape
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.replay.agent import CommandAgent
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import Cleaned, check_playable, has_missed, mark_as_cleaned, remove_secrets
from playhead.replay.report import Repeats, ReplayReport, count_verdicts
from playhead.replay.result import ReplayResult
from playhead.replay.verdict import verdict
from playhead.schemas.exchange import Event, new_id, now
from playhead.schemas.jsontext import canonical
from playhead.schemas.outcome import Outcome
from playhead.schemas.settings import Config, RedactSettings

REPORT_KIND = "replay"
"""The kind of the event in which a stored replay keeps its report."""

_MAX_LISTED_SECRETS = 20


class Agent(Protocol):
    """Whatever makes the calls of a replay: the user's command, or the engine.

    An agent is created for one recording and one set of options. Its constructor runs and sends nothing, and raises
    PlayheadError if the replay cannot or must not start.
    """

    config: Config
    """Today's settings, with the rules that the recording was made with."""
    warnings: list[str]
    """What the user should know before the replay starts."""

    def replay(self, journal: Sink | None) -> ReplayResult:
        """Replay the recording once, and collect the facts. With a journal, the replay is stored as a new run."""


class JudgedReplay(NamedTuple):
    """A replay that has ended, with its verdict."""

    result: ReplayResult
    report: ReplayReport


def create_agent(recording: Recording, options: ReplayOptions, context: ReplayContext) -> Agent:
    """Return the agent that the options ask for. Raise PlayheadError if the replay cannot or must not start."""
    options.check()
    check_playable(recording)
    if options.command:
        return CommandAgent(recording, options, context)

    # The engine loads an HTTP client, which an offline replay must do without.
    from playhead.replay.engine.engine import EngineAgent, live_config

    return EngineAgent(recording, options, context, live_config(context))


def open_journal(
    agent: Agent, context: ReplayContext, is_stored: bool
) -> contextlib.AbstractContextManager[Sink | None]:
    """Open the journal if the replay is stored as a run. Otherwise yield None, and write nothing in the home folder."""
    if is_stored:
        return JournalWriter(context.home, agent.config.journal.max_bytes)
    return contextlib.nullcontext()


def replay_and_judge(agent: Agent, journal: Sink | None) -> JudgedReplay:
    """Replay once and decide the verdict. With a journal, store the report with the new run."""
    result = agent.replay(journal)
    report = verdict(result)
    if journal:
        store_report(journal, report, agent.config)
    return JudgedReplay(result, report)


def store_report(journal: Sink, report: ReplayReport, config: Config) -> None:
    """Add the report, without its secrets, to the replay's own run."""
    store_event(journal, Event(new_id(), now(), report.run, REPORT_KIND, msgspec.to_builtins(report)), config)


def store_event(journal: Sink, event: Event, config: Config) -> None:
    """Add an event, without its secrets, to its run."""
    scrubber = Scrubber(redactor=Redactor.from_settings(config.redact))
    journal.append(EventEntry(scrubber.scrub_event(event)))


def summarize_repeats(reports: Sequence[ReplayReport]) -> Repeats:
    """Count the verdicts of repeated replays, and how much the replays varied."""
    return Repeats(
        counts=count_verdicts([report.verdict for report in reports]),
        distinct_calls=len({_calls_key(report) for report in reports}),
        distinct_answers=len({(*report.answers, report.text) for report in reports}),
        runs=[report.run for report in reports],
    )


def _calls_key(report: ReplayReport) -> str:
    """Return a text that is equal for replays with the same tool calls. The same call in a different turn counts as a
    different call.
    """
    differing_turns = report.turns - report.turns_agreed if report.basis == "tool_calls" else None
    return canonical(msgspec.to_builtins([report.changed_calls, differing_turns]))


class SaveResult(NamedTuple):
    """Whether a tape was written, and what to tell the user about that."""

    is_saved: bool
    notes: list[str]


def save_replay(
    replay: JudgedReplay, path: Path, source: Recording, source_path: Path | None, is_for_tests: bool = False
) -> SaveResult:
    """Write a replay as a tape, unless that would replace a better tape.

    A replay replaces its own source only if it passed, and an interrupted replay replaces no tape.
    """
    if replay.result.was_interrupted and starts_like_a_tape(path):
        return _kept(path, "this replay was interrupted")
    is_source = source_path is not None and path.resolve() == source_path.resolve()
    if is_source and replay.report.outcome is not Outcome.PASSED:
        return _kept(path, "this replay did not pass")
    return save_tape(replay.result.recording, path, source, is_for_tests)


def _kept(path: Path, reason: str) -> SaveResult:
    return SaveResult(False, [f"{path} was kept as it was, because {reason}. Save the replay under another name"])


def save_tape(recording: Recording, path: Path, source: Recording | None, is_for_tests: bool = False) -> SaveResult:
    """Write a replay's recording as a tape. API keys are removed if the tape is for tests, or if they had been removed
    from its source.
    """
    if not len(recording) or has_missed(recording):
        return SaveResult(False, [f"{path} was not written, because the replay had a miss or saw no call"])

    mark = Cleaned.find_latest(source.events) if source else None
    if is_for_tests and not mark:
        mark = Cleaned(presets=("keys",))
    notes = []
    if mark:
        recording, removed = remove_secrets(recording, RedactSettings(presets=mark.presets), {})
        recording = mark_as_cleaned(recording, mark)
        notes = [str(secret) for secret in removed[:_MAX_LISTED_SECRETS]]
        if mark.patterns:
            notes.append(
                "the source was exported with --redact patterns, but they were not applied to this tape. "
                "Put them under [redact]"
            )
    write_tape(recording, step_numbers(recording), path)
    return SaveResult(True, notes)
