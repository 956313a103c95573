"""`playhead experiment`: run variants of an agent on a set of tasks, and compare them."""

import contextlib
import math
import os
import signal
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import get_server_url, open_store
from playhead.cli.options import (
    AllowToolOption,
    AsJsonOption,
    BudgetOption,
    FreshOption,
    JobsOption,
    ReportFileOption,
    SettingsFlags,
)
from playhead.cli.outputs import check_outputs, write_file, write_report
from playhead.cli.signals import handle_stop_signals
from playhead.cli.staging import recording_to_store
from playhead.render.terminal import print_json, print_message, print_result, print_warning, progress_bar
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.evals.experiments.experiment import Experiment
    from playhead.evals.experiments.progress import TrialRecord
    from playhead.evals.experiments.report import ExperimentReport, Trial
    from playhead.evals.experiments.runner import ExperimentOptions, ExperimentRunner
    from playhead.schemas.runs import RunSummary

_GRACE_SECONDS = 5
_RECENT_RUNS = 200

_DRY_RUN_HELP = "Run nothing. Estimate the cost, and say how small an effect these tasks can show."
_LIMIT_HELP = "Run only N of the tasks for now. Their results are kept when you run the rest."
_MARKDOWN_HELP = "Write the report to this file as Markdown, such as for a pull request."


def experiment(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A TOML file with a command, tasks and variants.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help=_DRY_RUN_HELP)] = False,
    budget: BudgetOption = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help=_LIMIT_HELP)] = None,
    jobs: JobsOption = None,
    fresh: FreshOption = False,
    allow_tool: AllowToolOption = None,
    report: ReportFileOption = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help=_MARKDOWN_HELP)] = None,
    as_json: AsJsonOption = False,
    *,
    settings: SettingsFlags,
) -> None:
    """Measure which parts of an agent are worth their cost.

    It runs every task on every variant of the agent, and compares each variant with the first. If the experiment is
    unfinished, the same command resumes it. In a terminal, Ctrl-C lets the running trials finish, and a second Ctrl-C
    ends them. Any other signal gives them 5 seconds.

    Settings come from the playhead.toml in the current folder, or from the one beside FILE.

    Exits with 0 once every trial has run and been judged, whatever the result. Exits with 3 if the budget, --limit, a
    broken check or a failing provider left some out, and with 128 + N after signal N.
    """
    from playhead.evals.experiments.experiment import Experiment
    from playhead.evals.experiments.progress import ExperimentProgress, lock_experiment
    from playhead.evals.experiments.runner import ExperimentRunner
    from playhead.render.experiment_text import format_opening

    context = settings.replay_context(settings.config_file or _find_settings_file(file))
    with recording_to_store(context, is_needed=not dry_run) as context:
        prepared = Experiment(file, context)
        check_outputs({"--report": report, "--markdown": markdown}, [file, prepared.tasks_path])
        options = _build_options(prepared, jobs, budget, limit)
        for warning in prepared.task_set.warnings:
            print_warning(warning)

        refusal = prepared.explain_unallowed_tools(allow_tool or ())
        if dry_run:
            if refusal:
                print_warning(refusal)
            _show_forecast(prepared, options, fresh, report, as_json)
            return
        if refusal:
            raise PlayheadError(f"the experiment was not started: {refusal}")

        with lock_experiment(prepared):
            progress = ExperimentProgress(prepared, fresh)
            runner = ExperimentRunner(prepared, progress, options)
            print_message(format_opening(prepared, progress, options))
            for change in progress.new_changes:
                print_warning(change)
            signals = _StopSignals(runner)
            with progress_bar("trials", runner.trials_left) as advance:
                result = runner.run(_TrialReporter(prepared.measure is not None, advance).report)

        if result.trials or not runner.problem:
            _show_report(result, report, markdown, as_json)
    if runner.problem:
        raise PlayheadError(runner.problem)
    if signals.first and not result.complete:
        raise typer.Exit(128 + signals.first)
    raise typer.Exit(result.exit_status)


def _find_settings_file(experiment_file: Path) -> Path | None:
    """Find the playhead.toml in the current folder or beside the experiment.

    If there are both, the user must choose. Either may mark a tool's side effects or hold a route.
    """
    from playhead.config.home import Home

    candidates = (Path("playhead.toml"), experiment_file.parent / "playhead.toml")
    found = {path.resolve() for path in candidates if path.exists()}
    found.discard(Home.find(os.environ).config.resolve())  # the home's own file is always read
    if len(found) > 1:
        raise PlayheadError(
            f"there is a playhead.toml here, and another beside {experiment_file}. Choose one with --config."
        )
    return next(iter(found), None)


def _build_options(
    prepared: "Experiment", jobs: int | None, budget: float | None, limit: int | None
) -> "ExperimentOptions":
    from playhead.evals.experiments.runner import ExperimentOptions
    from playhead.store.owner import get_dashboard_url

    if prepared.file.reset:  # a reset would disturb any other running trial
        jobs = 1
    dashboard_url = get_server_url() or prepared.dashboard_url or get_dashboard_url(prepared.context.home)
    return ExperimentOptions(
        jobs=jobs or prepared.file.jobs,
        budget=budget or prepared.file.budget_usd,
        limit=limit,
        dashboard=dashboard_url.rstrip("/"),
    )


def _show_forecast(
    prepared: "Experiment", options: "ExperimentOptions", fresh: bool, report_file: Path | None, as_json: bool
) -> None:
    from playhead.evals.experiments.estimate import build_forecast
    from playhead.evals.experiments.progress import ExperimentProgress
    from playhead.render.experiment_text import format_forecast

    forecast = build_forecast(prepared, ExperimentProgress(prepared, fresh), options, _read_recent_runs(prepared))
    if as_json:
        print_json(forecast)
    else:
        print_result(format_forecast(prepared, forecast, options))
    write_report(report_file, forecast)


def _read_recent_runs(prepared: "Experiment") -> "list[RunSummary]":
    from playhead.store.filters import RunFilter
    from playhead.store.runs import list_runs

    has_recorded_anything = prepared.context.home.journal.exists() or prepared.config.store.url or get_server_url()
    if not has_recorded_anything:
        return []
    try:
        with open_store() as store:
            return store.read(list_runs, RunFilter(limit=_RECENT_RUNS, real=True)).runs
    except PlayheadError as error:
        print_warning(f"recorded runs are left out of the estimate: {error}")
        return []


def _show_report(
    result: "ExperimentReport", report_file: Path | None, markdown_file: Path | None, as_json: bool
) -> None:
    from playhead.render.experiment_text import format_markdown, format_report

    write_report(report_file, result)
    if markdown_file:
        write_file(markdown_file, format_markdown(result).encode("utf-8", "replace"))
    with contextlib.suppress(OSError):  # Ctrl-C also ends the reader of a pipe, such as tee
        if as_json:
            print_json(result)
        else:
            print_result(format_report(result))


class _StopSignals:
    """Stops the experiment on a signal. The running trials are already paid for, so they get time to finish."""

    def __init__(self, runner: "ExperimentRunner") -> None:
        self.first: int | None = None
        self._runner = runner
        handle_stop_signals(self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        from playhead.session.terminal import is_in_foreground

        is_first = self.first is None
        self.first = self.first or number
        if number == signal.SIGINT and not is_first:
            self._runner.stop(0)
        elif number == signal.SIGINT and is_in_foreground():  # a person is watching, and can press Ctrl-C again
            self._runner.stop(math.inf)
            print_message("playhead: waiting for the trials under way. Press Ctrl-C again to end them now.")
        else:
            self._runner.stop(_GRACE_SECONDS)
            if signal.Signals(number).name == "SIGHUP":
                _detach_from_terminal()
            elif is_first:
                print_message(f"playhead: waiting up to {_GRACE_SECONDS} s for the trials under way. Ctrl-C ends them.")


def _detach_from_terminal() -> None:
    """Discard output that would go to a terminal. Writing to one that was closed would end the process."""
    for descriptor in (1, 2):
        if stat.S_ISCHR(os.fstat(descriptor).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _TrialReporter:
    """Advances the progress bar, and reports each variant's first problem of each kind at once.

    A mistake such as a missing key should not take an hour to show.
    """

    def __init__(self, measures_success: bool, advance: Callable[[], None]) -> None:
        self._measures_success = measures_success
        self._advance = advance
        self._reported: set[tuple[str, str]] = set()

    def report(self, record: "TrialRecord") -> None:
        trial = record.trial
        problem = self._describe_problem(trial)
        if problem and (trial.variant, problem) not in self._reported:
            self._reported.add((trial.variant, problem))
            details = f"{trial.note} (playhead show {trial.run[:8]})"
            print_message(f"playhead: {trial.variant} {problem} on task {trial.task}: {details}")
        self._advance()

    def _describe_problem(self, trial: "Trial") -> str | None:
        if self._measures_success and trial.passed is None:
            return "got no verdict"
        return {"crashed": "crashed", "timed_out": "timed out"}.get(trial.ending)
