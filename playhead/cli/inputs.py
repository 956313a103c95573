"""Opens what commands read: the settings, the store, and a SOURCE, which is a tape or a stored run.

The store's modules are slow to import, so each function imports them when it needs them.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from playhead.formats.recording import Recording
from playhead.formats.tape import TAPE_SUFFIXES, read_tape
from playhead.schemas.errors import NotFoundError, PlayheadError

if TYPE_CHECKING:
    from playhead.config.home import Home
    from playhead.schemas.settings import Config
    from playhead.store.database import Database


def load_home_and_config() -> "tuple[Home, Config]":
    """Find Playhead's data folder and load the settings, for a command that has no --config."""
    from playhead.config.home import Home
    from playhead.config.load import load_config

    home = Home.find(os.environ)
    return home, load_config(home, os.environ)


def open_store() -> "AbstractContextManager[Database]":
    """Open the store, with everything in it that has been recorded so far.

    With no `serve` running, this holds the store's lock. Close it before anything that waits for the user.
    """
    from playhead.recorder.on_demand import current_store

    home, config = load_home_and_config()
    return current_store(home, config)


def stored_id(label: str) -> str:
    """Return the id of a run, a user or a session as it is stored, once the user's [redact] settings have applied."""
    from playhead.journal.redaction import Redactor
    from playhead.journal.scrub import Scrubber

    if not label:
        return label
    _, config = load_home_and_config()
    return Scrubber(redactor=Redactor.from_settings(config.redact)).scrub_name(label)


def is_tape_source(source: str) -> bool:
    """Return whether a SOURCE names a tape, and not a stored run."""
    # Unlike Path's methods, these do not raise for a run id that is too long to be a file name.
    is_file = os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112
    return is_file or Path(source).suffix in TAPE_SUFFIXES


def read_sources(sources: Sequence[str], replays: bool = False) -> list[Recording]:
    """Read each tape or stored run. `last` skips replays, unless `replays` is set."""
    if all(map(is_tape_source, sources)):
        return [read_tape(Path(source)) for source in sources]
    with open_store() as database:
        return [_read_source(database, source, replays) for source in sources]


def _read_source(database: "Database", source: str, replays: bool) -> Recording:
    from playhead.store.runs import resolve_run
    from playhead.store.versions import get_playable

    if is_tape_source(source):
        return read_tape(Path(source))
    try:
        return get_playable(database, resolve_run(database, source, replays))
    except NotFoundError as error:
        raise PlayheadError(f"there is no file {source}, and {error}") from None
