"""`playhead evaluate`: apply the evaluators in the settings to stored runs."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from playhead.cli.inputs import open_store
from playhead.cli.options import AsJsonOption, BudgetOption, JobsOption, Repeated, RunFilterFlags, SettingsFlags
from playhead.cli.signals import resumable
from playhead.cli.staging import recording_to_store
from playhead.render.terminal import print_json, print_message, print_result, progress_bar
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.evals.online.backfill import Backfill, PlannedEvaluation
    from playhead.evals.online.budget import JudgeBudget
    from playhead.evals.online.runner import EvaluationRunner
    from playhead.formats.recording import Recording
    from playhead.operations.store import Store
    from playhead.schemas.evaluations import EvaluationRow
    from playhead.schemas.runs import RunSummary
    from playhead.schemas.settings import Config

_DEFAULT_JOBS = 4

_RUNS_HELP = "Each is a run's id, a unique prefix of it, or `last`. Without any, the filters choose the runs."
_EVALUATOR_HELP = "Apply only this evaluator. A run that you name gets it whatever its tags are. Repeatable."


@dataclass(frozen=True)
class SelectionFlags:
    """The arguments that say which evaluators to apply to which runs."""

    runs: Annotated[Repeated, typer.Argument(metavar="RUN", help=_RUNS_HELP)] = None
    evaluator: Annotated[Repeated, typer.Option(metavar="NAME", help=_EVALUATOR_HELP)] = None
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest N runs.")] = None
    fresh: Annotated[bool, typer.Option("--fresh", help="Also evaluate the runs that have a score already.")] = False


def evaluate(
    selection: SelectionFlags,
    filters: RunFilterFlags,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the cost, and evaluate nothing.")] = False,
    budget: BudgetOption = None,
    jobs: JobsOption = None,
    as_json: AsJsonOption = False,
    *,
    settings: SettingsFlags,
) -> None:
    """Score stored runs with your evaluators.

    Each evaluator under [evaluators] in the settings scores the runs that have its `tags`. A run that you name is
    always evaluated afresh. Otherwise an evaluator takes its `sample` of the runs that match the filters, and keeps
    its earlier score of a run unless the run has gone on or the evaluator has changed. Filters leave out replays, the
    trials of experiments, and runs that have not ended or called no model.

    A judge's calls cost money. Each judge stays within its `day_budget_usd`, unless you give --budget instead. It
    evaluates 4 runs at a time unless you give --jobs.

    Exits with 1 if any score is a failure, else with 3 if an evaluator gave no verdict, and otherwise with 0. Scores
    that were kept count too, unless a person has given the opposite verdict.
    """
    from playhead.evals.online.backfill import Backfill
    from playhead.evals.online.runner import EvaluationRunner
    from playhead.journal.writer import JournalWriter
    from playhead.render.evaluation_text import format_evaluations
    from playhead.replay.engine.engine import live_config
    from playhead.schemas.evaluations import EvaluationReport
    from playhead.store.read import get_recordings

    if selection.runs and (filters.is_given or selection.last):
        raise PlayheadError("name the runs, or choose them with filters such as --tag and --since, but not both.")
    context = settings.replay_context()
    config = live_config(context)
    names = _choose_evaluators(config, selection.evaluator)

    def load_recordings(runs: Sequence[str]) -> "dict[str, Recording]":
        with open_store(settings.config_file) as store:
            return store.read(get_recordings, runs, verify=False)

    with contextlib.ExitStack() as cleanup:
        journal = None
        if not dry_run:
            home = cleanup.enter_context(recording_to_store(context)).home
            journal = cleanup.enter_context(JournalWriter(home))
        runners = [EvaluationRunner(name, config, os.environ, journal) for name in names]
        with open_store(settings.config_file) as store:
            planned, kept = _plan(store, runners, _find_runs(store, selection, filters), selection)
            budgets = _load_budgets(store, runners, budget)
        backfill = Backfill(runners, planned, load_recordings)
        if dry_run:
            _print_estimate(backfill, config, kept, as_json)
            return
        report = EvaluationReport(_run_until_interrupted(backfill, budgets, jobs or _DEFAULT_JOBS) + kept)

    if as_json:
        print_json(report)
    else:
        print_result(format_evaluations(report))
    raise typer.Exit(report.exit_status)


def _choose_evaluators(config: "Config", wanted: Repeated) -> list[str]:
    if not config.evaluators:
        raise PlayheadError(
            "the settings have no evaluator. Add an [evaluators.NAME] table to playhead.toml, or give --config."
        )
    return list(dict.fromkeys(wanted or config.evaluators))


def _find_runs(store: "Store", selection: SelectionFlags, filters: RunFilterFlags) -> "list[RunSummary]":
    """Return the runs that were named, or those that match the filters, newest first."""
    from playhead.schemas.runs import JUDGE_TAG
    from playhead.store.runs import find_finished_runs, get_summaries, resolve_run

    if selection.runs:
        run_ids = list(dict.fromkeys(store.read(resolve_run, name) for name in selection.runs))
    else:
        run_ids = store.read(find_finished_runs, filters.run_filter(), selection.last)
    runs = sorted(store.read(get_summaries, run_ids), key=lambda run: run.started_at, reverse=True)

    for run in runs:
        if selection.runs and JUDGE_TAG in run.tags:
            raise PlayheadError(f"run {run.id} holds a judge's own calls. Name the run that it judged instead.")
    runs = [run for run in runs if JUDGE_TAG not in run.tags]
    if not runs:
        raise PlayheadError("no finished run matches, and replays do not count. `playhead runs` lists your runs.")
    return runs


def _plan(
    store: "Store", runners: "Sequence[EvaluationRunner]", runs: "Sequence[RunSummary]", selection: SelectionFlags
) -> "tuple[list[PlannedEvaluation], list[EvaluationRow]]":
    """Return the evaluations to make, and the earlier scores that still hold."""
    from playhead.evals.online.backfill import PlannedEvaluation
    from playhead.evals.online.selection import AttemptHistory, count_final_steps
    from playhead.operations.evaluations import get_attempts

    may_keep = not (selection.runs or selection.fresh)
    planned = []
    kept = []
    for runner in runners:
        chosen = _choose_runs(runner, runs, selection)
        attempts = store.read(get_attempts, runner.name, [run.id for run in chosen])
        scored_runs = []
        for run in chosen:
            history = AttemptHistory(attempts[run.id], count_final_steps(run))
            if may_keep and history.has_score_from(runner.definition):
                scored_runs.append(run.id)
            else:
                planned.append(PlannedEvaluation(runner, run.id, history))
        kept += _load_scores(store, runner.name, scored_runs)
    if selection.runs and not planned:
        raise PlayheadError("no evaluator is for a run with those tags. To apply one anyway, add --evaluator NAME.")
    return planned, kept


def _choose_runs(
    runner: "EvaluationRunner", runs: "Sequence[RunSummary]", selection: SelectionFlags
) -> "list[RunSummary]":
    from playhead.evals.online.selection import has_tags, is_in_sample

    if selection.runs and selection.evaluator:
        return list(runs)
    tagged = [run for run in runs if has_tags(run, runner.settings)]
    if not tagged:
        print_message(f"{runner.name} is left out, because none of these runs has its tags.")
    if selection.runs:
        return tagged
    sampled = [run for run in tagged if is_in_sample(run.id, runner.settings)]
    if len(sampled) < len(tagged):
        print_message(f"{runner.name} takes {len(sampled):,} of {len(tagged):,} runs, because of its `sample`.")
    return sampled


def _load_scores(store: "Store", name: str, runs: Sequence[str]) -> "list[EvaluationRow]":
    """Return an evaluator's scores of these runs, without those that a person has removed or reversed."""
    from playhead.evals.online.runner import find_run_score
    from playhead.schemas.evaluations import EvaluationRow
    from playhead.schemas.exchange import Event
    from playhead.store.read import get_events

    events: dict[str, list[Event]] = {run: [] for run in runs}
    for event in store.read(get_events, runs):
        events[event.run or ""].append(event)
    rows = []
    for run in runs:
        score = find_run_score(events[run], name, "evaluator")
        review = find_run_score(events[run], name, "person")
        if not score:
            continue
        is_reversed = review is not None and review.ok not in (None, score.ok)
        if not is_reversed:
            rows.append(replace(EvaluationRow.from_score(run, score), is_earlier=True))
    return rows


def _load_budgets(
    store: "Store", runners: "Sequence[EvaluationRunner]", ceiling: float | None
) -> "dict[str, JudgeBudget]":
    """Return each evaluator's budget: a share in --budget, or else what is left of its `day_budget_usd`."""
    from playhead.evals.online.budget import JudgeBudget, start_of_day
    from playhead.operations.evaluations import get_spending

    if ceiling is not None:
        return dict.fromkeys((runner.name for runner in runners), JudgeBudget("--budget", ceiling))
    budgets = {}
    for runner in runners:
        if runner.settings.day_budget_usd is not None:
            spent = store.read(get_spending, runner.name, start_of_day())
            budgets[runner.name] = JudgeBudget("day_budget_usd", runner.settings.day_budget_usd, spent)
    return budgets


def _print_estimate(backfill: "Backfill", config: "Config", kept: "Sequence[EvaluationRow]", as_json: bool) -> None:
    from playhead.render.evaluation_text import format_evaluation_estimate

    estimates = backfill.estimate(config)
    for row in kept:
        estimates[row.evaluator].already_scored += 1
    if as_json:
        print_json({"evaluators": list(estimates.values())})
    else:
        print_result(format_evaluation_estimate(list(estimates.values())))


def _run_until_interrupted(backfill: "Backfill", budgets: "dict[str, JudgeBudget]", jobs: int) -> "list[EvaluationRow]":
    with resumable("The scores so far are saved."), progress_bar("evaluations", len(backfill.planned)) as advance:
        return backfill.run(budgets, jobs, advance)
