"""`playhead compare`: replay many recorded runs on another model."""

import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import open_store, read_sources
from playhead.cli.options import (
    MODEL_HELP,
    BudgetOption,
    FreshOption,
    JobsOption,
    Repeated,
    ReplayFlags,
    ReportFileOption,
    SettingsFlags,
    SinceOption,
    StatusOption,
    TagsOption,
)
from playhead.cli.outputs import check_outputs, write_report
from playhead.render.terminal import print_message, print_result, progress_bar
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.evals.compare import CompareRunner
    from playhead.evals.comparison import Comparison
    from playhead.formats.recording import Recording

_DEFAULT_JOBS = 4

_SOURCES_HELP = "Tapes or stored runs. Without any, the filters choose among the stored runs."
_CONTROL_HELP = "Also replay each run on its original model, to see how often that agrees with itself."
_CHECK_HELP = (
    "Judge each answer with this command, which is run with no shell. It gets the answer on stdin, the run's first "
    "message in PLAYHEAD_TASK and the run's id in PLAYHEAD_REPLAY_OF. It exits with 0 for a pass or 1 for a failure. "
    "Any other code, a crash, or five minutes without ending gives no verdict."
)


def compare(
    models: Annotated[list[str], typer.Option("--model", metavar="M", help=f"The model to try. {MODEL_HELP}")],
    sources: Annotated[Repeated, typer.Argument(metavar="SOURCE", help=_SOURCES_HELP)] = None,
    tag: TagsOption = None,
    status: StatusOption = "",
    since: SinceOption = "",
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest N runs.")] = None,
    control: Annotated[bool, typer.Option("--control", help=_CONTROL_HELP)] = False,
    check: Annotated[str | None, typer.Option(metavar="CMD", help=_CHECK_HELP)] = None,
    budget: BudgetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the cost, and send nothing.")] = False,
    fresh: FreshOption = False,
    jobs: JobsOption = None,
    report: ReportFileOption = None,
    *,
    changes: ReplayFlags,
    settings: SettingsFlags,
) -> None:
    """Replay many runs on another model, and count agreement.

    Playhead plays the agent's part and answers tool calls from each recording, so no tool runs. The model calls cost
    money. It replays 4 runs at a time unless you give --jobs. After an interruption, the same command resumes.

    Name the runs, or choose stored ones with filters. Filters leave out replays, the trials of experiments, and runs
    that have not ended or called no model.

    Exits with 1 if any run is different or fails its check, else with 3 if any is inconclusive or gets no verdict,
    and otherwise with 0.
    """
    from playhead.evals.compare import CompareOptions, CompareRunner
    from playhead.render.compare_text import format_comparison, format_estimate

    if len(set(models)) > 1:
        raise PlayheadError("compare takes one --model, and compares it with the recorded one. Run it once for each.")
    model = models[0]
    replay_options = changes.replay_options(model=model)
    filters = (tag, status, since, last)  # the name of the progress file depends on these, in this order
    if sources and any(filters):
        raise PlayheadError("name the runs, or choose them with --tag, --status, --since and --last, but not both.")
    options = CompareOptions(
        control=control,
        check=_parse_check(check),
        budget=budget,
        jobs=jobs or _DEFAULT_JOBS,
        fresh=fresh,
        selection=() if sources else filters,
    )
    check_outputs({"--report": report}, [*map(Path, sources or ()), *changes.files])
    context = settings.replay_context()

    recordings = read_sources(sources) if sources else _find_recordings(tag or [], status, since, last)
    distinct = {recording.run: recording for recording in recordings}
    runner = CompareRunner(list(distinct.values()), replay_options, options, context)
    estimate = runner.estimate()
    runner.check_budget(estimate)
    if dry_run:
        print_result(format_estimate(estimate, model, budget))
        write_report(report, estimate)
        return

    print_message(format_estimate(estimate, model, budget))
    comparison = _run_until_interrupted(runner)
    print_result(format_comparison(comparison))
    write_report(report, comparison)
    raise typer.Exit(comparison.exit_status)


def _run_until_interrupted(runner: "CompareRunner") -> "Comparison":
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # stop as for Ctrl-C
    try:
        with progress_bar("replays", runner.replays_left) as advance:
            return runner.run(advance)
    except KeyboardInterrupt:
        print_message("playhead: interrupted. Run the same command again to resume.")
        raise typer.Exit(128 + signal.SIGINT) from None


def _parse_check(check: str | None) -> Sequence[str]:
    """Split `--check` into words, and make sure that its program exists."""
    from playhead.session.process import check_command

    if check is None:
        return ()
    try:
        words = shlex.split(check)
    except ValueError as error:
        raise PlayheadError(f"--check cannot be read as a command: {error}. Check its quotes.") from None
    check_command(words or [""], "")
    return words


def _find_recordings(tags: Sequence[str], status: str, since: str, last: int | None) -> "list[Recording]":
    from playhead.store.filters import RunFilter
    from playhead.store.read import get_recording
    from playhead.store.runs import find_finished_runs

    with open_store() as database:
        run_ids = find_finished_runs(database, RunFilter(status=status, tags=tags, since=since), last)
        if not run_ids:
            raise PlayheadError("no finished run matches, and replays do not count. `playhead runs` lists your runs.")
        return [get_recording(database, run_id) for run_id in run_ids]
