"""Where things are under PLAYHEAD_HOME."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from playhead.schemas.errors import PlayheadError


@dataclass(frozen=True)
class Home:
    """Naming a place creates nothing: an offline replay must leave no trace here."""

    path: Path

    @classmethod
    def find(cls, environment: Mapping[str, str]) -> Self:
        named = environment.get("PLAYHEAD_HOME")
        return cls(Path(named).expanduser().absolute() if named else platformdirs.user_data_path("playhead", False))

    def create(self) -> None:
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
        return self.path / "comparisons"

    @property
    def experiments(self) -> Path:
        return self.path / "experiments"

    @property
    def orders(self) -> Path:
        """What people have stopped and resolved, for every proxy to read."""
        return self.path / "orders.jsonl"

    @property
    def usage(self) -> Path:
        """What each run has used of its limits, for the next `serve`."""
        return self.path / "usage.sqlite"

    @property
    def reserve(self) -> Path:
        """Disk space that is set aside for `delete` and `stop`."""
        return self.path / "reserve"

    @property
    def outbox(self) -> Path:
        return self.path / "outbox"

    @property
    def holders(self) -> Path:
        """Which upstream keeps which reply."""
        return self.path / "holders.log"

    @property
    def owner_file(self) -> Path:
        """The address and secret of the `serve` that has the store open."""
        return self.path / "serve.json"

    @property
    def proxy_file(self) -> Path:
        """The port and secret of the proxy of this home's `serve`."""
        return self.path / "proxy.json"

    @property
    def instance_file(self) -> Path:
        """What the other instances on a shared store know this one by."""
        return self.path / "instance"

    @property
    def serve_lock(self) -> Path:
        return self.path / "serve.lock"

    @property
    def recorder_lock(self) -> Path:
        """Held by the one process that takes in the journal, and so may open the embedded engine."""
        return self.path / "recorder.lock"
