"""`playhead export --all`, and `playhead import` of what that wrote."""

from collections.abc import Iterator
from pathlib import Path

from playhead.analysis.formatting import counted
from playhead.analysis.runs import numbers_of
from playhead.cli.stored import home_and_config, open_store
from playhead.formats.backup import Backup, runs_at, writing_backup
from playhead.formats.recording import Recording
from playhead.journal.entries import EventEntry
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.recorder.deletion import first_kept
from playhead.recorder.on_demand import hand_over, import_recordings, visit
from playhead.recorder.reindex import in_portions
from playhead.render.terminal import progress_bar, say
from playhead.replay.recordings import as_recorded_now
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store import read as reading
from playhead.store.database import Database

_PORTION_BYTES = 64 * 2**20  # the journal has whole requests, which are far larger than a tape
_PORTION_RUNS = 200


def export_all(path: Path) -> int:
    """Returns the number of runs. One that is damaged costs only itself."""
    earlier = runs_at(path)
    damaged: list[str] = []
    with open_store() as database, writing_backup(path) as backup:
        portions = list(in_portions(database, None))
        if earlier and not portions:
            raise PlayheadError(
                f"the store has no runs, and {path} has {earlier:,}, so that is kept. "
                "Check PLAYHEAD_HOME and PLAYHEAD_STORE_URL, or name another file."
            )
        with progress_bar("runs", sum(map(len, portions))) as advance:
            for portion in reversed(portions):
                for recording in _whole(database, portion[::-1], damaged):
                    backup.add_run(recording, numbers_of(recording))
                    advance()
        backup.finish(reading.events_of_no_run(database))
    say(f"wrote {counted(backup.runs, 'run')} to {path}")
    if damaged:
        raise PlayheadError(f"left out {counted(len(damaged), 'damaged run')}. Import them from an earlier backup.")
    return backup.runs


def _whole(database: Database, runs: list[str], damaged: list[str]) -> Iterator[Recording]:
    try:
        recordings = reading.get_recordings(database, runs, verify=True).values()
    except reading.DamagedError as error:
        if len(runs) == 1:
            say(f"playhead: run {runs[0]}: {error}")
            damaged += runs
        else:
            yield from (recording for run in runs for recording in _whole(database, [run], damaged))
    else:
        yield from (one for one in recordings if len(one) or one.events)  # or it has been deleted meanwhile


def import_all(path: Path) -> int:
    """Returns the number of runs. Whatever can be read is imported."""
    home, config = home_and_config()
    problems: list[PlayheadError] = []
    with Backup(path) as backup, visit(home, config) as store, progress_bar("runs", len(backup.tapes)) as advance:
        portion: list[Recording] = []
        set_aside, size, stored, too_old = store.folder.set_aside(), 0, 0, 0
        for place, tape in enumerate(backup.tapes, 1):
            try:
                portion.append(recording := as_recorded_now(backup.run(tape), config.redact))
                size += sum(sum(map(len, body.pieces)) for _, body in recording.calls())
                too_old += is_too_old(recording, config)
            except PlayheadError as error:
                problems.append(error)
            if size > _PORTION_BYTES or len(portion) == _PORTION_RUNS or place == len(backup.tapes):
                import_recordings(home, portion)
                store.catch_up(patient=True)
                stored, portion, size = stored + len(portion), [], 0
            advance()
        scrubber = Scrubber(redactor=Redactor.of(config.redact))
        hand_over(home, *(EventEntry(scrubber.event(event), is_imported=True) for event in backup.events()))
        store.catch_up(patient=True)
        if store.folder.set_aside() > set_aside:
            problems.append(PlayheadError(f"some steps could not be stored, and are in {store.folder.damaged}."))
    say(f"{counted(stored, 'run')} of {path} {'is' if stored == 1 else 'are'} in the store")
    if too_old:
        say(f"playhead: warning: what is older than keep_days is about to expire, in {counted(too_old, 'run')}")
    if (missing := backup.promised - len(backup.tapes)) > 0:
        say(f"playhead: warning: the backup has lost {counted(missing, 'tape')} since it was written")
    if problems:
        raise PlayheadError(
            "\n".join(map(str, problems[:20])) + f"\nand {len(problems) - 20} more" * (len(problems) > 20)
        )
    return stored


def is_too_old(recording: Recording, config: Config) -> bool:
    times = [*(call.started_at for call, _ in recording.calls()), *(event.time for event in recording.events)]
    return bool(times and config.store.keep_days and min(times) < first_kept(config.store.keep_days))
