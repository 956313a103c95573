"""`playhead import`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from playhead.cli.options import AsJson
from playhead.cli.terminal import out_json, say


def import_(tape: Annotated[Path, typer.Argument(metavar="TAPE")], as_json: AsJson = False) -> None:
    """Add a tape's run to the store, with its ids and bytes."""
    from playhead.analysis.wording import counted
    from playhead.cli.stored import open_store
    from playhead.recorder.on_demand import import_recording
    from playhead.schemas.home import Home
    from playhead.schemas.tape_reader import read_tape
    from playhead.store.reading import get_run

    recording = read_tape(tape)
    import_recording(Home.find(os.environ), recording)
    with open_store() as database:
        run = get_run(database, recording.run)
    say(f"run {run.id} is in the store: {counted(run.step_count, 'step')}")
    if as_json:
        out_json(run.summary())
