"""`playhead show`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from playhead.cli.options import AsJsonOption, SourceArgument
from playhead.cli.terminal import out, out_json

if TYPE_CHECKING:
    from playhead.schemas.recording import Recording
    from playhead.schemas.runs import Run


def show(source: SourceArgument, as_json: AsJsonOption = False) -> None:
    """Print the findings and transcript of a run or a tape."""
    from playhead.analysis.transcript import transcript_of
    from playhead.cli.sources import is_a_tape
    from playhead.cli.telling import run_summary, transcript_lines

    # Printing waits until the store is closed: a pager that is left open must not hold its lock.
    run, recording = _taped(Path(source)) if is_a_tape(source) else _stored(source, with_bodies=not as_json)
    if as_json or recording is None:
        out_json(run)
    else:
        out("\n".join([run_summary(run), *transcript_lines(transcript_of(run, recording))]))


def _taped(tape: Path) -> "tuple[Run, Recording]":
    from playhead.replay.plan import ReplayContext
    from playhead.replay.recordings import ended_run, with_recorded_rules
    from playhead.schemas.tape_reader import read_tape

    recording = read_tape(tape)
    return ended_run(recording, with_recorded_rules(ReplayContext(os.environ).config(), recording)), recording


def _stored(name: str, with_bodies: bool) -> "tuple[Run, Recording | None]":
    from playhead.cli.stored import open_store
    from playhead.store.listing import resolve_run
    from playhead.store.reading import get_recording, get_run

    with open_store() as database:
        run = get_run(database, resolve_run(database, name))
        return run, get_recording(database, run.id, verify=False) if with_bodies else None
