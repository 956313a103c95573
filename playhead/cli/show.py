"""`playhead show`."""

from playhead.cli.options import AsJson, RunName
from playhead.cli.terminal import out, out_json


def show(name: RunName, as_json: AsJson = False) -> None:
    """Print a run's transcript."""
    from playhead.analysis.transcript import transcript_of
    from playhead.cli.stored import open_store
    from playhead.cli.telling import run_summary, transcript_lines
    from playhead.store.listing import resolve_run
    from playhead.store.reading import get_recording, get_run

    # Printing waits until the store is closed: a pager that is left open must not hold its lock.
    with open_store() as database:
        run = get_run(database, resolve_run(database, name))
        recording = None if as_json else get_recording(database, run.id, verify=False)
    if recording is None:
        out_json(run)
    else:
        out("\n".join([run_summary(run), *transcript_lines(transcript_of(run, recording))]))
