"""Decides where the runs that a command makes are recorded while `PLAYHEAD_SERVER` is set.

Comparisons, proofs, evaluations and experiments are about the team's runs, so their results go to the server. They are
journaled in a home of their own first, which keeps them if the connection is lost.

`playhead run` and `playhead replay` are a person's own tries, which must not count in the team's figures. They stay on
this machine, as tapes.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from playhead.cli.inputs import get_server_url, open_store
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.config.home import Home
    from playhead.formats.recording import Recording
    from playhead.replay.options import ReplayContext


@contextlib.contextmanager
def recording_to_store(context: "ReplayContext", is_needed: bool = True) -> Iterator["ReplayContext"]:
    """Yield a context whose runs, scores and reports end up in the store that commands read.

    `is_needed` is false for a command that will record nothing, which any role may run.
    """
    url = get_server_url()
    if not (url and is_needed):
        yield context
        return

    staging = _create_staging_home(context.home, f"{url} {_check_admin(url)}")
    staged = dataclasses.replace(context, environment={**context.environment, "PLAYHEAD_HOME": str(staging.path)})
    send_recorded(staged)  # what an earlier command could not send
    try:
        yield staged
    finally:
        send_recorded(staged)


def send_recorded(context: "ReplayContext") -> None:
    """Send the server what has been recorded under a context from `recording_to_store`."""
    if not get_server_url():
        return
    from playhead.operations.upload import upload_journal

    try:
        with open_store() as store:
            upload_journal(context.home, store)
    except PlayheadError as error:
        raise PlayheadError(
            f"{error}\nThe results are kept in {context.home.path}. The next compare, evaluate, experiment or proof "
            "sends them first."
        ) from None


def _check_admin(url: str) -> str:
    """Refuse before any money is spent if the server would not take the results. Returns the caller's project."""
    from playhead.operations.actions import get_caller
    from playhead.schemas.callers import Permission

    with open_store() as store:
        caller = store.perform(get_caller)
    if not caller.may(Permission.MANAGE):
        raise PlayheadError(
            f"this command stores its results on {url}, which needs the role admin, and '{caller.name}' has "
            f"{caller.role}. Ask for an admin's key. Or export the runs, unset PLAYHEAD_SERVER, and import them here."
        )
    return caller.project or ""


def _create_staging_home(home: "Home", destination: str) -> "Home":
    """Return the home for the work that goes to one project of one server. It has this home's settings."""
    from playhead.config.home import Home
    from playhead.formats.files import atomic_write

    home.create()
    staging = Home(home.path / f"for-server-{hashlib.sha256(destination.encode()).hexdigest()[:12]}")
    staging.create()
    with atomic_write(staging.config, 0o600) as file:
        if home.config.exists():
            file.write(home.config.read_bytes())
    return staging


def keep_as_tape(recording: "Recording") -> Path:
    """Write a run to a tape in the home, and return its path."""
    from playhead.analysis.runs import step_numbers
    from playhead.config.home import Home
    from playhead.formats.tape import write_tape
    from playhead.schemas.projects import without_project

    home = Home.find(os.environ)
    home.create()
    tape = home.path / "tapes" / f"{without_project(recording.run)}.jsonl"
    tape.parent.mkdir(mode=0o700, exist_ok=True)
    write_tape(recording, step_numbers(recording), tape)
    return tape
