"""The commands that manage the store's contents: `export`, `import`, `delete` and `reindex`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import load_home_and_config, open_store, stored_id
from playhead.cli.options import (
    RUN_HELP,
    ConfigFileOption,
    Repeated,
    RunFilterFlags,
    TagsOption,
)
from playhead.render.terminal import (
    format_local_time,
    format_table,
    print_json,
    print_message,
    print_warning,
    progress_bar,
)
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.config.home import Home
    from playhead.schemas.settings import Config
    from playhead.store.database import Database

_GENERATED_RUN_ID = re.compile("[0-9a-f]{16}")
_MIN_PREFIX_LENGTH = 4
_MAX_RUNS_LISTED = 10

_PrintTransferOption = Annotated[
    bool, typer.Option("--json", help="Print the run as JSON. For many runs, print the number of `runs`.")
]


def export(
    name: Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)] = "",
    command: Annotated[
        Repeated, typer.Argument(metavar="-- CMD", help="With --suite, the command that the new cases run.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The tape or the backup to write.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Take every run that matches the filters. With -o, write a backup.")
    ] = False,
    suite: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add the runs to this test suite. `last` then skips replays."),
    ] = None,
    tasks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add the selected runs to this JSON Lines file of an experiment's tasks."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --suite or --tasks, take only the newest N runs.")
    ] = None,
    redact: Annotated[
        Repeated,
        typer.Option(
            metavar="NAME|REGEX",
            help="Also remove this from the tape: `email`, `card`, `keys`, or a pattern. Repeatable.",
        ),
    ] = None,
    as_json: _PrintTransferOption = False,
    *,
    filters: RunFilterFlags,
) -> None:
    """Save runs as a tape, as tests or as tasks, or back them up.

    `playhead export RUN -o FILE` writes a tape, to which your [redact] settings apply.

    `playhead export RUN --suite FILE` also adds a case for the tape to a test suite, and removes API keys from the
    tape. Without -o, the tape goes in the folder `tapes` beside the suite.

    In place of RUN, you can give the filters of `playhead runs`. With --suite or --tasks, Playhead then takes each
    matching run that has ended and is not a replay, unless the file has that run already. A task has the run's `id`,
    the user's first message as `input`, and all of the user's messages as `turns`.

    `playhead export --all -o FILE` writes a backup. It never replaces a zip file that is not a backup, and never
    replaces a backup with an empty one.
    """
    from playhead.cli.export import export_run, export_suite, export_tasks
    from playhead.cli.transfer import export_backup

    command = command or []
    redact = redact or []
    selects_many = everything or filters.is_given or limit is not None
    if selects_many and _arguments_after_double_dash() == [name, *command]:
        # With no run before `--`, Typer has taken the command's first word for the run.
        command = [name, *command]
        name = ""
    if name and (selects_many or tasks):
        raise PlayheadError("either name one run, or select runs with --all or with filters such as --since.")
    if command and not suite:
        raise PlayheadError("a command is only used by a test suite. Add --suite FILE, or leave the command out.")

    result: object
    if everything and not (suite or tasks):
        if redact or limit or not output:
            raise PlayheadError("a backup takes only filters and a file, as in: playhead export --all -o backup.zip")
        result = {"runs": export_backup(output, filters.run_filter() if filters.is_given else None)}
    elif name:
        if not (output or suite):
            raise PlayheadError("name the tape to write with -o run.jsonl, or a test suite with --suite FILE.")
        result = export_run(name, output, suite, command, redact)
    elif not selects_many:
        raise PlayheadError(
            "name a run, as in `playhead export last -o run.jsonl`, or give filters such as --since 24h, or --all."
        )
    elif suite and not (tasks or output):
        result = {"runs": export_suite(filters.run_filter(), limit, suite, command, redact)}
    elif tasks and not (suite or output):
        result = {"runs": export_tasks(filters.run_filter(), limit, tasks, redact)}
    else:
        raise PlayheadError("say where the selected runs go, with one of --suite FILE, --tasks FILE and --all -o FILE.")
    if as_json:
        print_json(result)


def _arguments_after_double_dash() -> list[str]:
    if "--" not in sys.argv:
        return []
    return sys.argv[sys.argv.index("--") + 1 :]


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A tape, or a backup from `playhead export --all`.")],
    as_json: _PrintTransferOption = False,
) -> None:
    """Add the runs of a tape or a backup to the store.

    Runs keep their ids and their bytes, except for what your [redact] settings remove. If a tape has an error,
    Playhead imports none of it. It never overwrites a stored step, and warns you if the tape's version differs.
    """
    from playhead.cli.transfer import import_backup, import_tape
    from playhead.formats.backup import looks_like_backup

    result = {"runs": import_backup(file)} if looks_like_backup(file) else import_tape(file)
    if as_json:
        print_json(result)


def delete(
    names: Annotated[Repeated, typer.Argument(metavar="RUN", help="The ids of the runs to delete, or `last`.")] = None,
    tag: TagsOption = None,
    user: Annotated[str | None, typer.Option("--user", metavar="ID", help="Only runs of this end user.")] = None,
    session: Annotated[str | None, typer.Option("--session", metavar="ID", help="Only runs of this session.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Only runs that started before this time.")] = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Only runs that had ended by this time, such as 30d (ago) or 2026-12-24."),
    ] = None,
    replays: Annotated[
        bool, typer.Option("--replays", help="Also delete their replays, which hold copies of the prompts.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask for confirmation. Required if there is no terminal.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print `deleted` and `replays_kept` as JSON.")] = False,
) -> None:
    """Permanently delete runs from the store and the disk.

    Name the runs, or select them with filters such as --user and --older-than. A run must match all of the filters. You
    can shorten an id that Playhead generated to its first four characters, but you must give any other id whole.

    The calls in which a judge read a run are deleted with that run.
    """
    from playhead.analysis.formatting import format_count
    from playhead.recorder.deletion import plan_deletion
    from playhead.store.runs import find_runs_to_delete

    tags = tag or []
    filters = {"--user": user, "--session": session, "--until": until, "--older-than": older_than}
    _check_selection(names or [], tags, filters)
    home, config = load_home_and_config()
    run_names = _names_as_stored(names or [], tags, config)
    user = _label_as_stored(user)
    session = _label_as_stored(session)

    # The store is closed again before the confirmation, which the user may leave unanswered.
    with open_store() as database:
        if run_names:
            run_ids = list(dict.fromkeys(_resolve_strictly(database, name) for name in run_names))
        else:
            run_ids = find_runs_to_delete(database, tags, older_than or "", user, session, until or "")
        plan = plan_deletion(database, run_ids, with_replays=replays)
        if plan.deleted and not yes:
            _print_runs(database, plan.deleted)

    if plan.deleted:
        if plan.replays_kept:
            print_message(
                f"Playhead will keep {format_count(len(plan.replays_kept), 'replay')} with copies of the prompts, "
                f"such as {plan.replays_kept[0]}. Add --replays to delete replays too."
            )
        if not yes:
            _confirm_deletion(format_count(len(plan.deleted), "run"))
        _delete_runs(home, config, plan.deleted)
    else:
        print_message("No run matches, so nothing was deleted.")
    if as_json:
        print_json(plan)


def _check_selection(names: list[str], tags: list[str], filters: dict[str, str | None]) -> None:
    """`filters` has the value of each other filter, by its flag. It is None for a flag that was not given."""
    # An unset variable in a script gives an empty value, which must not select more runs than intended.
    if any(not tag.partition("=")[0].strip() for tag in tags):
        raise PlayheadError("--tag is empty. Give it a value, such as --tag tenant=42.")
    for flag, value in filters.items():
        if value is not None and not value.strip():
            raise PlayheadError(f"{flag} is empty. Give it a value, or leave it out.")

    has_filter = bool(tags) or any(filters.values())
    if bool(names) == has_filter:
        raise PlayheadError("either name the runs to delete, or select them with filters such as --user or --tag.")


def _label_as_stored(label: str | None) -> str:
    """Return a user's or a session's id as it is stored, and warn if redaction may hide some of its runs."""
    stored = stored_id(label or "")
    if label and stored != label:
        print_warning(
            "your [redact] settings remove this id. Playhead finds the runs that had it as a label, but not those "
            "that had it only in a request's body."
        )
    return stored


def _names_as_stored(names: list[str], tags: list[str], config: "Config") -> list[str]:
    """Redact the names as run ids were redacted when recorded.

    A tag that redaction changes is refused, because its redacted form would match other people's runs too.
    """
    from playhead.journal.redaction import Redactor
    from playhead.journal.scrub import Scrubber

    scrubber = Scrubber(redactor=Redactor.from_settings(config.redact))
    if any(scrubber.scrub_text(tag) != tag for tag in tags):
        raise PlayheadError(
            "your [redact] settings remove this tag's value before it is stored, so it cannot select runs. "
            "Name the runs instead, and tag future runs with an id that is not redacted."
        )
    return [scrubber.scrub_run_id(name) for name in names]


def _resolve_strictly(database: "Database", name: str) -> str:
    """Return the id of the named run. Only a generated id may be shortened: job-1 must never delete job-12."""
    from playhead.store.runs import get_summary, resolve_run

    run = get_summary(database, resolve_run(database, name))
    if name in (run.id, "last"):
        return run.id
    named_by_agent = run.labelled and run.command is None
    if named_by_agent or not _GENERATED_RUN_ID.fullmatch(run.id) or len(name) < _MIN_PREFIX_LENGTH:
        raise PlayheadError(f"there is no run '{name}'. If you mean '{run.id}', give its whole id.")
    return run.id


def _print_runs(database: "Database", run_ids: list[str]) -> None:
    from playhead.store.runs import get_summary

    runs = [get_summary(database, run_id) for run_id in run_ids[:_MAX_RUNS_LISTED]]
    rows = [(run.id, format_local_time(run.started_at), run.shown_status, run.title) for run in runs]
    print_message(format_table(rows))
    if len(run_ids) > _MAX_RUNS_LISTED:
        print_message(f"and {len(run_ids) - _MAX_RUNS_LISTED:,} more")


def _confirm_deletion(what: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise PlayheadError(f"this would permanently delete {what}. Add --yes to confirm.")
    if not typer.confirm(f"Permanently delete {what}?", err=True):
        raise PlayheadError("nothing was deleted.")


def _delete_runs(home: "Home", config: "Config", run_ids: list[str]) -> None:
    from playhead.recorder.on_demand import delete_permanently

    files_are_gone = delete_permanently(home, config, run_ids)
    if len(run_ids) == 1:
        print_message(f"Deleted run {run_ids[0]}.")
    else:
        print_message(f"Deleted {len(run_ids):,} runs.")
    if not files_are_gone:
        print_message("The store removes the old files from its disk within minutes.")


def reindex(
    names: Annotated[
        Repeated, typer.Argument(metavar="RUN", help="The runs to analyze again. By default, all of them.")
    ] = None,
    config_file: ConfigFileOption = None,
) -> None:
    """Analyze stored runs again with the current settings.

    Use it after you change prices or the rules for findings. It is safe to interrupt, and to run while `playhead serve`
    is running.
    """
    from playhead.analysis.formatting import format_count
    from playhead.config.home import Home
    from playhead.config.load import load_config
    from playhead.journal.entries import ReindexEntry
    from playhead.recorder.interventions import append_to_journal
    from playhead.recorder.on_demand import open_synced_store
    from playhead.recorder.reindex import iter_run_groups
    from playhead.store.runs import get_verdicts, resolve_run

    home = Home.find(os.environ)
    config = load_config(home, os.environ, config_file)
    with open_synced_store(home, config) as store:
        database = store.database
        selected = {resolve_run(database, name) for name in names} if names else None
        batches = list(iter_run_groups(database, selected))
        total = sum(map(len, batches))
        before = get_verdicts(database)
        damaged_before = store.folder.count_damaged()

        with progress_bar("runs", total) as advance:
            for batch in batches:
                append_to_journal(home, ReindexEntry(batch, config.prices, config.rules))
                store.catch_up(patient=True)
                for _ in batch:
                    advance()
        after = get_verdicts(database)

    if store.folder.count_damaged() > damaged_before:
        raise PlayheadError(
            "a bug in Playhead kept some runs from being analyzed, so they are unchanged. "
            "Reindex runs by name to find out which."
        )
    changed = [run_id for run_id in before.keys() & after.keys() if before[run_id] != after[run_id]]
    print_message(
        f"Playhead read {format_count(total, 'run')} again; the status or cause changed in {len(changed):,} of them."
    )
