"""Comparisons as jobs: a new one over a filtered list of runs, and one that was interrupted.

A request names only models and evaluators that the server's settings have, and gives texts. A comparison that runs the
user's own code is never resumed here.
"""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field

from playhead.analysis.formatting import format_cost, format_count
from playhead.dashboard.job_requests import Budget, ModelName, build_quote, check_evaluator, with_system_edit
from playhead.dashboard.jobs import CostQuote, JobControl, JobProgress, PaidWork, WorkResult
from playhead.dashboard.replay_work import ForkPoint, build_context
from playhead.dashboard.services import Services
from playhead.evals.compare import CompareRunner
from playhead.evals.compare_plan import CompareOptions, name_edits
from playhead.evals.compare_progress import CompareProgress, ComparisonPlan, ComparisonRunningError, is_being_run
from playhead.evals.comparison import describe_candidate
from playhead.replay.fork import check_model, check_upstreams
from playhead.replay.options import RECORDED, ReplayOptions, Simulated
from playhead.schemas.errors import PlayheadError
from playhead.store.filters import MAX_RUNS, RunFilter
from playhead.store.read import get_recording, get_recordings, get_run
from playhead.store.runs import find_finished_runs, get_summaries

_MAX_RUNS_TRIED_FOR_TEXTS = 20


class CompareRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What to try on the runs. Whatever it leaves out stays as it was recorded."""

    KIND: ClassVar[str] = "comparison"

    model: ModelName = RECORDED
    """The model to call: `UPSTREAM/MODEL`, a name under `[models]`, or `recorded`."""
    system: str | None = None
    """The newest run's system prompt, edited. If it differs only within one paragraph, Playhead replaces just those
    sentences in each run. Otherwise it replaces each run's whole prompt."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """New descriptions, by tool."""
    last: Annotated[int, Meta(ge=1, le=MAX_RUNS)] = 100
    """The most runs to compare. The newest are taken."""
    control: bool = False
    """Whether to replay each run unchanged too, to see how often it agrees with itself."""
    evaluators: tuple[str, ...] = ()
    """The evaluators from the settings that judge each run and its replay."""
    simulate: tuple[Simulated, ...] = ()
    """What a model makes up where the recording has no answer: the results of `tools`, or the turns of the `user`."""
    simulator: ModelName | None = None
    """The model that does so. The default is `model`."""
    budget: Budget | None = None
    """The most to spend in US dollars, including what was spent before resuming."""


class ResumeRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to go on with a comparison."""

    KIND: ClassVar[str] = "request to resume"

    budget: Budget | None = None
    """The most to spend in US dollars, including what was already spent. The default is the budget that it had."""


class CompareResult(Struct, frozen=True):
    """Where a comparison's report is."""

    comparison: str
    """The comparison's id."""


class CompareWork(PaidWork):
    """Replays stored runs with a change. `prepare_comparison` and `prepare_resuming` create it."""

    kind = "comparison"
    run_id = None

    def __init__(
        self,
        services: Services,
        request: CompareRequest | ResumeRequest,
        run_ids: Sequence[str],
        replay_options: ReplayOptions,
        options: CompareOptions,
    ) -> None:
        database = services.database()
        config = services.recorder.config
        for name in options.evaluators:
            check_evaluator(name, config)
        recordings = list(get_recordings(database, run_ids, verify=True).values())
        context = build_context(services, recordings, replay_options.simulate)
        self.runner = CompareRunner(recordings, replay_options, options, context)
        check_upstreams(self.runner.destinations.upstreams, services.upstream_options())
        self._estimate = self.runner.estimate()
        self.runner.check_budget(self._estimate)

        # If one of the server's own jobs runs it, then starting it again leads to that job.
        files = {self.runner.progress.path, self.runner.file_of_runs}
        if not services.jobs.find_running(self.identity) and any(map(is_being_run, files)):
            raise ComparisonRunningError

        candidate = describe_candidate(replay_options.model or "", name_edits(replay_options))
        self.title = f"{candidate} on {format_count(len(run_ids), 'run')}"
        self.request = request
        self.form = f"/comparisons/{self.runner.progress.id}/resume"
        self.warnings = self.runner.warnings
        if replay_options.system is not None:
            self.warnings.append("Each run's whole system prompt is replaced by this one, even where it differed.")
        if refusals := self.runner.refusals:
            self.warnings.append(f"{format_count(len(refusals), 'run')} cannot be replayed. One reason: {refusals[0]}")

    @property
    def project(self) -> str:
        return self.runner.progress.project

    @property
    def identity(self) -> Hashable:
        return self.runner.progress.path

    def quote(self) -> CostQuote:
        estimate = self._estimate
        sentences = [
            f"{format_count(self.runner.replays_left, 'replay')} of {format_count(estimate.runs, 'run')}. "
            f"At the recorded lengths: {format_count(estimate.calls, 'call')}, "
            f"{estimate.input_tokens:,} tokens in and {estimate.output_tokens:,} out."
        ]
        if estimate.resumed:
            sentences.append(f"It resumes after {format_count(estimate.resumed, 'run')}.")
        counted = self.runner.progress.ledger.spent
        if counted:
            sentences.append(f"{format_cost(counted)} already counts against the budget.")
        if counted and self.runner.progress.ledger.spending().usd is None:
            sentences.append("A call that was cut short, or has no known cost, counts at the most that it could cost.")
        return build_quote(estimate, sentences, self.warnings, already_spent=counted)

    def run(self, control: JobControl) -> WorkResult:
        def report_progress() -> None:
            status = self.runner.status()
            control.report(JobProgress(status.text, status.fraction))

        comparison = self.runner.run(report_progress, control.stop, on_start=report_progress)
        return WorkResult(CompareResult(comparison.id), is_finished=not self.runner.progress.path.exists())


def find_first_call(services: Services, run_ids: Sequence[str]) -> ForkPoint | None:
    """Return the first model call of the newest run that can be replayed. The form offers its texts for editing."""
    database = services.database()
    for run_id in run_ids[:_MAX_RUNS_TRIED_FOR_TEXTS]:
        run = get_run(database, run_id)
        with contextlib.suppress(PlayheadError):
            return ForkPoint(services, run, get_recording(database, run_id), run.steps[0].id)
    return None


def prepare_comparison(services: Services, run_filter: RunFilter, request: CompareRequest) -> CompareWork:
    """Prepare a comparison of the runs that a filter finds. If one with the same runs was interrupted, it resumes."""
    for model in (request.model, request.simulator or RECORDED):
        check_model(model, services.recorder.config)
    run_ids = find_finished_runs(services.database(), run_filter, request.last)
    if not run_ids:
        raise PlayheadError(
            "no run in this list can be compared. Replays, trials, and runs that have not ended or called no model "
            "are left out. Change the list's filters."
        )

    change = ReplayOptions(
        model=request.model, descriptions=request.descriptions, simulate=request.simulate, simulator=request.simulator
    )
    if request.system is not None:
        first_call = find_first_call(services, run_ids)
        recorded_system = first_call.start.texts().system if first_call else None
        change = with_system_edit(change, recorded_system or "", request.system)
    options = CompareOptions(
        control=request.control, evaluators=list(dict.fromkeys(request.evaluators)), budget=request.budget
    )
    return CompareWork(services, request, run_ids, change, options)


def prepare_resuming(services: Services, progress: CompareProgress, request: ResumeRequest) -> CompareWork:
    """Prepare the rest of an interrupted comparison, on the runs and with the options that it had."""
    plan = progress.plan
    assert plan
    if plan.replay_options is None:
        raise PlayheadError(explain_resuming_elsewhere(plan))
    stored = {summary.id for summary in get_summaries(services.database(), progress.runs)}
    run_ids = [run_id for run_id in progress.runs if run_id in stored]
    if not run_ids:
        raise PlayheadError("this comparison's runs are no longer stored, so it cannot go on. Discard it.")

    options = CompareOptions(
        control=plan.control,
        evaluators=plan.evaluators,
        budget=request.budget or plan.budget,
        jobs=plan.jobs,
        progress_file=progress.path,
        invocation=plan.invocation,
    )
    work = CompareWork(services, request, run_ids, plan.replay_options, options)
    if work.runner.destinations.fingerprint != plan.destinations:
        # A terminal may have had other settings on purpose, such as a local server under a provider's name.
        if plan.invocation:
            raise PlayheadError(
                "the server's upstreams, models or evaluators differ from those that this comparison ran with. "
                "Resume it with its command line."
            )
        work.warnings.append("An upstream's URL, a model or an evaluator has changed since the comparison last ran.")
    if missing := len(progress.runs) - len(run_ids):
        work.warnings.append(f"It leaves out {format_count(missing, 'run')} that the store no longer has.")
    return work


def explain_resuming_elsewhere(plan: ComparisonPlan) -> str:
    """Say how to resume a comparison whose options were not saved."""
    if plan.invocation:
        return (
            "the dashboard cannot resume a comparison that runs your own code, reads tapes, or has an edit with a "
            "secret. Resume it with its command line."
        )
    return "its edit has a secret or a redacted text, so it was not saved. Start the same comparison again to resume."
