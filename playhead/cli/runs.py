"""The commands that list, show and act on runs: `runs`, `show`, `score`, `stop` and `resolve`."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from playhead.cli.inputs import is_tape_source, open_store
from playhead.cli.options import (
    AsJsonOption,
    CursorOption,
    RunFilterFlags,
    RunNameArgument,
    SourceArgument,
)
from playhead.render.terminal import print_json, print_message, print_result, print_warning
from playhead.schemas.errors import PlayheadError
from playhead.schemas.projects import without_project

if TYPE_CHECKING:
    from playhead.formats.recording import Recording
    from playhead.schemas.events import Scored, ScoreRemoved
    from playhead.schemas.runs import Run, RunSummary

_PrintRunOption = Annotated[bool, typer.Option("--json", help="Print the updated run as JSON.")]


def runs(
    filters: RunFilterFlags,
    limit: Annotated[int, typer.Option(metavar="N", help="List at most this many runs, up to 1,000.")] = 50,
    cursor: CursorOption = "",
    as_json: AsJsonOption = False,
) -> None:
    """List recorded runs, newest first.

    The table leaves out the runs that Playhead makes in batches: an experiment's trials, a judge's calls, and the
    replays of comparisons and proofs. Give any --tag to see them. --json hides nothing, and prints the same as
    `GET /api/runs`.
    """
    from playhead.render.run_text import format_run_table
    from playhead.store.runs import add_total, list_runs

    run_filter = filters.run_filter(limit=limit, cursor=cursor)
    with open_store() as store:
        everything = store.read(list_runs, run_filter)
        page = everything
        if as_json:
            page = store.read(add_total, run_filter, page)
        elif not filters.tag:
            page = store.read(list_runs, dataclasses.replace(run_filter, batches=False))

    if {run.id for run in everything.runs} - {run.id for run in page.runs}:
        print_message("Trials, judges and batches of replays are hidden. Use --tag experiment, comparison or why.")
    if as_json:
        print_json(page)
    elif page.runs:
        print_result(format_run_table(page.runs))
        if page.next:
            print_message(f"To see older runs, add --cursor {page.next}")
    elif not filters.is_given and not cursor:
        print_message("No run has been recorded yet. Record one with `playhead run -- python agent.py`.")
    else:
        print_message("No run matches.")


def show(
    source: SourceArgument,
    as_json: AsJsonOption = False,
    step: Annotated[
        str | None,
        typer.Option(metavar="N", help="Print only this step, given by its number or its id, with longer texts."),
    ] = None,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Shorten no text, and unfold a coding agent's boilerplate. With --step, add the history it sent.",
        ),
    ] = False,
) -> None:
    """Print a run's findings and its transcript.

    The cause of a failure comes first, then any other findings, then the steps as a tree. Long texts are shortened.
    --json prints the same as `GET /api/runs/ID`, or with --step, as `GET /api/steps/ID`.
    """
    from playhead.analysis.step_transcript import build_step_transcript, find_step
    from playhead.analysis.transcript import build_transcript
    from playhead.render.run_text import format_run_summary, format_step, format_transcript
    from playhead.render.span_text import format_span_tree

    # Nothing is printed until the store is closed, so that an open pager cannot hold the store's lock.
    recording: Recording | None
    if is_tape_source(source):
        run, recording = _read_tape_run(Path(source))
    else:
        run, recording = _read_stored_run(source, with_recording=not as_json)

    chosen = None if step is None else find_step(run, step)
    if as_json or recording is None:
        print_json(chosen or run)
    elif chosen:
        print_result(format_step(build_step_transcript(run, recording, chosen, full), full))
    else:
        transcript = build_transcript(run, recording, is_full=full)
        lines = [format_run_summary(run), *format_span_tree(run), *format_transcript(transcript, is_full=full)]
        print_result("\n".join(lines))


def _read_tape_run(tape: Path) -> "tuple[Run, Recording]":
    from playhead.formats.tape import read_tape
    from playhead.replay.options import ReplayContext
    from playhead.replay.recordings import read_ended_run, with_recorded_rules

    recording = read_tape(tape)
    config = with_recorded_rules(ReplayContext(os.environ).config(), recording)
    return read_ended_run(recording, config), recording


def _read_stored_run(name: str, with_recording: bool) -> "tuple[Run, Recording | None]":
    from playhead.store.read import get_recording, get_run
    from playhead.store.runs import resolve_run

    with open_store() as store:
        run = store.read(get_run, store.read(resolve_run, name))
        if not with_recording:
            return run, None
        return run, store.read(get_recording, run.id, verify=False)


def score(
    run_name: RunNameArgument,
    passed: Annotated[bool, typer.Option("--pass", help="The run did what it should.")] = False,
    failed: Annotated[bool, typer.Option("--fail", help="The run did not, even if all its calls succeeded.")] = False,
    note: Annotated[str, typer.Option(metavar="TEXT", help="The reason, in up to 10,000 characters.")] = "",
    name: Annotated[
        str,
        typer.Option("--name", metavar="NAME", help="The score's name. Give an evaluator's name to overrule it."),
    ] = "default",
    value: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="A rating, with or without --pass or --fail.")
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="N", help="Score only this step, given by its number or its id.")
    ] = None,
    remove: Annotated[
        bool,
        typer.Option("--remove", help="Remove the score with this name and step. A person's goes before any other."),
    ] = False,
    as_json: _PrintRunOption = False,
) -> None:
    """Score a run or one of its steps.

    Give --pass, --fail or --value. A run can have several scores, and a new one replaces a person's earlier score with
    the same name and step. A failing score of a step fails the run.
    """
    from playhead.analysis.formatting import format_ineffective_pass
    from playhead.analysis.step_transcript import find_step
    from playhead.operations.actions import remove_score, score_run
    from playhead.store.read import get_run
    from playhead.store.runs import resolve_run

    has_score = passed or failed or value is not None
    if (passed and failed) or has_score == remove:
        raise PlayheadError(
            'give --pass, --fail, --value or --remove, as in: playhead score last --fail --note "wrong city"'
        )
    with open_store() as store:
        run = store.read(get_run, store.read(resolve_run, run_name))
        step_id = None if step is None else find_step(run, step).id
        subject = f"step {run.numbers[step_id]} of run {run.id}" if step_id else f"run {run.id}"
        if remove:
            store.perform(remove_score, run.id, _build_removal(run, name, step_id))
            done = f"Removed the score '{name}' from {subject}."
        else:
            verdict = passed if passed or failed else None
            store.perform(score_run, run.id, _build_score(verdict, name, note, value, step_id))
            outcome = {True: "as passed", False: "as failed", None: f"with the value {value}"}[verdict]
            done = f"Scored {subject} {outcome}."

    with open_store() as store:  # Opening it again takes in the change.
        run = store.read(get_run, run.id)
    print_message(f"{done} The run's status is now {run.shown_status}.")
    if passed and (remark := format_ineffective_pass(run)):
        print_message(f"{remark} To choose one, give --name and --step.")
    if as_json:
        print_json(run.summary())


def _build_score(verdict: bool | None, name: str, note: str, value: float | None, step: str | None) -> "Scored":
    from playhead.schemas.events import Scored

    try:
        return msgspec.convert({"ok": verdict, "name": name, "note": note, "value": value, "step": step}, Scored)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`--")  # Each field has the name of its flag.
        raise PlayheadError(f"the score is not valid. {problem}.") from None


def _build_removal(run: "Run", name: str, step: str | None) -> "ScoreRemoved":
    """Choose the score to remove: a person's with this name and step, or else an evaluator's or a check's."""
    from playhead.schemas.events import ScoreRemoved

    named = [existing for existing in run.scores if existing.name == name]
    if any(existing.source == "person" and existing.step == step for existing in named):
        return ScoreRemoved(name, step)
    for existing in named:
        if existing.source != "person" and step is None:
            return ScoreRemoved(name, source=existing.source)
    raise PlayheadError(f"run {run.id} has no such score. `playhead show` lists its scores: give --name and --step.")


def stop(
    name: RunNameArgument,
    note: Annotated[str, typer.Option(metavar="TEXT", help="The reason. The agent receives it in its error.")] = "",
    as_json: _PrintRunOption = False,
) -> None:
    """Stop a run: cancel its calls, and refuse new ones.

    If the agent chose the run's id, give the whole id, so that `job-1` never stops `job-12`. To let the run continue,
    use `playhead resolve --resume`.
    """
    from playhead.operations.actions import stop_run
    from playhead.proxy.transports.limits import how_to_resume
    from playhead.recorder.interventions import why_it_cannot_stop

    run = _find_run(name)
    run_id = name
    if run:
        run_id = run.id
        if problem := why_it_cannot_stop(run):
            raise PlayheadError(problem)

    with open_store() as store:
        store.perform(stop_run, run_id, note)
    print_message(f"Stopped run {run_id}. Playhead cancels its calls and refuses new ones. {how_to_resume(run_id)}")
    if as_json:
        _print_updated_run(run)


def resolve(
    name: RunNameArgument,
    note: Annotated[str, typer.Option(metavar="TEXT", help="What you found or did. Required.")] = "",
    resume: Annotated[
        bool, typer.Option("--resume", help="Also let a stopped run continue. Its limits start again from zero.")
    ] = False,
    as_json: _PrintRunOption = False,
) -> None:
    """Record that a person has dealt with a run.

    The run then leaves the list of runs that need a person. A stopped run stays stopped, unless you add --resume.
    """
    from playhead.operations.actions import resolve_by_person

    if not note.strip():
        raise PlayheadError('give a note, as in: playhead resolve last --note "refunded by hand"')
    run = _find_run(name)
    run_id = run.id if run else name

    with open_store() as store:
        store.perform(resolve_by_person, run_id, note, resume)
    if resume:
        print_message(f"Resolved run {run_id}. It can now continue.")
    elif run and run.stopped:
        print_message(f"Resolved run {run_id}. It is still stopped: add --resume to let it continue.")
    else:
        print_message(f"Resolved run {run_id}.")
    if as_json:
        _print_updated_run(run)


def _find_run(name: str) -> "RunSummary | None":
    """Look up the run to stop or resolve. Returns None if the store is down: a runaway agent must stop even then."""
    from playhead.schemas.exchange import find_run_id_problem
    from playhead.store.database import StoreError
    from playhead.store.runs import get_summary, resolve_run

    try:
        with open_store() as store:
            run = store.read(get_summary, store.read(resolve_run, name))
    except StoreError as error:
        if find_run_id_problem(name):
            raise
        print_warning(f"{error}\nPlayhead cannot look up the run, so it assumes that '{name}' is the whole id.")
        return None

    is_prefix = name not in (run.id, without_project(run.id), "last")
    named_by_agent = run.labelled and run.command is None
    if is_prefix and named_by_agent:  # job-1 must not stop job-12
        raise PlayheadError(f"there is no run '{name}'. If you mean '{run.id}', give its whole label.")
    return run


def _print_updated_run(run: "RunSummary | None") -> None:
    """Print the run as it is now, or `null` if the store was down."""
    print_json(_find_run(run.id) if run else None)
