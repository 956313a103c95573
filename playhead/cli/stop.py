"""`playhead stop` and `playhead resolve`."""

from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, RunNameArgument
from playhead.cli.terminal import out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.schemas.runs import RunSummary


def stop(
    name: RunNameArgument,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why. The agent is told in its error.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """Stop a run. Its calls in flight are cancelled, and its next ones refused."""
    from playhead.cli.stored import home_and_config
    from playhead.proxy.limits.limiter import how_to_resume
    from playhead.recorder.interventions import stop_run, why_it_cannot_stop

    run = _found(name)
    if run and (why := why_it_cannot_stop(run)):
        raise PlayheadError(why)
    home, config = home_and_config()
    stop_run(home, id := run.id if run else name, note, config.redact)
    say(f"run {id} is stopped: its calls are cancelled and refused. {how_to_resume(id)}")
    if as_json:
        out_json(run and _found(id))


def resolve(
    name: RunNameArgument,
    note: Annotated[str, typer.Option(metavar="TEXT", help="What was found, or done.")] = "",
    resume: Annotated[bool, typer.Option("--resume", help="Let a stopped run go on, with its limits anew.")] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Note that a person has seen to a run."""
    from playhead.cli.stored import home_and_config
    from playhead.recorder import interventions

    if not note.strip():
        raise PlayheadError('give a note, as in: playhead resolve last --note "refunded by hand"')
    run = _found(name)
    home, config = home_and_config()
    interventions.resolve(home, id := run.id if run else name, note, resume, config.redact)
    stays = ", and stays stopped; --resume lets it go on" if run and run.stopped else ""
    say(f"run {id} is resolved{', and may go on' if resume else stays}")
    if as_json:
        out_json(run and _found(id))


def _found(name: str) -> "RunSummary | None":
    """None if the store is down: a runaway must be stopped even then."""
    from playhead.cli.stored import open_store
    from playhead.schemas.exchange import run_id_problem
    from playhead.store.database import StoreError
    from playhead.store.listing import resolve_run, summary_of

    try:
        with open_store() as database:
            run = summary_of(database, resolve_run(database, name))
    except StoreError as error:
        if run_id_problem(name):
            raise
        say(f"playhead: warning: {error}\nSo '{name}' is taken to be the run's whole id.")
        return None
    if name not in (run.id, "last") and run.labelled and run.command is None:  # job-1 must not stop job-12
        raise PlayheadError(f"there is no run '{name}'. If you mean '{run.id}', give its whole label.")
    return run
