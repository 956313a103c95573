"""Record what a person does: stop, resolve or score a run, or import recordings.

All of it goes through the journal, like any call, so it works whichever process has the store open, and while the store
is down. A stop or a resolution is also written to the file that the proxies watch, so that it takes effect at once.
Each change is signed with the name of its caller, `by`, which puts it in the audit log.
"""

import os
import re
from collections.abc import Iterable

from msgspec.structs import replace

from playhead.config.home import Home
from playhead.formats.recording import Recording
from playhead.journal.entries import Entry, EventEntry, ImportEntry
from playhead.journal.environment import secrets_in_environment
from playhead.journal.folder import DiskReserve
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.proxy.run_commands import RunCommand, append_run_command
from playhead.schemas.callers import OWNER, Caller
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import (
    MAX_NAME_LENGTH,
    MAX_NOTE_LENGTH,
    Explained,
    Resolved,
    Scored,
    ScoreRemoved,
    Stopped,
    sign_event,
)
from playhead.schemas.exchange import new_id, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import RedactSettings
from playhead.schemas.why import Explanation

_STEP_ID = re.compile(r"[0-9a-f]{16}(?:~r?[0-9]{1,6})?")


def why_it_cannot_stop(run: RunSummary) -> str | None:
    """Return a message that says why this run cannot be stopped, or None if it can."""
    if run.replay_of:
        return f"run {run.id} is a replay. End its command instead."
    if run.command is not None and run.status != "running":
        return f"the command of run {run.id} has ended, so there is nothing to stop."
    return None


def stop_run(home: Home, run: str, note: str, redact: RedactSettings, by: Caller = OWNER) -> None:
    """Make the proxies cancel a run's calls in flight and refuse its later calls."""
    note = _clean_note(note, redact)
    _issue(home, RunCommand(run, "stop", now(), note), Stopped(note), by)


def resolve(home: Home, run: str, note: str, resume: bool, redact: RedactSettings, by: Caller = OWNER) -> None:
    """Mark a run as dealt with. With `resume`, also lift its stop and let its limits count from zero."""
    note = _clean_note(note, redact)
    if not note:
        raise PlayheadError("a resolution needs a note. Say what you found or did.")
    _issue(home, RunCommand(run, "resume" if resume else "resolve", now()), Resolved(note, resume), by)


def record_score(home: Home, run: str, score: Scored, redact: RedactSettings, by: Caller = OWNER) -> None:
    """Give a run a score, without the credentials and redacted data that its texts may hold."""
    scrubber = _build_note_scrubber(redact)
    name = _clean_text(score.name, scrubber, MAX_NAME_LENGTH)
    note = _clean_text(score.note, scrubber, MAX_NOTE_LENGTH)
    quotes = tuple(_clean_text(quote, scrubber, MAX_NOTE_LENGTH) for quote in score.quotes)
    scrubbed = replace(score, name=name, note=note, quotes=quotes, step=_scrub_step_id(score.step, scrubber))
    event = scrubbed.as_event(run, now(), new_id())
    if score.source == "person":
        event = sign_event(event, by.name)
    append_to_journal(home, EventEntry(event))


def record_explanation(home: Home, explanation: Explanation, step_count: int, redact: RedactSettings) -> None:
    """Store a proof or a judge's opinion with its run, which had `step_count` steps, after scrubbing its texts."""
    scrubber = _build_note_scrubber(redact)

    def clean(text: str) -> str:
        return _clean_text(text, scrubber, MAX_NOTE_LENGTH)

    evidence = [
        replace(fact, text=clean(fact.text), quote=fact.quote and clean(fact.quote)) for fact in explanation.evidence
    ]
    scrubbed = replace(
        explanation,
        missing_tool=explanation.missing_tool and clean(explanation.missing_tool),
        summary=clean(explanation.summary),
        evidence=tuple(evidence),
        advice=tuple(map(clean, explanation.advice)),
    )
    event = Explained.from_answer(scrubbed, step_count).as_event(explanation.run, now(), new_id())
    append_to_journal(home, EventEntry(event))


def remove_score(home: Home, run: str, removal: ScoreRemoved, redact: RedactSettings, by: Caller = OWNER) -> None:
    """Remove one of a run's scores. Its name is scrubbed as it was when the score was recorded."""
    scrubber = _build_note_scrubber(redact)
    name = _clean_text(removal.name, scrubber, MAX_NAME_LENGTH)
    scrubbed = replace(removal, name=name, step=_scrub_step_id(removal.step, scrubber))
    append_to_journal(home, EventEntry(sign_event(scrubbed.as_event(run, now(), new_id()), by.name)))


def _scrub_step_id(step: str | None, scrubber: Scrubber) -> str | None:
    """Scrub whatever was given as a step. A real id stays, although a pattern for long numbers might match it."""
    if step is None or _STEP_ID.fullmatch(step):
        return step
    return _clean_text(step, scrubber, MAX_NAME_LENGTH)


def import_recordings(home: Home, recordings: Iterable[Recording]) -> None:
    """Add the runs of tapes or of a backup. Importing a run twice changes nothing."""
    with JournalWriter(home) as journal:
        for recording in recordings:
            scrubber = Scrubber()
            for exchange in recording.exchanges():
                journal.append(ImportEntry(recording.run, scrubber.scrub_exchange(exchange)))
            for event in sorted(recording.events, key=lambda event: event.time):
                journal.append(EventEntry(event, is_imported=True))
    if journal.dropped:
        raise PlayheadError(f"part of the tape could not be written to {home.journal}. Free space, and import again.")


def append_to_journal(home: Home, *entries: Entry) -> None:
    """Write entries for the current or the next recorder to store."""
    with JournalWriter(home) as journal:
        for entry in entries:
            journal.append(entry)
    if journal.dropped:
        raise PlayheadError(f"could not write to {home.journal}. Free some space, and try again.")


def _issue(home: Home, command: RunCommand, event_data: Stopped | Resolved, by: Caller) -> None:
    """Send a command to the proxies and its event to the store. The disk reserve lets this work on a full disk."""
    event = event_data.as_event(command.run, command.time, new_id())
    home.create()
    with DiskReserve(home).released():
        append_run_command(home.run_commands, command)
        append_to_journal(home, EventEntry(sign_event(event, by.name)))


def _clean_note(note: str, redact: RedactSettings) -> str:
    if len(note) > MAX_NOTE_LENGTH:
        raise PlayheadError(f"a note may have at most {MAX_NOTE_LENGTH:,} characters. Shorten it.")
    return _clean_text(note.strip(), _build_note_scrubber(redact), MAX_NOTE_LENGTH)


def _clean_text(text: str, scrubber: Scrubber, max_length: int) -> str:
    """Make a text fit for the journal. A replacement can make it longer, so it is cut to its limit again."""
    return replace_surrogates(scrubber.scrub_text(text))[:max_length]


def _build_note_scrubber(redact: RedactSettings) -> Scrubber:
    """Return a scrubber for a person's note, which may quote a customer's data or an error with a credential."""
    return Scrubber(secrets_in_environment(os.environ), Redactor.from_settings(redact))
