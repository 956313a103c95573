"""The commands that manage the store's contents: `export`, `import`, `delete` and `reindex`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import get_server_url, open_store, stored_id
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
from playhead.schemas.errors import NotFoundError, PlayheadError

if TYPE_CHECKING:
    from playhead.operations.store import Store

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
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs of this project.")] = None,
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
    from playhead.operations.actions import RunsToDelete, select_runs_to_delete
    from playhead.recorder.deletion import plan_deletion

    tags = tag or []
    filters = {"--user": user, "--session": session, "--until": until, "--older-than": older_than}
    _check_selection(names or [], tags, filters)
    selection = RunsToDelete(
        names=names or [],
        tags=tags,
        user=_label_as_stored(user),
        session=_label_as_stored(session),
        until=until or "",
        older_than=older_than or "",
        project=project,
    )

    # The store is closed again before the confirmation, which the user may leave unanswered.
    with open_store() as store:
        run_ids = store.perform(select_runs_to_delete, selection)
        plan = store.read(plan_deletion, run_ids, with_replays=replays)
        if plan.deleted and not yes:
            _print_runs(store, plan.deleted)

    if plan.deleted:
        if plan.replays_kept:
            print_message(
                f"Playhead will keep {format_count(len(plan.replays_kept), 'replay')} with copies of the prompts, "
                f"such as {plan.replays_kept[0]}. Add --replays to delete replays too."
            )
        if not yes:
            _confirm_deletion(format_count(len(plan.deleted), "run"))
        _delete_runs(plan.deleted)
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


def _print_runs(store: "Store", run_ids: list[str]) -> None:
    from playhead.store.runs import get_summary

    rows = []
    for run_id in run_ids[:_MAX_RUNS_LISTED]:
        try:
            run = store.read(get_summary, run_id)
        except NotFoundError:
            rows.append((run_id, "", "", "a trace with no GenAI span"))
        else:
            rows.append((run.id, format_local_time(run.started_at), run.shown_status, run.title))
    print_message(format_table(rows))
    if len(run_ids) > _MAX_RUNS_LISTED:
        print_message(f"and {len(run_ids) - _MAX_RUNS_LISTED:,} more")


def _confirm_deletion(what: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise PlayheadError(f"this would permanently delete {what}. Add --yes to confirm.")
    if not typer.confirm(f"Permanently delete {what}?", err=True):
        raise PlayheadError("nothing was deleted.")


def _delete_runs(run_ids: list[str]) -> None:
    from playhead.operations.actions import delete_runs

    with open_store() as store:
        files_are_gone = store.perform(delete_runs, run_ids)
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
    from playhead.operations.actions import reindex_runs
    from playhead.recorder.reindex import iter_run_groups
    from playhead.store.runs import get_verdicts, resolve_run

    if config_file and get_server_url():
        raise PlayheadError("PLAYHEAD_SERVER is set, and a server reindexes with its own settings. Leave --config out.")
    is_complete = True
    with open_store(config_file) as store:
        selected = {store.read(resolve_run, name) for name in names} if names else None
        batches = list(store.read(iter_run_groups, selected))
        total = sum(map(len, batches))
        before = store.read(get_verdicts)
        with progress_bar("runs", total) as advance:
            for batch in batches:
                is_complete &= store.perform(reindex_runs, batch)
                for _ in batch:
                    advance()
        after = store.read(get_verdicts)

    if not is_complete:
        raise PlayheadError(
            "a bug in Playhead kept some runs from being analyzed, so they are unchanged. "
            "Reindex runs by name to find out which."
        )
    changed = [run_id for run_id in before.keys() & after.keys() if before[run_id] != after[run_id]]
    print_message(
        f"Playhead read {format_count(total, 'run')} again; the status or cause changed in {len(changed):,} of them."
    )
