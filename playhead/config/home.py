"""The home: the folder in which Playhead keeps its journal, its store and its shared settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from playhead.schemas.errors import PlayheadError


@dataclass(frozen=True)
class Home:
    """The paths inside a home. Only `create` touches the disk, because an offline replay must leave no trace here."""

    path: Path

    @classmethod
    def find(cls, environment: Mapping[str, str]) -> Self:
        """Return the home that `PLAYHEAD_HOME` names, or else the default home in the user's data folder."""
        named = environment.get("PLAYHEAD_HOME")
        if named:
            return cls(Path(named).expanduser().absolute())
        return cls(platformdirs.user_data_path("playhead", appauthor=False))

    def create(self) -> None:
        """Create the home and its journal folder if they are missing, readable only by this user."""
        try:
            for folder in (self.path, self.journal):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise PlayheadError(
                f"cannot use {self.path} for Playhead's data: {error.strerror}. Set PLAYHEAD_HOME to a writable folder."
            ) from None

    @property
    def config(self) -> Path:
        return self.path / "playhead.toml"

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def store(self) -> Path:
        return self.path / "store"

    @property
    def comparisons(self) -> Path:
        """The folder with the progress of unfinished comparisons."""
        return self.path / "comparisons"

    @property
    def experiments(self) -> Path:
        """The folder with the progress of unfinished experiments, and the averages of finished ones."""
        return self.path / "experiments"

    @property
    def run_commands(self) -> Path:
        """The log of the runs that people have stopped or resolved. Every proxy reads it."""
        return self.path / "orders.jsonl"

    @property
    def keys(self) -> Path:
        """The hashes of the server's keys, with their roles and projects."""
        return self.path / "keys.json"

    @property
    def keys_lock(self) -> Path:
        """The lock held while the keys are being changed."""
        return self.path / "keys.lock"

    @property
    def logouts(self) -> Path:
        """The folder with an empty file for each login to the dashboard that was ended before it expired."""
        return self.path / "logouts"

    @property
    def usage(self) -> Path:
        """How much of its limits each run has used, kept for the next `serve`."""
        return self.path / "usage.sqlite"

    @property
    def spending(self) -> Path:
        """What each key, project and end user has spent of its budgets."""
        return self.path / "spending.sqlite"

    @property
    def evaluator_starts(self) -> Path:
        """When `serve` first had each evaluator. It leaves older runs alone."""
        return self.path / "evaluators.json"

    @property
    def reserve(self) -> Path:
        """A file that reserves disk space, so that `delete` and `stop` work on a full disk."""
        return self.path / "reserve"

    @property
    def outbox(self) -> Path:
        """The folder with the notices that wait to be sent to a webhook."""
        return self.path / "outbox"

    @property
    def response_owners(self) -> Path:
        """The log of which upstream stores which response."""
        return self.path / "holders.log"

    @property
    def owner_file(self) -> Path:
        """The address and secret of the `serve` that has the store open."""
        return self.path / "serve.json"

    @property
    def proxy_file(self) -> Path:
        """The port and secret of the proxy that this home's `serve` runs."""
        return self.path / "proxy.json"

    @property
    def instance_file(self) -> Path:
        """The id by which other instances on a shared store know this one."""
        return self.path / "instance"

    @property
    def serve_lock(self) -> Path:
        """The lock that allows only one `serve` per home."""
        return self.path / "serve.lock"

    @property
    def recorder_lock(self) -> Path:
        """The lock held by the single process that reads the journal. The same process opens the embedded store."""
        return self.path / "recorder.lock"
