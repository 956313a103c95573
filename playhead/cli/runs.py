"""`playhead stop` and `playhead resolve`.

`playhead show`.

`playhead score`.

`playhead runs`.
"""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import (
    AsJsonOption,
    LimitOption,
    RunNameArgument,
    SinceOption,
    SourceArgument,
    StatusOption,
    TagsOption,
)
from playhead.render.terminal import out, out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.schemas.runs import RunSummary


def runs(
    status: StatusOption = "",
    tag: TagsOption = None,
    cause: Annotated[str, typer.Option(metavar="SIGNATURE", help="Only runs with this cause, from `stats`.")] = "",
    attention: Annotated[bool, typer.Option("--attention", help="Only runs that need a person.")] = False,
    q: Annotated[str, typer.Option("--search", "-q", metavar="TEXT", help="Only runs in which this was said.")] = "",
    since: SinceOption = "",
    limit: LimitOption = 50,
    cursor: Annotated[str, typer.Option(metavar="NEXT", help="Go on from an earlier page.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """List runs, newest first."""
    from playhead.cli.stored import open_store
    from playhead.schemas.runs import TRIAL_TAG
    from playhead.store.runs import RunFilter, list_runs

    with open_store() as database:
        page = list_runs(database, wanted := RunFilter(status, tag or (), q, since, limit, cursor, cause, attention))
        if hides := not (as_json or tag) and any(TRIAL_TAG in run.tags for run in page.runs):
            page = list_runs(database, dataclasses.replace(wanted, batches=False))
    if hides:
        say("Trials and the replays of comparisons are left out. --tag experiment or --tag comparison lists them.")
    if as_json:
        out_json(page)
    elif page.runs:
        _print_table(page.runs)
        if page.next:
            say(f"There are older ones: add --cursor {page.next}")
    elif hides or status or tag or q or since or cursor or cause or attention:
        say("No run matches.")
    else:
        say("No run has been recorded yet. Record one with `playhead run -- python agent.py`.")


def _print_table(listed: "list[RunSummary]") -> None:
    from playhead.analysis import formatting as wording
    from playhead.render.terminal import local_time, table

    rows = [("RUN", "STARTED", "STATUS", "STEPS", "TIME", "COST", "TASK")]
    for run in listed:
        figures = (str(run.step_count), wording.duration(run.duration_ms), wording.run_cost(run))
        marks = "".join(f"({mark}) " for mark in wording.run_marks(run))
        rows.append((run.id, local_time(run.started_at), run.status, *figures, marks + run.title))
    out(table(rows))


def score(
    run_name: RunNameArgument,
    passed: Annotated[bool, typer.Option("--pass", help="The run did what it should.")] = False,
    failed: Annotated[bool, typer.Option("--fail", help="It did not, whatever its calls look like.")] = False,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why.")] = "",
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What was judged, or by whom.")] = "default",
    value: Annotated[float | None, typer.Option(metavar="NUMBER", help="A grade to keep with the verdict.")] = None,
    as_json: AsJsonOption = False,
) -> None:
    """Record a verdict on a run. A later one with the same name takes its place."""
    import msgspec

    from playhead.cli.stored import home_and_config, open_store
    from playhead.recorder.on_demand import record_score
    from playhead.schemas.events import Scored
    from playhead.store.read import get_run
    from playhead.store.runs import resolve_run

    if passed == failed:
        raise PlayheadError('give either --pass or --fail, as in: playhead score last --fail --note "wrong city"')
    try:
        said = msgspec.convert({"ok": passed, "name": name, "note": note, "value": value}, Scored)
    except msgspec.ValidationError as error:
        raise PlayheadError(f"the score cannot be used. {str(error).replace('`$.', '`--')}.") from None
    with open_store() as database:
        id = resolve_run(database, run_name)
    home, config = home_and_config()
    record_score(home, id, said, config.redact)
    with open_store() as database:
        run = get_run(database, id)
    say(f"run {run.id} is scored as {'passed' if passed else 'failed'}; its status is {run.status}")
    if as_json:
        out_json(run.summary())


if TYPE_CHECKING:
    from playhead.formats.recording import Recording
    from playhead.schemas.runs import Run


def show(source: SourceArgument, as_json: AsJsonOption = False) -> None:
    """Print the findings and transcript of a run or a tape."""
    from playhead.analysis.transcript import transcript_of
    from playhead.cli.options import is_a_tape
    from playhead.render.run_text import run_summary, transcript_lines

    # Printing waits until the store is closed: a pager that is left open must not hold its lock.
    run, recording = _taped(Path(source)) if is_a_tape(source) else _stored(source, with_bodies=not as_json)
    if as_json or recording is None:
        out_json(run)
    else:
        out("\n".join([run_summary(run), *transcript_lines(transcript_of(run, recording))]))


def _taped(tape: Path) -> "tuple[Run, Recording]":
    from playhead.formats.tape import read_tape
    from playhead.replay.options import ReplayContext
    from playhead.replay.recordings import ended_run, with_recorded_rules

    recording = read_tape(tape)
    return ended_run(recording, with_recorded_rules(ReplayContext(os.environ).config(), recording)), recording


def _stored(name: str, with_bodies: bool) -> "tuple[Run, Recording | None]":
    from playhead.cli.stored import open_store
    from playhead.store.read import get_recording, get_run
    from playhead.store.runs import resolve_run

    with open_store() as database:
        run = get_run(database, resolve_run(database, name))
        return run, get_recording(database, run.id, verify=False) if with_bodies else None


if TYPE_CHECKING:
    from playhead.schemas.runs import RunSummary


def stop(
    name: RunNameArgument,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why. The agent is told in its error.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """Stop a run. Its calls in flight are cancelled, and its next ones refused."""
    from playhead.cli.stored import home_and_config
    from playhead.proxy.transports.limits import how_to_resume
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
    from playhead.store.runs import resolve_run, summary_of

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
