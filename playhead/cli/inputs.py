"""Opens what commands read: the settings, the store, and a SOURCE, which is a tape or a stored run.

The store's modules are slow to import, so each function imports them when it needs them.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from playhead.formats.recording import Recording
from playhead.formats.tape import TAPE_SUFFIXES, read_tape
from playhead.operations.address import find_server_url
from playhead.schemas.errors import NotFoundError, PlayheadError

if TYPE_CHECKING:
    from playhead.config.home import Home
    from playhead.operations.store import Store
    from playhead.schemas.settings import Config


def load_home_and_config() -> "tuple[Home, Config]":
    """Find Playhead's data folder and load the settings, for a command that has no --config."""
    from playhead.config.home import Home
    from playhead.config.load import load_config

    home = Home.find(os.environ)
    return home, load_config(home, os.environ)


def get_server_url() -> str | None:
    """Return the URL of the server whose store the commands use, or None if they use this machine's."""
    return find_server_url(os.environ)


def open_store(config_file: Path | None = None) -> "AbstractContextManager[Store]":
    """Open the store of `PLAYHEAD_SERVER` or else of this machine, with everything that has been recorded so far.

    With no `serve` running, this machine's store holds a lock. Close it before anything that waits for the user.
    """
    if url := get_server_url():
        from playhead.operations.server import ServerStore
        from playhead.proxy.access import read_token

        return closing(ServerStore(url, read_token(os.environ)))

    from playhead.config.home import Home
    from playhead.config.load import load_config
    from playhead.operations.local import LocalStore

    home = Home.find(os.environ)
    return closing(LocalStore(home, load_config(home, os.environ, config_file)))


def stored_id(label: str) -> str:
    """Return the id of a user or a session as it is stored, once the store's [redact] settings have applied."""
    if not label:
        return label
    from playhead.operations.actions import get_stored_label

    with open_store() as store:
        return store.perform(get_stored_label, label)


def is_tape_source(source: str) -> bool:
    """Return whether a SOURCE names a tape, and not a stored run."""
    # Unlike Path's methods, these do not raise for a run id that is too long to be a file name.
    is_file = os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112
    return is_file or Path(source).suffix in TAPE_SUFFIXES


def read_sources(sources: Sequence[str], replays: bool = False) -> list[Recording]:
    """Read each tape or stored run. `last` skips replays, unless `replays` is set."""
    if all(map(is_tape_source, sources)):
        return [read_tape(Path(source)) for source in sources]
    with open_store() as store:
        return [_read_source(store, source, replays) for source in sources]


def _read_source(store: "Store", source: str, replays: bool) -> Recording:
    from playhead.store.runs import resolve_run
    from playhead.store.versions import get_playable

    if is_tape_source(source):
        return read_tape(Path(source))
    try:
        return store.read(get_playable, store.read(resolve_run, source, replays))
    except NotFoundError as error:
        raise PlayheadError(f"there is no file {source}, and {error}") from None
