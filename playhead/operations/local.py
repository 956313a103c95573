"""The store of this machine, as a command uses it or as a server uses it for one caller."""

import contextlib
import functools
from collections.abc import Callable
from typing import Concatenate

from playhead.config.home import Home
from playhead.operations.store import P, T
from playhead.recorder.on_demand import JournalSync, open_synced_store
from playhead.schemas.callers import OWNER, Caller
from playhead.schemas.projects import run_id_in
from playhead.schemas.settings import Config
from playhead.store.confinement import confine
from playhead.store.database import Database


class LocalStore:
    """A `Store` that calls each function in this process.

    It opens the database only when a function needs it, so that a run can be stopped while the database is down.
    """

    def __init__(self, home: Home, config: Config, caller: Caller = OWNER) -> None:
        self.home = home
        self.config = config
        self.caller = caller
        self._cleanup = contextlib.ExitStack()

    def read(self, query: Callable[Concatenate[Database, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return query(self.database(), *args, **kwargs)

    def perform(self, action: "Callable[Concatenate[LocalStore, P], T]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return action(self, *args, **kwargs)

    def database(self) -> Database:
        """Return the database as the caller may see it."""
        return confine(self.sync.database, self.caller.project)

    @functools.cached_property
    def sync(self) -> JournalSync:
        """Brings the database up to date with the journal, and deletes from it. It reaches every project."""
        return self._cleanup.enter_context(open_synced_store(self.home, self.config))

    def own_run_id(self, name: str) -> str:
        """Return the id that a run's name has for this caller. It is never in a project that they cannot reach."""
        if self.caller.project is None:
            return name
        return run_id_in(self.caller.project, name)

    def cancel_jobs(self, run_ids: list[str]) -> None:
        """Cancel the jobs that use these runs. Only a server has jobs."""

    def close(self) -> None:
        self._cleanup.close()
