"""`playhead reindex`."""

import os
from typing import Annotated

import typer

from playhead.cli.options import ConfigFileOption
from playhead.cli.terminal import say
from playhead.schemas.errors import PlayheadError


def reindex(
    names: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="All runs if none is named.")] = None,
    config_file: ConfigFileOption = None,
) -> None:
    """Judge stored runs again, with today's settings."""
    from playhead.analysis.wording import counted
    from playhead.cli.progress import progress_bar
    from playhead.journal.entries import ReindexEntry
    from playhead.recorder.on_demand import hand_over, visit
    from playhead.recorder.reindex import in_portions, verdicts
    from playhead.schemas.config_file import load_config
    from playhead.schemas.home import Home
    from playhead.store.listing import resolve_run

    home = Home.find(os.environ)
    config = load_config(home, os.environ, config_file)
    with visit(home, config) as store:
        database = store.database
        portions = list(in_portions(database, {resolve_run(database, name) for name in names} if names else None))
        before, set_aside = verdicts(database), store.folder.set_aside()
        with progress_bar("runs", total := sum(map(len, portions))) as advance:
            for portion in portions:
                hand_over(home, ReindexEntry(portion, config.prices, config.rules))
                store.catch_up(patient=True)
                for _ in portion:
                    advance()
        changed = sum(before.get(id, verdict) != verdict for id, verdict in verdicts(database).items())
    if store.folder.set_aside() > set_aside:
        raise PlayheadError("some runs met a fault of Playhead's, and are as they were. Name runs to find which.")
    say(f"read {counted(total, 'run')} again; the status or cause changed in {changed:,}")
