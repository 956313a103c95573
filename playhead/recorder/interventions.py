"""What a person does to a run. The order reaches the proxies at once, and its event reaches the store in time."""

from playhead.config.home import Home
from playhead.journal.entries import EventEntry
from playhead.journal.folder import DiskReserve
from playhead.proxy.run_commands import RunCommand, give
from playhead.recorder.on_demand import hand_over, scrubber_of_notes
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_NOTE_LENGTH, Resolved, Stopped
from playhead.schemas.exchange import new_id, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import RedactSettings


def why_it_cannot_stop(run: RunSummary) -> str | None:
    if run.replay_of:
        return f"run {run.id} is a replay. End its command instead."
    if run.command is not None and run.status != "running":
        return f"the command of run {run.id} has ended, so there is nothing to stop."
    return None


def stop_run(home: Home, run: str, note: str, redact: RedactSettings) -> None:
    said = Stopped(_kept(note, redact))
    _enact(home, RunCommand(run, "stop", now(), said.note), said)


def resolve(home: Home, run: str, note: str, resume: bool, redact: RedactSettings) -> None:
    if not (said := Resolved(_kept(note, redact), resume)).note:
        raise PlayheadError("a resolution needs a note. Say what was found, or done.")
    _enact(home, RunCommand(run, "resume" if resume else "resolve", now()), said)


def _kept(note: str, redact: RedactSettings) -> str:
    if len(note) > MAX_NOTE_LENGTH:
        raise PlayheadError(f"a note may have {MAX_NOTE_LENGTH:,} characters. Shorten it.")
    return replace_surrogates(scrubber_of_notes(redact).text(note).strip())[:MAX_NOTE_LENGTH]


def _enact(home: Home, order: RunCommand, said: Stopped | Resolved) -> None:
    home.create()
    with DiskReserve(home).released():
        give(home.orders, order)
        hand_over(home, EventEntry(said.as_event(order.run, order.time, new_id())))
