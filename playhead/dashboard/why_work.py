"""The paid evidence of why a run failed, as jobs: a judge's opinion, a proof by replay, and the trial of a fix.

A request names only models and evaluators that the server's settings have, and gives texts. It cannot name a command,
a Python function or a URL.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.analysis.formatting import format_cost, format_count
from playhead.dashboard.job_requests import Budget, ModelName, build_quote, check_evaluator, with_system_edit
from playhead.dashboard.jobs import CostQuote, JobControl, JobProgress, PaidWork, WorkResult
from playhead.dashboard.replay_work import ForkPoint, build_context
from playhead.dashboard.saved_test import find_agent_run
from playhead.dashboard.services import Services
from playhead.dashboard.templating import quote_segment
from playhead.evals.why.fix import MAX_SIMILAR_RUNS, FixOptions, FixProgress, FixTrial, is_change
from playhead.evals.why.fix_change import find_start
from playhead.evals.why.fix_report import FixReport
from playhead.evals.why.fix_tape import FixTest
from playhead.evals.why.proof import DEFAULT_MAX_REPLAYS, ProofOptions, ProofProgress, Prover
from playhead.evals.why.suspects import SuspectFinder
from playhead.formats.recording import Recording
from playhead.recorder.interventions import record_explanation
from playhead.replay.engine.costs import CostEstimate
from playhead.replay.engine.turns import read_turns
from playhead.replay.fork import ForkRequest
from playhead.replay.options import RECORDED, ReplayOptions, Simulated
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.schemas.why import Explanation
from playhead.store.read import get_recordings
from playhead.store.versions import get_playable
from playhead.store.why import explain_run, find_similar_passing_runs


class JudgeRequest(Struct, frozen=True, kw_only=True):
    """Which model to ask why a run failed."""

    KIND: ClassVar[str] = "request for a judge"

    model: ModelName
    """The judge: `UPSTREAM/MODEL`, or a name under `[models]`."""
    budget: Budget | None = None
    """The most to spend, in US dollars."""


class ScoredReplaysRequest(Struct, frozen=True, kw_only=True):
    """What a proof and the trial of a fix both take."""

    evaluator: Annotated[str, Meta(min_length=1, max_length=300)] | None = None
    """The evaluator from the settings that scores the replays. The default is the one that failed the run."""
    simulate: tuple[Simulated, ...] = ()
    """What a model makes up where the recording has no answer: the results of `tools`, or the turns of the `user`."""
    simulator: ModelName | None = None
    """The model that does so. The default is the model of the replay."""
    budget: Budget | None = None
    """The most to spend in US dollars, including what was spent before resuming."""


class ProofRequest(ScoredReplaysRequest, frozen=True, kw_only=True):
    """How to prove which step decided a failure."""

    KIND: ClassVar[str] = "proof"

    max_replays: Annotated[int, Meta(ge=1, le=10_000)] = DEFAULT_MAX_REPLAYS
    """The most replays to make, including those from before resuming."""


class FixRequest(ScoredReplaysRequest, frozen=True, kw_only=True):
    """A change to try from the deciding step. Whatever it leaves out stays as it was recorded."""

    KIND: ClassVar[str] = "fix"

    model: ModelName = RECORDED
    """The model to call: `UPSTREAM/MODEL`, a name under `[models]`, or `recorded`."""
    system: str | None = None
    """A new system prompt. If it differs only within one paragraph, Playhead replaces just those sentences."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """New descriptions, by tool."""
    tries: Annotated[int, Meta(ge=1, le=1000)] = FixOptions.tries
    """How often to replay the run with the change, and how often without it."""


class JudgeResult(Struct, frozen=True):
    """What a judge thinks. Stronger evidence may still give the run another answer."""

    explanation: Explanation
    spent_usd: float | None


class FixResult(Struct, frozen=True):
    """What the trial of a fix found, and what its test is made from."""

    report: FixReport
    change: ReplayOptions
    test_notes: tuple[str, ...] = ()
    test_problem: str | None = None
    """Why the report's passing replay cannot become a test."""


class FailedRun:
    """A stored run with its recording, and what is known so far of why it failed."""

    def __init__(self, services: Services, run: Run) -> None:
        self.services = services
        self.run = run
        self.recording = get_playable(services.database(), run.id)

    @functools.cached_property
    def explanation(self) -> Explanation:
        return explain_run(self.services.database(), self.run.id)

    def fork_point(self, explanation: Explanation | None = None) -> ForkPoint:
        """Return the model call that made an explanation's deciding step, or else the run's first model call."""
        turns = read_turns(self.recording, self.run.steps, ReplayOptions(model=RECORDED))
        number = find_start(self.run, turns, explanation or Explanation(run=self.run.id, summary="")).n
        step = next(turn.step for turn in turns if turn.step.n == number)
        return ForkPoint(self.services, self.run, self.recording, step.id)

    def read_runs(self, run_ids: Sequence[str]) -> dict[str, Recording]:
        return get_recordings(self.services.database(), run_ids, verify=False)

    def store(self, explanation: Explanation) -> None:
        recorder = self.services.recorder
        record_explanation(recorder.home, explanation, self.run.step_count, recorder.config.redact)


class _WhyWork(PaidWork):
    """What the three kinds share."""

    def __init__(self, failed: FailedRun, request: JudgeRequest | ProofRequest | FixRequest) -> None:
        self._failed = failed
        self.run_id = failed.run.id
        self.request = request
        self.form = f"/runs/{quote_segment(failed.run.id)}/why/{self.kind}"

    @property
    def identity(self) -> Hashable:
        return self.kind, self.run_id, self._describe_work()

    def _describe_work(self) -> bytes:
        """Return what tells this work from other work of its kind. Limits do not, since work resumes under new ones."""
        return jsontext.dumps(replace(self.request, budget=None))


class JudgeWork(_WhyWork):
    """Asks a model for the suspects, and stores its opinion with the run."""

    kind = "judge"
    title = "Ask a judge"
    can_cancel = False  # its one call is paid for once it is sent

    def __init__(self, failed: FailedRun, request: JudgeRequest) -> None:
        super().__init__(failed, request)
        self._finder = SuspectFinder(failed.recording, request.model, failed.services.replay_context(), request.budget)
        self._finder.check_budget()

    def quote(self) -> CostQuote:
        estimate = self._finder.estimate()
        return build_quote(estimate, [f"One call, with about {estimate.input_tokens:,} tokens in."], [])

    def run(self, control: JobControl) -> WorkResult:
        control.report(JobProgress("The judge is reading the run."))
        opinion = self._finder.ask()
        if opinion.failure:
            raise PlayheadError(f"{opinion.explanation.summary} Its call cost {format_cost(opinion.cost_usd)}.")
        if opinion.explanation.basis == "judge":
            self._failed.store(opinion.explanation)
        return WorkResult(JudgeResult(opinion.explanation, opinion.cost_usd))


class ProofWork(_WhyWork):
    """Searches for the deciding step by replay, and stores the answer with the run."""

    kind = "proof"
    title = "Prove it by replay"

    def __init__(self, failed: FailedRun, request: ProofRequest) -> None:
        super().__init__(failed, request)
        services = failed.services
        context = build_context(services, [failed.recording], request.simulate)
        failed.fork_point().prepare(ForkRequest(simulate=request.simulate, simulator=request.simulator), context)

        evaluators = _choose_evaluators(services, request)
        options = ProofOptions(
            evaluators=evaluators, budget=request.budget, max_replays=request.max_replays, read_runs=failed.read_runs
        )
        replay_options = ReplayOptions(simulate=request.simulate, simulator=request.simulator)
        self._prover = Prover(failed.recording, replay_options, options, context, failed.explanation.suspects)
        self._estimate = self._prover.estimate()
        self._prover.check_budget(self._estimate)

    def _describe_work(self) -> bytes:
        return jsontext.dumps(replace(self.request, budget=None, max_replays=1))

    def quote(self) -> CostQuote:
        estimate = self._estimate
        sentences = [
            f"About {format_count(estimate.replays, 'replay')} with {format_count(estimate.expected.calls, 'call')}, "
            f"scored by {estimate.scored_by}.",
            *_describe_limits(estimate.max_replays, estimate.at_most, estimate.resumed),
        ]
        return build_quote(estimate.expected, sentences, self._prover.warnings)

    def run(self, control: JobControl) -> WorkResult:
        def report(progress: ProofProgress) -> None:
            control.report(JobProgress(progress.text))

        proof = self._prover.run(report, control.stop)
        is_finished = proof.outcome != "unfinished"
        if is_finished:
            self._failed.store(proof.explanation)
        return WorkResult(proof, is_finished)


class FixWork(_WhyWork):
    """Tries a change from the deciding step, and on similar runs that had passed."""

    kind = "fix"
    title = "Try a change"

    def __init__(self, failed: FailedRun, request: FixRequest) -> None:
        super().__init__(failed, request)
        services = failed.services
        database = services.database()
        point = failed.fork_point(failed.explanation)
        self._change = _build_change(request, point.start.texts().system or "")
        if not is_change(self._change):
            raise PlayheadError("there is no change to try. Edit the prompt or a description, or pick another model.")

        similar_ids = find_similar_passing_runs(database, failed.run.id, MAX_SIMILAR_RUNS)
        similar = [get_playable(database, run_id) for run_id in similar_ids]
        context = build_context(services, [failed.recording, *similar], request.simulate)
        for model in dict.fromkeys([request.model, RECORDED]):  # the replays without the change need a key too
            point.prepare(ForkRequest(model, simulate=request.simulate, simulator=request.simulator), context)

        evaluators = _choose_evaluators(services, request)
        options = FixOptions(
            evaluators=evaluators, budget=request.budget, tries=request.tries, read_runs=failed.read_runs
        )
        self._trial = FixTrial(failed.recording, failed.explanation, self._change, similar, options, context)
        self._estimate = self._trial.estimate()
        self._trial.check_budget(self._estimate)

    def _describe_work(self) -> bytes:
        return jsontext.dumps(replace(self.request, budget=None, tries=1))

    def quote(self) -> CostQuote:
        estimate = self._estimate
        runs = "this run"
        if estimate.similar_runs:
            runs += f" and {format_count(estimate.similar_runs, 'similar run')}"
        sentences = [
            f"{format_count(estimate.replays, 'replay')} of {runs}, with about "
            f"{format_count(estimate.expected.calls, 'call')}, scored by {estimate.scored_by}.",
            *_describe_limits(estimate.max_replays, estimate.at_most, estimate.resumed),
        ]
        return build_quote(estimate.expected, sentences, self._trial.warnings)

    def run(self, control: JobControl) -> WorkResult:
        def report_progress(progress: FixProgress) -> None:
            control.report(JobProgress(progress.text, progress.done / max(1, progress.total)))

        report = self._trial.run(report_progress, control.stop)
        if not report.unfinished:
            self._trial.finish()

        result = FixResult(report, self._change)
        if report.test:
            try:
                result = replace(
                    result, test_notes=tuple(build_fix_test(self._failed.services, result).describe_download())
                )
            except PlayheadError as error:
                result = replace(result, test_problem=str(error))
        return WorkResult(result, is_finished=not report.unfinished)


def build_fix_test(services: Services, result: FixResult) -> FixTest:
    """Make a test of a replay that passed with a change."""
    report = result.report
    if not report.test:
        raise PlayheadError("there is no test to save, because no replay passed with the change, or it does harm.")
    database = services.database()
    replay = get_playable(database, report.test.run)
    test = FixTest(report, replay, get_playable(database, report.run), result.change, services.replay_context())
    test.command = test.command or find_agent_run(database, report.run).command or []
    return test


def _choose_evaluators(services: Services, request: ScoredReplaysRequest) -> list[str]:
    """Return the evaluator that a request names. It must be one of those in the settings."""
    if request.evaluator is None:
        return []
    check_evaluator(request.evaluator, services.recorder.config)
    return [request.evaluator]


def _build_change(request: FixRequest, recorded_system: str) -> ReplayOptions:
    options = ReplayOptions(
        model=request.model, descriptions=request.descriptions, simulate=request.simulate, simulator=request.simulator
    )
    return with_system_edit(options, recorded_system, request.system)


def _describe_limits(max_replays: int, at_most: CostEstimate, resumed: int) -> list[str]:
    most = format_count(max_replays, "replay")
    if at_most.cost_usd is not None:
        most += f" and {format_cost(at_most.cost_usd)}"
    sentences = [f"At the recorded lengths, it takes at most {most}."]
    if resumed:
        sentences.append(f"It resumes after {format_count(resumed, 'replay')}, whose cost counts against the budget.")
    return sentences
