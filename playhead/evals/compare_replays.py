"""The two ways in which a comparison or a proof replays a run: with the engine, or with the user's own command."""

import asyncio
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from playhead.analysis.runs import step_numbers
from playhead.evals.comparison import ComparisonTrial
from playhead.formats.recording import Recording
from playhead.formats.tape import read_tape, write_tape
from playhead.journal.entries import Sink
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.agent import CommandAgent
from playhead.replay.budget import BUDGET_SPENT, SAFETY_FACTOR, ReservingBudget
from playhead.replay.call_budget import BudgetShare
from playhead.replay.engine.costs import CallEstimate, CostEstimate, estimate_call
from playhead.replay.engine.engine import EngineAgent
from playhead.replay.engine.turns import read_turns
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.recordings import apply_redaction, check_playable, read_ended_run
from playhead.replay.report import ReplayReport
from playhead.replay.run import store_report
from playhead.replay.sealing import check_provider_tools
from playhead.replay.swap_targets import SwapTarget
from playhead.replay.verdict import verdict
from playhead.replay.worker import WorkerRequest, WorkerResult, replay_in_worker
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """How the replays of a comparison, a proof or a fix are run, scored and paid for."""

    check: Sequence[str] = ()
    evaluators: Sequence[str] = ()
    budget: float | None = None
    """The most to spend in US dollars, including judges, the simulator and what was spent before resuming."""
    jobs: int = 4
    fresh: bool = False
    timeout_seconds: float = 600
    """How long the user's command may take over one replay."""


@dataclass(frozen=True)
class ReplayResources:
    """What the replays of one comparison or proof share."""

    upstream: UpstreamTransport
    journal: Sink
    budget: ReservingBudget
    progress_file: Path
    stop_workers: threading.Event = field(default_factory=threading.Event)

    async def close(self) -> None:
        self.stop_workers.set()
        await self.upstream.close()


class PlayedRun(NamedTuple):
    """A replay that has ended."""

    trial: ComparisonTrial
    recording: Recording | None = None
    """The replay's own recording, or None if it has none that could be checked."""
    report: ReplayReport | None = None
    """None if the replay did not start."""


class Replayer(Protocol):
    """Replays one run any number of times. Its constructor raises PlayheadError if the replay must not start."""

    title: str
    config: Config
    warnings: list[str]
    is_a_chain: bool
    """Whether the run has stages or sub-agents that are replayed apart, so that a change in one reaches no other."""

    def estimate_calls(self) -> list[CallEstimate]:
        """Estimate each live call at its recorded length, and the simulator's calls."""

    async def replay(self, resources: ReplayResources) -> PlayedRun:
        """Replay the run, and store the replay with its report."""


class EngineReplayer:
    """Has the engine play the agent's part, on the caller's event loop."""

    def __init__(
        self,
        recording: Recording,
        options: ReplayOptions,
        context: ReplayContext,
        config: Config,
        tags: Mapping[str, str],
    ) -> None:
        self._agent = EngineAgent(recording, options, context, config, tags)
        self.title = self._agent.redacted_run.title
        self.config = self._agent.config
        self.warnings = self._agent.warnings
        self.is_a_chain = self._agent.separate_conversations > 1

    def estimate_calls(self) -> list[CallEstimate]:
        return self._agent.estimate_calls()

    async def replay(self, resources: ReplayResources) -> PlayedRun:
        result = await self._agent.replay_async(resources.journal, upstream=resources.upstream, budget=resources.budget)
        report = await asyncio.to_thread(verdict, result)
        store_report(resources.journal, report, self.config)
        trial = replace(_to_trial(report), is_a_chain=self.is_a_chain, unfinished=result.is_unfinished)
        return PlayedRun(trial, result.recording, report)


class CommandReplayer:
    """Runs the user's command in a worker, as `playhead replay --model M -- CMD` would."""

    def __init__(
        self,
        recording: Recording,
        options: ReplayOptions,
        context: ReplayContext,
        tags: Mapping[str, str],
        timeout_seconds: float,
    ) -> None:
        self._recording = recording
        self._options = options
        self._context = context
        self._tags = dict(tags)
        self._timeout_seconds = timeout_seconds

        # The worker makes the same checks, but a refusal should come before any command has run.
        agent = CommandAgent(recording, options, context)
        self.config = agent.config
        self.warnings = agent.warnings
        self.is_a_chain = False
        run = read_ended_run(recording, self.config)
        redacted = apply_redaction(recording, self.config.redact)
        self.title = run.title if redacted is recording else read_ended_run(redacted, self.config).title

        self._estimates = []
        first_live_step = options.live_from if isinstance(options.live_from, int) else 1
        live_turns = [turn for turn in read_turns(recording, run.steps, options) if turn.step.n >= first_live_step]
        for turn in live_turns:
            step = turn.step
            target = SwapTarget(RECORDED, turn.exchange.upstream, step.requested_model or "", is_recorded=True)
            if options.selects(step.requested_model, step.model, step.module):
                target = agent.swap_targets.get(step.requested_model) or agent.swap_targets.get(None) or target
            self._estimates.append(estimate_call(self.config, turn, target))
        self._estimates += agent.estimate_simulator_calls(live_turns)

    def estimate_calls(self) -> list[CallEstimate]:
        return self._estimates

    async def replay(self, resources: ReplayResources) -> PlayedRun:
        try:
            worker, recording = await asyncio.to_thread(self._run_worker, resources)
        except PlayheadError as error:
            return PlayedRun(unstarted_trial(str(error)))

        trial = _to_trial(worker.report)
        if worker.has_unpriced_call:
            reason = "--budget cannot be enforced, because the agent called a model with no price. Add it to [prices]"
            trial = replace(trial, verdict="inconclusive", reason=reason, unfinished=True)
        elif worker.was_over_budget:
            resources.budget.has_run_out = True
            trial = replace(trial, verdict="inconclusive", reason=BUDGET_SPENT, unfinished=True)
        elif trial.verdict == "inconclusive":
            has_failed_call = any(step.error and step.attempts for step in worker.run.steps)
            has_failed_simulator = bool(worker.report.simulation and worker.report.simulation.failure)
            trial = replace(trial, unfinished=has_failed_call or has_failed_simulator)
        elif worker.report.cause == "new":
            trial = replace(trial, verdict="different", reason=f"a new failure: {worker.report.cause_message}")
        return PlayedRun(trial, recording, worker.report)

    def _run_worker(self, resources: ReplayResources) -> tuple[WorkerResult, Recording | None]:
        context = self._context
        costliest_call = max((call.cost_usd or 0.0 for call in self._estimates), default=0.0)
        share = BudgetShare(
            str(resources.progress_file.absolute()), resources.budget.ceiling, costliest_call * SAFETY_FACTOR
        )
        with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
            source = Path(folder, "source.jsonl")
            replayed = Path(folder, "replay.jsonl")
            write_tape(self._recording, step_numbers(self._recording), source)
            request = WorkerRequest(
                tape=str(source),
                options=self._options,
                config_file=str(context.config_file.absolute()) if context.config_file else None,
                upstreams=dict(context.upstreams),
                save=str(replayed),
                tags=self._tags,
                budget=share,
            )
            worker = replay_in_worker(
                request,
                Path.cwd(),
                context.environment,
                self._timeout_seconds,
                resources.stop_workers,
                context.other_runs,
            )
            return worker, read_tape(replayed) if replayed.exists() else None


def create_replayer(
    recording: Recording,
    options: ReplayOptions,
    context: ReplayContext,
    config: Config,
    tags: Mapping[str, str],
    timeout_seconds: float,
) -> Replayer:
    """Return the replayer that the options ask for. Raises PlayheadError if the replay cannot or must not start."""
    check_playable(recording)
    replayer: Replayer
    if options.command:
        replayer = CommandReplayer(recording, options, context, tags, timeout_seconds)
    else:
        replayer = EngineReplayer(recording, options, context, config, tags)
    if options.is_sealed:
        replayer.warnings += check_provider_tools(recording, options.allow_tools)
    return replayer


def check_prices(estimate: CostEstimate, budget: float | None) -> None:
    """Raise PlayheadError if there is a budget, but a model has no known price."""
    if budget is not None and estimate.unpriced:
        model = estimate.unpriced[0]
        raise PlayheadError(
            f'--budget cannot be enforced, because no price is known for {model}. Add it under [prices."{model}"].'
        )


def unstarted_trial(reason: str) -> ComparisonTrial:
    return ComparisonTrial(verdict="inconclusive", reason=reason, unfinished=True)


def _to_trial(report: ReplayReport) -> ComparisonTrial:
    return ComparisonTrial(
        verdict=report.verdict,
        reason=report.reason,
        replay=report.run,
        answer_changed=report.answer_changed,
        turns=report.turns,
        turns_agreed=report.turns_agreed,
        changed_calls=report.changed_calls,
        before=report.before,
        after=report.after,
        changes=report.changes,
        unfired_mocks=report.unfired_mocks,
        simulated=report.simulated,
    )
