"""`playhead compare`."""

import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import (
    MODEL,
    BudgetOption,
    FreshOption,
    JobsOption,
    Many,
    PlanFlags,
    ReportFileOption,
    SettingsFlags,
    SinceOption,
    StatusOption,
    TagsOption,
)
from playhead.render.terminal import out, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.formats.recording import Recording

_JOBS = 4


def compare(
    models: Annotated[list[str], typer.Option("--model", metavar="M", help=f"The candidate: {MODEL}")],
    sources: Annotated[Many, typer.Argument(metavar="SOURCE", help="Tapes or runs. Default: stored runs.")] = None,
    tag: TagsOption = None,
    status: StatusOption = "",
    since: SinceOption = "",
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest N.")] = None,
    control: Annotated[bool, typer.Option("--control", help="Also ask the recorded model again.")] = False,
    check: Annotated[
        str | None, typer.Option(metavar="CMD", help="Judges each answer, on its stdin: exit 0 or 1.")
    ] = None,
    budget: BudgetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the cost, and send nothing.")] = False,
    fresh: FreshOption = False,
    jobs: JobsOption = None,
    report: ReportFileOption = None,
    *,
    changes: PlanFlags,
    settings: SettingsFlags,
) -> None:
    """Replay many runs on another model, and count agreement.

    Exits with 0 if all are the same, with 1 if any is different, and otherwise with 3.
    """
    from playhead.cli.options import check_outputs, read_sources, write_report
    from playhead.evals.compare import CompareOptions, CompareRunner
    from playhead.render import compare_text as comparisons
    from playhead.render.terminal import progress_bar

    model, *others = dict.fromkeys(models)
    if others:
        raise PlayheadError("compare takes one --model, and holds it against the recorded one. Run it once for each.")
    plan = changes.plan(model=model)
    if sources and (tag or status or since or last):
        raise PlayheadError("name the runs, or choose them with --tag, --status, --since and --last, but not both.")
    terms = CompareOptions(
        control=control,
        check=_words(check),
        budget=budget,
        jobs=jobs or _JOBS,
        fresh=fresh,
        selection=() if sources else (tag, status, since, last),
    )
    check_outputs({"--report": report}, [*map(Path, sources or ()), *changes.files])
    surroundings = settings.surroundings()
    recordings = read_sources(sources) if sources else _chosen(tag or [], status, since, last)
    comparer = CompareRunner(list({one.run: one for one in recordings}.values()), plan, terms, surroundings)
    comparer.check_budget(estimate := comparer.estimate())
    (out if dry_run else say)(comparisons.estimate_text(estimate, model, budget))
    if dry_run:
        return write_report(report, estimate)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with progress_bar("replays", comparer.to_do) as advance:
            comparison = comparer.run(advance)
    except KeyboardInterrupt:
        say("playhead: interrupted. The same command goes on from here.")
        raise typer.Exit(130) from None
    out(comparisons.comparison_text(comparison))
    write_report(report, comparison)
    raise typer.Exit(comparison.exit_status)


def _words(check: str | None) -> Sequence[str]:
    from playhead.session.process import check_command

    if check is None:
        return ()
    try:
        words = shlex.split(check)
    except ValueError as error:
        raise PlayheadError(f"--check cannot be read as a command: {error}. Check its quotes.") from None
    check_command(words or [""], "")
    return words


def _chosen(tags: Sequence[str], status: str, since: str, last: int | None) -> "list[Recording]":
    from playhead.cli.stored import open_store
    from playhead.store.read import get_recording
    from playhead.store.runs import RunFilter, finished_runs

    with open_store() as database:
        ids = finished_runs(database, RunFilter(status=status, tags=tags, since=since), last)
        if not ids:
            raise PlayheadError("no finished run fits, leaving out replays. `playhead runs` lists what there is.")
        return [get_recording(database, id) for id in ids]
