"""`playhead export`."""

from pathlib import Path
from typing import Annotated

import typer

from playhead.cli.options import AsJson, RunName
from playhead.cli.terminal import out_json, say


def export(
    name: RunName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="TAPE", help="The tape to write.")],
    as_json: AsJson = False,
) -> None:
    """Write a run to a tape."""
    from playhead.analysis.runs import numbers_of
    from playhead.analysis.wording import counted
    from playhead.cli.stored import open_store
    from playhead.schemas.tape_writer import check_tape_path, write_tape
    from playhead.store.handshakes import get_playable
    from playhead.store.listing import resolve_run
    from playhead.store.reading import get_run

    check_tape_path(output)
    with open_store() as database:
        run = get_run(database, resolve_run(database, name))
        recording = get_playable(database, run.id)
    write_tape(recording, numbers_of(recording), output)
    unfinished = "; it is still running, so the tape may lack its end" if run.status == "running" else ""
    say(f"wrote run {run.id} to {output}: {counted(run.step_count, 'step')}{unfinished}")
    if as_json:
        out_json(run.summary())
