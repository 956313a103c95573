"""Starts the kind of replay that a plan asks for, as often as it is asked."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from playhead.analysis.runs import step_numbers
from playhead.formats.recording import Recording
from playhead.formats.tape import starts_like_a_tape, write_tape
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.replay.agent import AgentReplay
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import Cleaned, check_playable, has_missed, mark_as_cleaned, remove_secrets
from playhead.replay.report import Repeats, ReplayReport, ReplayResult, count_verdicts, worst_exit_code
from playhead.schemas.exchange import Event, new_id, now
from playhead.schemas.jsontext import canonical
from playhead.schemas.settings import Config, RedactSettings

if TYPE_CHECKING:
    from playhead.replay.engine.engine import EngineReplay

REPORT_KIND = "replay"
_MOST_TOLD = 20
_PATTERNS_GONE = "the source was exported with --redact patterns, which this tape may lack. Put them under [redact]."


def prepared(recording: Recording, plan: ReplayOptions, surroundings: ReplayContext) -> "AgentReplay | EngineReplay":
    """Nothing has been run or sent yet. Raises PlayheadError."""
    plan.check()
    check_playable(recording)
    if plan.command:
        return AgentReplay(recording, plan, surroundings)
    from playhead.replay.engine.engine import EngineReplay, live_config

    return EngineReplay(recording, plan, surroundings, live_config(surroundings))


def play(
    replay: "AgentReplay | EngineReplay",
    surroundings: ReplayContext,
    is_recorded: bool,
    times: int = 1,
    each: Callable[[ReplayReport], None] | None = None,
) -> ReplayResult:
    """Of several, the first of the worst, with how they all went."""
    reports: list[ReplayReport] = []
    chosen = None
    cap = replay.config.journal.max_bytes
    with JournalWriter(surroundings.home, cap) if is_recorded else contextlib.nullcontext() as journal:
        for _ in range(times):
            replayed = replay.play(journal)
            if journal:
                store_report(journal, replayed.report, replay.config)
            reports.append(replayed.report)
            if each:
                each(replayed.report)
            status = replayed.report.exit_status
            if not chosen or worst_exit_code([chosen.report.exit_status, status]) != chosen.report.exit_status:
                chosen = replayed
            if replayed.was_interrupted:
                break
    assert chosen
    return chosen._replace(report=replace(chosen.report, repeats=_repeats(reports))) if times > 1 else chosen


def makes_a_tape(recording: Recording) -> bool:
    return bool(len(recording)) and not has_missed(recording)


def reason_to_keep(path: Path, replayed: ReplayResult, source: Path | None) -> str | None:
    """Why the replay must not take the place of the tape at `path`, if it must not."""
    if replayed.was_interrupted and starts_like_a_tape(path):
        return "this replay was interrupted"
    if replayed.report.exit_status and source and path.resolve() == source.resolve():
        return "this replay did not pass"
    return None


def save(recording: Recording, path: Path, source: Recording | None, is_for_tests: bool = False) -> list[str]:
    """Returns what there is to say. A tape for tests, or a fork of one, loses its keys as an exported one does."""
    if not makes_a_tape(recording):
        return [f"{path} was not written, since a replay that missed or saw no call makes no tape"]
    mark, notes = Cleaned.among(source.events if source else ()), []
    if mark or is_for_tests:
        mark = mark or Cleaned(("keys",))
        recording, removed = remove_secrets(recording, RedactSettings(presets=mark.presets), {})
        recording, notes = mark_as_cleaned(recording, mark), [str(one) for one in removed[:_MOST_TOLD]]
        notes += [_PATTERNS_GONE] * bool(mark.patterns)
    write_tape(recording, step_numbers(recording), path)
    return notes


def store_report(journal: Sink, report: ReplayReport, config: Config) -> None:
    event = Event(new_id(), now(), report.run, REPORT_KIND, msgspec.to_builtins(report))
    journal.append(EventEntry(Scrubber(redactor=Redactor.of(config.redact)).event(event)))


def _repeats(reports: list[ReplayReport]) -> Repeats:
    calls = {
        canonical(msgspec.to_builtins([one.changed_calls, one.basis == "tool_calls" and one.turns - one.turns_agreed]))
        for one in reports
    }
    counts = count_verdicts([one.verdict for one in reports])
    return Repeats(counts, len(calls), len({one.text for one in reports}), [one.run for one in reports])
