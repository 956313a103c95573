"""`playhead experiment`."""

import contextlib
import os
import signal
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import (
    AllowToolOption,
    AsJsonOption,
    BudgetOption,
    FreshOption,
    JobsOption,
    ReportFileOption,
    SettingsFlags,
    at_stop_signals,
)
from playhead.render.terminal import out, out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.evals.experiments.experiment import Experiment
    from playhead.evals.experiments.progress import TrialRecord
    from playhead.evals.experiments.runner import ExperimentRunner
    from playhead.schemas.runs import RunSummary

_GRACE_SECONDS = 5
_RECENT_RUNS = 200


def experiment(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A TOML file with a command, tasks and variants.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it would cost and could show.")] = False,
    budget: BudgetOption = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only N of the tasks, for now.")] = None,
    jobs: JobsOption = None,
    fresh: FreshOption = False,
    allow_tool: AllowToolOption = None,
    report: ReportFileOption = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report there, as Markdown.")] = None,
    as_json: AsJsonOption = False,
    *,
    settings: SettingsFlags,
) -> None:
    """Measure which parts of an agent earn their cost.

    It runs every task on every variant of the agent.

    Exits with 0 once every trial has run and been judged, and otherwise with 3.
    """
    from playhead.cli.options import check_outputs, write_file, write_report
    from playhead.evals.experiments.estimate import forecast_of
    from playhead.evals.experiments.experiment import Experiment
    from playhead.evals.experiments.progress import ExperimentProgress, held
    from playhead.evals.experiments.runner import ExperimentOptions, ExperimentRunner
    from playhead.render import experiment_text
    from playhead.render.experiment_text import markdown_of
    from playhead.render.terminal import progress_bar
    from playhead.store.owner import dashboard_of

    it = Experiment(file, settings.surroundings(settings.config_file or _settings_for(file)))
    check_outputs({"--report": report, "--markdown": markdown}, [file, it.folder / it.file.tasks])
    terms = ExperimentOptions(
        jobs=1 if it.file.reset else jobs or it.file.jobs,
        budget=budget or it.file.budget_usd,
        limit=limit,
        dashboard=(it.dashboard_url or dashboard_of(it.surroundings.home)).rstrip("/"),
    )
    refusal = it.unallowed_tools(allow_tool or ())
    for warning in filter(None, (*it.task_set.guesses, dry_run and refusal)):
        say(f"playhead: warning: {warning}")
    if dry_run:
        forecast = forecast_of(it, ExperimentProgress(it, fresh), terms, _recent_runs(it))
        out_json(forecast) if as_json else out(experiment_text.forecast_text(it, forecast, terms))
        return write_report(report, forecast)
    if refusal:
        raise PlayheadError(f"the experiment was not started: {refusal}")
    with held(it):
        runner = ExperimentRunner(it, progress := ExperimentProgress(it, fresh), terms)
        say(experiment_text.opening_text(it, progress, terms))
        caught = _stop_on_signals(runner)
        with progress_bar("trials", runner.to_do) as advance:
            found = runner.run(_teller(it, advance))
    if found.trials or not runner.problem:
        write_report(report, found)
        if markdown:
            write_file(markdown, markdown_of(found).encode("utf-8", "replace"))
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `| tee`
            out_json(found) if as_json else out(experiment_text.report_text(found))
    if runner.problem:
        raise PlayheadError(runner.problem)
    raise typer.Exit(128 + caught[0] if caught and not found.complete else found.exit_status)


def _settings_for(file: Path) -> Path | None:
    """Either one may mark a tool or hold a route, so neither is passed over in silence."""
    from playhead.config.home import Home

    nearby = (Path("playhead.toml"), file.parent / "playhead.toml")
    found = {path.resolve() for path in nearby if path.exists()} - {Home.find(os.environ).config.resolve()}
    if len(found) > 1:
        raise PlayheadError(f"there is a playhead.toml here, and another beside {file}. Choose one with --config.")
    return next(iter(found), None)


def _stop_on_signals(runner: "ExperimentRunner") -> list[int]:
    """Returns a list that gets each signal. The trials under way are paid for, so a person can wait for them."""
    from playhead.session.process import in_foreground

    caught: list[int] = []

    def stop(number: int, _: object) -> None:
        is_watched = number == signal.SIGINT and in_foreground()
        runner.stop(0 if caught and number == signal.SIGINT else float("inf") if is_watched else _GRACE_SECONDS)
        caught.append(number)
        if signal.Signals(number).name == "SIGHUP":
            _leave_the_terminal()
        elif len(caught) == 1:
            within = "" if is_watched else f" for up to {_GRACE_SECONDS} s"
            say(f"playhead: waiting{within} for the trials under way. Ctrl-C ends them now.")

    at_stop_signals(stop)
    return caught


def _leave_the_terminal() -> None:
    """Writing to one that was closed would end the process."""
    for stream in (1, 2):
        if stat.S_ISCHR(os.fstat(stream).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _teller(it: "Experiment", advance: Callable[[], None]) -> Callable[["TrialRecord"], None]:
    """The first mishap of each kind is told at once, since a missing key should not cost an hour."""
    told: set[tuple[str, str]] = set()

    def tell(done: "TrialRecord") -> None:
        trial = done.trial
        is_unjudged = it.measure and trial.passed is None
        what = "got no verdict" if is_unjudged else "" if trial.ending == "finished" else trial.ending.replace("_", " ")
        if what and (trial.variant, what) not in told:
            told.add((trial.variant, what))
            say(f"playhead: {trial.variant} {what} on task {trial.task}: {trial.note} (playhead show {trial.run[:8]})")
        advance()

    return tell


def _recent_runs(it: "Experiment") -> "list[RunSummary]":
    from playhead.cli.stored import open_store
    from playhead.store.runs import RunFilter, list_runs

    if not (it.surroundings.home.journal.exists() or it.config.store.url):
        return []
    try:
        with open_store() as database:
            return list_runs(database, RunFilter(limit=_RECENT_RUNS, real=True)).runs
    except PlayheadError as error:
        say(f"playhead: warning: recorded runs are left out of the estimate: {error}")
        return []
