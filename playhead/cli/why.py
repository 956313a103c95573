"""`playhead why`: find the step that decided a failure, prove it, and try a fix."""

from typing import Annotated

import typer

from playhead.cli.compare import split_off_command
from playhead.cli.inputs import is_tape_source, open_store
from playhead.cli.options import RUN_HELP, AsJsonOption, Repeated, ReplayFlags, RunFilterFlags, SettingsFlags
from playhead.cli.staging import recording_to_store
from playhead.cli.why_flags import WhyFlags
from playhead.render.terminal import print_json, print_result
from playhead.schemas.errors import NotFoundError, PlayheadError

_RUN_HELP = f"{RUN_HELP} Without it, the filters choose the failed runs to group. Your agent's command goes after --."


def why(
    arguments: Annotated[Repeated, typer.Argument(metavar="[RUN] [-- CMD]", help=_RUN_HELP)] = None,
    *,
    flags: WhyFlags,
    changes: ReplayFlags,
    filters: RunFilterFlags,
    limit: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Print at most this many groups.")] = 20,
    as_json: AsJsonOption = False,
    settings: SettingsFlags,
) -> None:
    """Find the step that decided a failure, and prove it.

    On its own, this is free: it looks at the run's errors, and compares the run with passing runs of the same task.
    --judge and --prove call models, which costs money. A proof replays the run from several steps on its recorded
    model, and finds the last step from which replays still pass. No tool really runs. After an interruption, the same
    command resumes.

    To try a fix from the deciding step, give --replace, --system, --describe, --set or --model.

    Without RUN, it groups the failed runs by their deciding call, largest group first.

    Exits with 0 if it names a step or a missing call, and with 3 if it cannot. After trying a fix, it exits with 0 if
    the fix helps, with 1 if it does harm, and with 3 if neither is established.
    """
    names, command = split_off_command(arguments or [], "playhead why last --prove -- python agent.py")
    if len(names) > 1:
        raise PlayheadError("why takes one run. To group several, choose them with filters such as --tag.")
    if names and filters.is_given:
        raise PlayheadError("name one run, or choose runs with filters such as --tag, but not both.")
    if not names:
        if command or flags != WhyFlags() or changes != ReplayFlags():
            raise PlayheadError("a judge, a proof and a fix are for one run. Name it, as in: playhead why last --prove")
        raise typer.Exit(_print_groups(filters, limit, as_json))

    from playhead.cli.why_inquiry import Inquiry

    inquiry = Inquiry(_resolve(names[0]), flags, changes, command, settings)
    if flags.dry_run:
        inquiry.print_estimate(as_json)
        return
    with recording_to_store(settings.replay_context(), is_needed=inquiry.is_paid) as context:
        exit_status = inquiry.run(context, as_json)
    raise typer.Exit(exit_status)


def _resolve(name: str) -> str:
    """Return the id of the stored run that the user named."""
    from playhead.store.runs import resolve_run

    try:
        with open_store() as store:
            return store.read(resolve_run, name, replays=False)
    except NotFoundError:
        if is_tape_source(name):
            raise PlayheadError(
                "why compares a run with other stored runs, so it takes no tape. Store the tape's run with "
                "`playhead import`, and give its id."
            ) from None
        raise


def _print_groups(filters: RunFilterFlags, limit: int, as_json: bool) -> int:
    """Print the groups of failures, and return the exit code."""
    from playhead.render.why_text import format_failure_groups
    from playhead.store.why import group_failures

    with open_store() as store:
        failures = store.read(group_failures, filters.run_filter(limit=limit))
    if as_json:
        print_json(failures)
    else:
        print_result(format_failure_groups(failures))
    return 0 if any(group.is_explained for group in failures.groups) else 3
