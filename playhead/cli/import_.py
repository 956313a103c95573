"""`playhead import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption
from playhead.cli.terminal import out_json, say

if TYPE_CHECKING:
    from playhead.schemas.exchange import Exchange
    from playhead.schemas.pieces import SplitBody


def import_(
    tape: Annotated[Path, typer.Argument(metavar="FILE", help="A tape, or what `export --all` wrote.")],
    as_json: AsJsonOption = False,
) -> None:
    """Add the runs of a tape or a backup to the store. Their ids and bytes are kept."""
    from playhead.analysis.wording import counted
    from playhead.cli.backup import import_all, is_too_old
    from playhead.cli.stored import home_and_config, open_store
    from playhead.recorder.on_demand import import_recordings
    from playhead.replay.cleaning import as_recorded_now
    from playhead.schemas.backup import is_a_backup
    from playhead.schemas.tape_reader import read_tape
    from playhead.store.reading import get_recording, get_run

    if is_a_backup(tape):
        runs = import_all(tape)
        if as_json:
            out_json({"runs": runs})
        return
    home, config = home_and_config()
    recording = as_recorded_now(read_tape(tape), config.redact)
    import_recordings(home, [recording])
    with open_store() as database:
        run = get_run(database, recording.run)
        stored = {call.id: _bodies(call, body) for call, body in get_recording(database, run.id, verify=False).calls()}
    say(f"run {run.id} is in the store: {counted(run.step_count, 'step')}")
    if is_too_old(recording, config):
        say("playhead: warning: it is older than keep_days, and is about to expire")
    if edited := sum(stored.get(call.id) != _bodies(call, body) for call, body in recording.calls() if call.response):
        say(f"playhead: warning: the tape differs in {counted(edited, 'step')} from what is stored, which was kept")
    if as_json:
        out_json(run.summary())


def _bodies(exchange: "Exchange", request: "SplitBody") -> object:
    return request.gaps, request.hashes, exchange.response and exchange.response.body
