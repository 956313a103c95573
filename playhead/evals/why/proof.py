"""Runs `playhead why --prove`: replays a failed run from the steps that the search asks for, until it has an answer."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.formatting import format_count
from playhead.evals.why.proof_answer import CHAIN_WARNING, Interruption, ProofFacts, explain_proof, format_confidence
from playhead.evals.why.results import ScoredReplay
from playhead.evals.why.runner import ReplaySeries, ScoredReplayRunner, ScoringOptions, ScoringSession
from playhead.evals.why.search import StepSearch
from playhead.formats.recording import Recording
from playhead.replay.budget import TotalCost
from playhead.replay.engine.costs import CostEstimate, sum_estimates
from playhead.replay.engine.turns import read_turns
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import check_playable
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.schemas.why import Explanation

DEFAULT_MAX_REPLAYS = 300

_MAX_UNFINISHED_IN_A_ROW = 6


@dataclass(frozen=True, kw_only=True)
class ProofOptions(ScoringOptions):
    """The options of `--prove` that a single replay does not have."""

    max_replays: int = DEFAULT_MAX_REPLAYS
    """The most replays to make, including those from before the proof was resumed."""


class ProofEstimate(Struct, frozen=True, kw_only=True):
    """What the rest of a proof will cost, if each replay takes as many turns and tokens as were recorded."""

    expected: CostEstimate
    """The likely cost, which depends on where the deciding step is and on how often replays pass."""
    at_most: CostEstimate
    """The cost if all of `max_replays` are made, each from the first step. A budget stops the proof before that."""
    replays: int
    """How many replays it is likely to take."""
    max_replays: int
    """How many more replays it may make."""
    resumed: int
    """How many replays are already done."""
    scored_by: str
    """What scores the replays, in words."""


class ProofProgress(Struct, frozen=True, kw_only=True):
    """How far a proof has got."""

    replays: int
    """How many replays have ended."""
    calls: int
    """The live model calls of those replays."""
    spending: TotalCost
    """What the proof has cost so far."""
    step: int | None
    """The number of the model step that most likely decided the failure. Null if most likely none did."""
    confidence: float
    """The probability of that, from 0 to 1."""
    unjudged: int = 0
    """How many of the replays got no verdict."""

    @property
    def text(self) -> str:
        """The progress in one line."""
        facts = [format_count(self.replays, "replay"), format_count(self.calls, "call")]
        if self.spending.is_partly_known:
            facts.append(self.spending.text)
        parts = [", ".join(facts)]
        if self.unjudged:
            parts.append(f"{self.unjudged} without a verdict")
        # Failures do not point to "no single step" while other replays may have been on their way to a pass.
        if self.step or not self.unjudged:
            likeliest = f"step {self.step}" if self.step else "no single step"
            parts.append(f"likeliest so far: {likeliest} ({format_confidence(self.confidence)})")
        return "; ".join(parts)


class Proof(Struct, frozen=True, kw_only=True):
    """The result of a proof."""

    id: str
    """The proof's id, which its replays have as the tag `why`."""
    outcome: Literal["step", "no_step", "unfinished"]
    """Whether it found the deciding `step`, found that there is `no_step`, or is `unfinished` and proves nothing."""
    explanation: Explanation
    """The answer, with the counts behind it."""
    confidence: float
    """The probability of the likeliest answer, from 0 to 1."""
    replays: int
    """How many replays were made, including those from before the proof was resumed."""
    calls: int
    """The live model calls of those replays."""
    spent_usd: float | None
    """What the proof cost in US dollars, with its judges and its simulator. Null if that is unknown."""
    spent_at_least_usd: float = 0.0
    """The part of that cost which is known."""

    @property
    def spending(self) -> TotalCost:
        return TotalCost(self.spent_usd, self.spent_at_least_usd)


class Prover:
    """Prepares a proof, estimates its cost and runs it.

    Creating it sends nothing, and raises PlayheadError if the proof cannot or must not start. `suspects` are the ids of
    model or tool steps, the likeliest first.
    """

    def __init__(
        self,
        recording: Recording,
        replay_options: ReplayOptions,
        options: ProofOptions,
        context: ReplayContext,
        suspects: Sequence[str] = (),
    ) -> None:
        _check_unchanged(replay_options)
        check_playable(recording)
        self._recording = recording
        self._replay_options = replace(replay_options, live_from=None)
        self._options = options
        self._suspects = tuple(suspects)
        self._runner = ScoredReplayRunner(recording, self._replay_options, options, context, purpose=["proof"])

        run = self._runner.recorded_sample(recording).run
        assert run
        self._run = run
        self._turns = [turn.step for turn in read_turns(recording, run.steps, replay_options)]
        if not self._turns:
            raise PlayheadError(f"run {recording.run} has no model call to ask again, so a replay can prove nothing.")
        self._series: dict[int, ReplaySeries] = {}
        self._from_start = self._series_from(0)

        live_calls = range(len(self._turns), 0, -1)
        self._search = StepSearch(live_calls, _find_points(run, self._turns, suspects))
        self._replays: list[list[ScoredReplay]] = [[] for _ in self._turns]
        self._unfinished: list[ScoredReplay] = []
        self._unfinished_in_a_row = 0
        for point in range(len(self._turns)):
            for replay in self._runner.find_done(recording, self._options_from(point)):
                self._take(point, replay)

    @property
    def warnings(self) -> list[str]:
        """What the user should know before the replays start."""
        replayer = self._from_start.replayer
        if replayer.is_a_chain:
            return [*replayer.warnings, CHAIN_WARNING]
        return replayer.warnings

    def estimate(self) -> ProofEstimate:
        """Estimate what is left, by trying the search on made-up results."""
        most = self._replays_left
        expected = self._search.rehearse(most, self._options.jobs)
        return ProofEstimate(
            expected=self._estimate_replays(expected),
            at_most=self._estimate_replays({0: most}),
            replays=round(sum(expected.values())),
            max_replays=most,
            resumed=len(self._all_replays),
            scored_by=self._runner.criteria.describe(),
        )

    def check_budget(self, estimate: ProofEstimate) -> None:
        """Raise PlayheadError if there is a budget, but a model has no known price."""
        self._runner.check_budget(estimate.at_most)

    def run(
        self, on_progress: Callable[[ProofProgress], None] | None = None, stop: threading.Event | None = None
    ) -> Proof:
        """Make the replays that are left. `on_progress` is called as each one ends.

        Raises PlayheadError if the recorded run does not fail its criteria, and ReplaysCancelledError once `stop` is
        set. After that, or after an unfinished proof, a new `Prover` with the same options resumes.
        """

        def on_replay(series: ReplaySeries, replay: ScoredReplay) -> None:
            point = next(point for point, prepared in self._series.items() if prepared is series)
            self._take(point, replay)
            if on_progress:
                on_progress(self._describe_progress())

        self._runner.check_budget(self._estimate_replays({0: 1}))
        with self._runner.start(stop=stop) as session:
            session.confirm_failure()
            self._search.observe(self._search.end, passed=False)
            interruption = None
            while not self._search.ending() and not (interruption := self._find_interruption(session)):
                self._probe(session, on_replay)

        proof = self._conclude(interruption)
        if proof.outcome != "unfinished":
            self._runner.finish()
        return proof

    def _options_from(self, point: int) -> ReplayOptions:
        return replace(self._replay_options, live_from=self._turns[point].n)

    def _series_from(self, point: int) -> ReplaySeries:
        if point not in self._series:
            self._series[point] = self._runner.prepare(self._recording, self._options_from(point), arm="proof")
        return self._series[point]

    @property
    def _all_replays(self) -> list[ScoredReplay]:
        return [*itertools.chain.from_iterable(self._replays), *self._unfinished]

    @property
    def _replays_left(self) -> int:
        return max(0, self._options.max_replays - len(self._all_replays))

    def _take(self, point: int, replay: ScoredReplay) -> None:
        """Count a replay. One that a provider or the budget ended says nothing about the run."""
        if replay.run:  # it may have been counted while it waited for its score
            self._unfinished = [earlier for earlier in self._unfinished if earlier.run != replay.run]
        if replay.unfinished:
            self._unfinished.append(replay)
            self._unfinished_in_a_row += 1
            return
        self._unfinished_in_a_row = 0
        self._replays[point].append(replay)
        self._search.observe(point, replay.passed)

    def _find_interruption(self, session: ScoringSession) -> Interruption | None:
        if session.is_out_of_budget:
            return Interruption.BUDGET
        if self._unfinished_in_a_row >= _MAX_UNFINISHED_IN_A_ROW:
            return Interruption.FAILING_REPLAYS
        if not self._replays_left:
            return Interruption.MAX_REPLAYS
        return None

    def _probe(self, session: ScoringSession, on_replay: Callable[[ReplaySeries, ScoredReplay], None]) -> None:
        """Run one round of the probes that the search asks for."""
        probes = Counter(self._search.choose_probes(min(self._options.jobs, self._replays_left)))
        for _ in range(probes.pop(self._search.end, 0)):
            self._search.observe(self._search.end, session.score_recorded(self._recording).passed)
        jobs = [self._series_from(point) for point in probes.elements()]
        session.replay_each(jobs, on_replay)

    def _estimate_replays(self, counts: Mapping[int, float]) -> CostEstimate:
        """Estimate so many replays from each point, as shares of a replay from the start."""
        tokens = [(turn.usage.input_tokens or 1) + (turn.usage.output_tokens or 0) for turn in self._turns]
        share_of_calls = sum(count * (1 - point / len(tokens)) for point, count in counts.items())
        share_of_tokens = sum(count * sum(tokens[point:]) for point, count in counts.items()) / sum(tokens)
        scorings = sum(counts.values()) + 1  # the recorded run is scored too

        replay = sum_estimates(self._from_start.replayer.estimate_calls())
        scoring = sum_estimates(self._runner.estimate_scoring(self._recording))
        cost_usd = None
        if replay.cost_usd is not None and scoring.cost_usd is not None:
            cost_usd = replay.cost_usd * share_of_tokens + scoring.cost_usd * scorings
        return CostEstimate(
            calls=round(replay.calls * share_of_calls + scoring.calls * scorings),
            input_tokens=round(replay.input_tokens * share_of_tokens + scoring.input_tokens * scorings),
            output_tokens=round(replay.output_tokens * share_of_tokens + scoring.output_tokens * scorings),
            cost_usd=cost_usd,
            unpriced=list(dict.fromkeys([*replay.unpriced, *scoring.unpriced])),
        )

    def _describe_progress(self) -> ProofProgress:
        belief = self._search.rank()[0]
        replays = [replay for replay in self._all_replays if replay.run]
        return ProofProgress(
            replays=len(replays),
            calls=sum(replay.calls for replay in replays),
            spending=self._runner.spending(is_running=True),
            unjudged=sum(replay.passed is None for replay in replays),
            step=self._turns[belief.last_passing].n if belief.last_passing >= 0 else None,
            confidence=belief.confidence,
        )

    def _conclude(self, interruption: Interruption | None) -> Proof:
        facts = ProofFacts(
            run=self._run,
            turns=self._turns,
            replays=self._replays,
            unfinished=self._unfinished,
            search=self._search,
            interruption=interruption,
            options=self._replay_options,
            scored_by=self._runner.criteria.describe(),
            is_a_chain=self._from_start.replayer.is_a_chain,
            suspects=self._suspects,
        )
        explanation = explain_proof(facts)
        outcome: Literal["step", "no_step", "unfinished"] = "unfinished"
        if explanation.step:
            outcome = "step"
        elif explanation.basis:
            outcome = "no_step"
        progress = self._describe_progress()
        spending = self._runner.spending()
        return Proof(
            id=self._runner.id,
            outcome=outcome,
            explanation=explanation,
            confidence=progress.confidence,
            replays=progress.replays,
            calls=progress.calls,
            spent_usd=spending.usd,
            spent_at_least_usd=spending.at_least_usd,
        )


def _check_unchanged(options: ReplayOptions) -> None:
    """Refuse options under which a replay that passes would say nothing about the recorded run."""
    if options.swaps_model or options.has_edits or options.only or options.mode != "loop":
        raise PlayheadError(
            "a proof replays the whole run on its recorded model and prompt, so it takes no --model, --system, "
            "--replace, --describe, --set, --only or --mode. Prove the cause first, and then try the change as a fix."
        )


def _find_points(run: Run, turns: Sequence[Step], step_ids: Sequence[str]) -> list[int]:
    """Return the model call behind each step, as its position among `turns`. Unknown steps are left out."""
    points = {turn.id: point for point, turn in enumerate(turns)}
    for step in run.steps:
        if step.tool and step.parent in points:
            points[step.id] = points[step.parent]
    return [points[step_id] for step_id in step_ids if step_id in points]
