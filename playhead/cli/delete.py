"""`playhead delete`."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, TagsOption
from playhead.cli.terminal import out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.store.database import Database

_MOST_SHOWN, _SHORTEST_PREFIX = 10, 4


def delete(
    names: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="Ids, or `last`.")] = None,
    tag: TagsOption = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only runs that had ended by then, such as 30d or 2026-12-24.")
    ] = None,
    replays: Annotated[bool, typer.Option("--replays", help="Their replays too, which hold copies.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Remove runs from the store and from its disk, for good."""
    from playhead.analysis.wording import counted
    from playhead.cli.stored import home_and_config, open_store
    from playhead.journal.redaction.redactor import Redactor
    from playhead.journal.scrub import Scrubber
    from playhead.recorder.on_demand import visit
    from playhead.store.listing import replays_of, runs_like

    # An unset variable in a script must not widen what is deleted.
    if older_than == "" or not all(one.partition("=")[0].strip() for one in tag or ()):
        raise PlayheadError(
            "--tag or --older-than is empty. Give it a value, such as --tag user=42 or --older-than 30d."
        )
    if bool(names) == bool(tag or older_than):
        raise PlayheadError("name the runs to delete, or else choose them with --tag, --older-than or both.")
    home, config = home_and_config()
    scrubber = Scrubber(redactor=Redactor.of(config.redact))
    if any(scrubber.text(one) != one for one in tag or ()):
        raise PlayheadError(
            "[redact] removes such a tag before it is stored, so no run can be found by it. "
            "Name the runs, and tag later ones with an id that it leaves alone."
        )
    with open_store() as database:  # closed again before the question, which may be left unanswered
        named = [_meant(database, scrubber.run_id(name)) for name in names or ()]
        runs = list(dict.fromkeys(named)) or runs_like(database, tag or (), older_than or "")
        copies = replays_of(database, runs)
        runs, copies = (runs + copies, []) if replays else (runs, copies)
        if runs and not yes:
            _show(database, runs)
    if not runs:
        say("No run matches, so nothing was deleted.")
    else:
        if copies:
            staying = f"{counted(len(copies), 'replay')} with copies of the prompts will stay, such as {copies[0]}"
            say(f"{staying}. --replays takes those too.")
        if not yes:
            _confirm(counted(len(runs), "run"))
        with visit(home, config) as store:
            is_off_the_disk = store.delete(runs)
        later = "" if is_off_the_disk else ". The files that held them go within minutes."
        say(f"deleted {f'run {runs[0]}' if len(runs) == 1 else counted(len(runs), 'run')}{later}")
    if as_json:
        out_json({"deleted": runs, "replays_kept": copies})


def _meant(database: "Database", name: str) -> str:
    """A prefix stands only for an id that Playhead made: once job-1 is gone, it must not name job-12."""
    from playhead.store.listing import resolve_run, summary_of

    run = summary_of(database, resolve_run(database, name))
    is_made = re.fullmatch("[0-9a-f]{16}", run.id) and (run.command is not None or not run.labelled)
    if name not in (run.id, "last") and not (is_made and len(name) >= _SHORTEST_PREFIX):
        raise PlayheadError(f"there is no run '{name}'. If you mean '{run.id}', give its whole id.")
    return run.id


def _show(database: "Database", runs: list[str]) -> None:
    from playhead.cli.tables import local_time, table
    from playhead.store.listing import summary_of

    shown = (summary_of(database, run) for run in runs[:_MOST_SHOWN])
    say(table([(run.id, local_time(run.started_at), run.status, run.title) for run in shown]))
    if len(runs) > _MOST_SHOWN:
        say(f"and {len(runs) - _MOST_SHOWN:,} more")


def _confirm(what: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise PlayheadError(f"this would delete {what} for good. Add --yes to do it.")
    if not typer.confirm(f"Delete {what} for good?", err=True):
        raise PlayheadError("nothing was deleted.")
