"""Creates, lists and revokes keys, for the command line and for the dashboard.

A change is saved in the home first, where this instance's proxy finds it even if the store is down. It is then written
to a shared store, where the other instances find it. If that fails, the home's `KeySync` catches up later.
"""

import contextlib
import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from msgspec.structs import asdict, replace

from playhead.config.home import Home
from playhead.config.key_file import KeyFile
from playhead.proxy.admission import LocalServer
from playhead.recorder import audit
from playhead.recorder.key_sync import save_keys
from playhead.schemas.callers import OWNER, Caller
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import new_id, now
from playhead.schemas.keys import (
    KEY_NAME_PATTERN,
    KEY_PREFIX,
    SECRET_PATTERN,
    ChangedKey,
    CreatedKey,
    Key,
    KeyList,
    KeySummary,
    NewKey,
    hash_secret,
    merge_keys,
    new_secret,
)
from playhead.schemas.projects import DEFAULT_PROJECT, check_project_name
from playhead.schemas.runs import RunPage
from playhead.schemas.settings import Config
from playhead.store.connection import connect, open_clickhouse
from playhead.store.database import ClickHouse, StoreError
from playhead.store.filters import RunFilter
from playhead.store.keys import get_stored_keys, store_keys
from playhead.store.runs import list_runs

_STORE_TIMEOUT_SECONDS = 8

_Result = TypeVar("_Result")


class OtherProjectError(PlayheadError):
    """An admin of one project has asked for a key to another."""


class KeyManager:
    """Carries out one request of an admin, within the projects that they can reach."""

    def __init__(self, home: Home, config: Config, caller: Caller) -> None:
        self._home = home
        self._config = config
        self._caller = caller
        self._file = KeyFile(home)
        self._store_problem: str | None = None

    def create(self, new: NewKey) -> CreatedKey:
        """Create a key, and return it with its secret."""
        project = self._caller.sends_to if new.project is None else new.project
        self._check_new_key(new, project)
        secret = new_secret()
        key = Key(
            id=new_id(),
            name=new.name,
            role=new.role,
            project=project,
            digest=hash_secret(secret),
            created_at=now(),
            created_by=self._caller.name,
            day_budget_usd=new.day_budget_usd,
            month_budget_usd=new.month_budget_usd,
        )

        stored = self._read_store()
        earlier_runs_warning = None
        if all(other.project != project for other in [*stored, *self._file.read()]):
            earlier_runs_warning = self._warn_of_earlier_runs(project)
        with self._file.locked():
            namesakes = self._find(merge_keys(stored, self._file.read()), new.name, project)
            if any(namesake.is_active for namesake in namesakes):
                raise PlayheadError(
                    f"the project {project} already has a key named '{new.name}'. Choose another name, or revoke it."
                )
            # The entry comes first. If it failed afterwards, there would be a key whose secret nobody has seen.
            audit.record(self._home, self._caller, "create_key", key.name, project, f"role {key.role}")
            save_keys(self._home, self._file, [key])
        self._write_store([key])
        warning = " ".join(filter(None, [self._warn_of_unshared_change(), earlier_runs_warning]))
        return CreatedKey(**asdict(KeySummary.of(key)), warning=warning or None, key=secret)

    def revoke(self, name: str, project: str | None = None) -> ChangedKey:
        """Revoke a key for good. To revoke it again is harmless, and shares a revocation that the store has missed."""
        _check_name(name)
        keys = self._choose_to_revoke(name, project)
        revoked = [replace(key, revoked_at=key.revoked_at or now()) for key in keys]
        save_keys(self._home, self._file, revoked)
        self._write_store(revoked)
        if any(key.is_active for key in keys):
            audit.record_revocation(self._home, self._caller, name, keys[-1].project)

        if self._store_problem and not LocalServer.find(self._home):
            raise StoreError(
                f"the key '{name}' still works on every instance with another home: {self._store_problem} "
                "Revoke it again when the store is back, or now on each instance."
            )
        return ChangedKey(**asdict(KeySummary.of(revoked[-1])), warning=self._warn_of_unshared_change())

    def summarize(self) -> KeyList:
        """List the keys without their hashes."""
        summaries = [KeySummary.of(key) for key in self.read()]
        if self._store_problem:
            return KeyList(summaries, f"{self._store_problem} These are only the keys that this instance knows.")
        return KeyList(summaries)

    def read(self) -> list[Key]:
        """Return the keys that the caller can reach, including the revoked ones."""
        keys = merge_keys(self._read_store(), self._file.read())
        return [key for key in keys if self._caller.can_reach(key.project)]

    def restore(self, keys: list[Key]) -> list[KeySummary]:
        """Add a backup's keys and revocations. Returns the keys that did not work before, and work now."""
        if not keys:
            return []
        if self._caller.project is not None:
            raise OtherProjectError("only an admin of all projects can restore keys. Use PLAYHEAD_TOKEN.")
        known = self.read()
        self._require_store()
        known_digests = {key.digest for key in known}
        backup_digests = {key.digest for key in keys}
        restored = [key for key in merge_keys(known, keys) if key.digest in backup_digests]
        added = [key for key in restored if key.is_active and key.digest not in known_digests]

        for key in added:
            audit.record(self._home, self._caller, "create_key", key.name, key.project, f"role {key.role}, restored")
        save_keys(self._home, self._file, restored)
        self._write_store(restored)
        self._require_store()
        return [KeySummary.of(key) for key in added]

    def read_for_backup(self) -> list[Key]:
        """Return every key, or raise `StoreError`. Only an admin of all projects gets any, as only they can restore."""
        if self._caller.project is not None:
            return []
        keys = self.read()
        self._require_store()
        return keys

    def _check_new_key(self, new: NewKey, project: str) -> None:
        _check_name(new.name)
        if new.name.lower() == OWNER.name:
            raise PlayheadError(f"the audit log uses the name '{OWNER.name}' for PLAYHEAD_TOKEN. Choose another name.")
        check_project_name(project)
        if not self._caller.can_reach(project):
            raise OtherProjectError(
                f"'{self._caller.name}' can create keys only for the project {self._caller.project}. "
                "For another project, ask its admin or use PLAYHEAD_TOKEN."
            )
        for budget in (new.day_budget_usd, new.month_budget_usd):
            if budget is not None and not 0 < budget < math.inf:
                raise PlayheadError(f"{budget:g} cannot be a budget. Give a number of US dollars above 0, such as 2.5.")

    def _choose_to_revoke(self, name: str, project: str | None) -> list[Key]:
        """Return all that a project has had of this name. Two instances may each have created one at the same time."""
        keys = self._find(self.read(), name, project)
        if not keys:
            self._require_store()
            raise NotFoundError(f"there is no key named '{name}'. `playhead keys list` shows the names and projects.")
        active = [key for key in keys if key.is_active]
        if not active:
            return keys
        projects = sorted({key.project for key in active})
        if len(projects) > 1:
            raise PlayheadError(
                f"the projects {', '.join(projects)} each have a key named '{name}'. Name one, as with --project."
            )
        return self._find(keys, name, projects[0])

    @staticmethod
    def _find(keys: list[Key], name: str, project: str | None) -> list[Key]:
        return [key for key in keys if key.name == name and project in (None, key.project)]

    def _read_store(self) -> list[Key]:
        if self._config.store.url:
            return self._use_shared_store(get_stored_keys) or []
        # The embedded store is slow to open, and has nothing that the home lacks unless the home's file was lost.
        if self._file.version() is not None or not self._home.store.exists():
            return []
        with connect(self._home, self._config) as connection:
            return save_keys(self._home, self._file, get_stored_keys(connection.database))

    def _write_store(self, keys: list[Key]) -> None:
        if self._config.store.url:
            self._use_shared_store(lambda database: store_keys(database, keys))

    def _use_shared_store(self, work: Callable[[ClickHouse], _Result]) -> _Result | None:
        """Return the result of `work`, or None once the store has failed. A store that hangs counts as failed."""
        if self._store_problem:
            return None
        result: Future[_Result] = Future()

        def run() -> None:
            try:
                with contextlib.closing(open_clickhouse(self._home, self._config)) as database:
                    result.set_result(work(database))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # A pool's thread would keep a command from exiting.
        try:
            return result.result(_STORE_TIMEOUT_SECONDS)
        except TimeoutError:
            self._store_problem = "the store does not answer."
        except PlayheadError as error:
            self._store_problem = str(error)
        return None

    def _require_store(self) -> None:
        if self._store_problem:
            raise StoreError(self._store_problem)

    def _warn_of_earlier_runs(self, project: str) -> str | None:
        """Tell whoever creates a project's first key if stored runs are in that project already.

        A release without projects stored a label such as `@bot:matrix.org` as it was, which now names a project.
        """
        has_store = self._config.store.url or self._home.store.exists()
        if project == DEFAULT_PROJECT or not has_store:
            return None
        page = self._list_runs(RunFilter(project=project, limit=1, batches=True))
        problem = f"Stored runs whose ids start with @{project}: are in the project {project}"
        if page is None:
            problem += ", and Playhead could not check whether there are any."
        elif page.runs:
            problem += f", such as {page.runs[0].id}."
        else:
            return None
        return f"{problem} If its members must not read them, revoke this key, and use another name for the project."

    def _list_runs(self, wanted: RunFilter) -> RunPage | None:
        """Return the runs that match, or None if the store cannot be read."""
        if self._config.store.url:
            return self._use_shared_store(lambda database: list_runs(database, wanted))
        try:
            with connect(self._home, self._config) as connection:
                return list_runs(connection.database, wanted)
        except PlayheadError:
            return None

    def _warn_of_unshared_change(self) -> str | None:
        if not self._store_problem:
            return None
        return (
            f"{self._store_problem} The change holds on this instance now, "
            "and on the others once this one's `playhead serve` reaches the store."
        )


def _check_name(name: str) -> None:
    """Raise PlayheadError if this cannot be a key's name. The error does not quote it, since it may be a secret."""
    if name.startswith(KEY_PREFIX) or SECRET_PATTERN.search(name):
        raise PlayheadError("that looks like a key's secret. Give the key's name, such as shop-bot.")
    if not re.fullmatch(KEY_NAME_PATTERN, name):
        raise PlayheadError(
            "a key's name has up to 64 letters, digits, '.', '-' and '_', and starts with a letter or a digit. "
            "Use one such as shop-bot."
        )
