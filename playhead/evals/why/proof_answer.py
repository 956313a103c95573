"""Puts the result of a proof into words: what it shows, the counts behind that, and what to do if it shows nothing."""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from playhead.analysis.formatting import format_call, format_count, format_list, shorten
from playhead.evals.why.results import ReplayTally, ScoredReplay
from playhead.evals.why.search import SearchEnding, StepSearch
from playhead.replay.options import ReplayOptions
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.schemas.why import Evidence, Explanation

CHAIN_WARNING = (
    "the run has stages or sub-agents, and each is replayed on its recorded input, so a step of one cannot be shown to "
    "affect another. To replay them together, give your agent's command after --"
)

_MAX_LISTED_RUNS = 10
_MAX_LISTED_CALLS = 3
_MAX_SUSPECTS = 3
_LEAST_SUSPICION = 0.1


class Interruption(enum.Enum):
    """Why a proof stopped before its search had ended."""

    BUDGET = enum.auto()
    MAX_REPLAYS = enum.auto()
    FAILING_REPLAYS = enum.auto()
    """Several replays in a row could not finish."""


@dataclass(frozen=True, kw_only=True)
class ProofFacts:
    """What a proof collected."""

    run: Run
    turns: Sequence[Step]
    """The model calls from which a replay can start."""
    replays: Sequence[Sequence[ScoredReplay]]
    """The replays from each of `turns`."""
    unfinished: Sequence[ScoredReplay]
    search: StepSearch
    interruption: Interruption | None
    options: ReplayOptions
    scored_by: str
    is_a_chain: bool
    suspects: tuple[str, ...]

    def tally(self, points: slice = slice(None)) -> ReplayTally:
        return ReplayTally.of(itertools.chain.from_iterable(self.replays[points]))

    def tally_from(self, point: int) -> ReplayTally:
        return ReplayTally.of(self.replays[point])

    @property
    def unjudged(self) -> list[ScoredReplay]:
        return [replay for replays in self.replays for replay in replays if replay.passed is None]


def format_confidence(confidence: float) -> str:
    """Format a probability, rounded down. It never says 100%."""
    return f"{min(99, math.floor(100 * confidence))}%"


def explain_proof(facts: ProofFacts) -> Explanation:
    """Return what a proof shows. If it shows nothing, the answer has no `basis`."""
    ending = facts.search.ending()
    if ending is SearchEnding.STEP:
        return _explain_step(facts)
    if ending is SearchEnding.NO_STEP and not facts.is_a_chain:
        return _explain_no_step(facts)
    return _explain_unfinished(facts, ending)


def _explain_step(facts: ProofFacts) -> Explanation:
    point = facts.search.rank()[0].last_passing
    turn = facts.turns[point]
    step = _find_deciding_step(facts.run, turn)
    before = facts.tally_from(point)
    counts = f"{before.passed} of {before.total} replays from step {turn.n} passed"
    if point + 1 < len(facts.turns):
        after = facts.tally_from(point + 1)
        counts += f", against {after.passed} of {after.total} from step {facts.turns[point + 1].n}"
    else:
        counts += ", and that is the run's last model call"
    return Explanation(
        run=facts.run.id,
        step=step.id,
        basis="replay",
        summary=f"Step {step.n}, which {_describe_action(turn)}, decided the failure: {counts}.",
        evidence=(*_count_both_sides(facts, point), *_describe_unjudged(facts), _describe_confidence(facts)),
        suspects=(step.id,),
        simulated=facts.tally().simulated,
    )


def _explain_no_step(facts: ProofFacts) -> Explanation:
    from_start = facts.tally_from(0)
    advice = ["Try another prompt, tool description or model from the first step."]
    if not facts.options.command and not facts.options.simulate:
        advice.append(
            "Replays got the recorded tool results and user's turns, so one of those may be at fault. "
            "--mock TOOL=TEXT changes a result, and --simulate user lets the user react to new answers."
        )
    return Explanation(
        run=facts.run.id,
        basis="replay",
        summary=(
            f"No single step decided the failure: replays from the very start fail too ({from_start.passed} of "
            f"{from_start.total} passed), so the prompt, the tools or the model are at fault."
        ),
        evidence=(*_count_both_sides(facts, 0), *_describe_unjudged(facts), _describe_confidence(facts)),
        simulated=facts.tally().simulated,
        advice=tuple(advice),
    )


def _explain_unfinished(facts: ProofFacts, ending: SearchEnding | None) -> Explanation:
    reason, advice = _describe_obstacle(facts, ending)
    advice += _advise_on_unjudged(facts)
    suspects = facts.suspects
    evidence = _count("the steps that were tried", facts.tally())

    leading = [belief for belief in facts.search.rank()[:_MAX_SUSPECTS] if belief.last_passing >= 0]
    likely = [belief for belief in leading if belief.confidence >= _LEAST_SUSPICION]
    if likely and facts.tally().passed and ending is not SearchEnding.ERRATIC_SCORER:
        steps = [_find_deciding_step(facts.run, facts.turns[belief.last_passing]) for belief in likely]
        suspects = tuple(dict.fromkeys([*(step.id for step in steps), *suspects]))
        guess = f"Step {steps[0].n} is the likeliest so far, at {format_confidence(likely[0].confidence)}."
        evidence = _count_both_sides(facts, likely[0].last_passing)
        evidence.append(Evidence(basis="replay", text=guess, step=steps[0].id))
    return Explanation(
        run=facts.run.id,
        summary=f"The replays prove nothing yet, because {reason}.",
        evidence=(*evidence, *_describe_unjudged(facts)),
        suspects=suspects,
        simulated=facts.tally().simulated,
        advice=tuple(advice),
    )


def _describe_obstacle(facts: ProofFacts, ending: SearchEnding | None) -> tuple[str, list[str]]:
    """Say what kept a proof from an answer, and what to do about it."""
    if ending is SearchEnding.NO_STEP:
        return (
            "they all replayed the run's stages or sub-agents apart, so a better step in one could not reach another",
            ["Give your agent's command after --, so that a change in one part reaches the next."],
        )
    if ending is SearchEnding.ERRATIC_SCORER:
        return (
            f"the recorded run itself sometimes passes {facts.scored_by}",
            ["Give a --check or an --evaluator that always fails this run."],
        )
    if ending is SearchEnding.TOO_FEW_VERDICTS:
        total = sum(map(len, facts.replays))
        return f"{len(facts.unjudged)} of {total} got no verdict", []
    if facts.interruption is Interruption.BUDGET:
        return "the budget is spent", [
            "Run it again with a higher budget (--budget). It resumes, and repeats no replay."
        ]
    if facts.interruption is Interruption.FAILING_REPLAYS:
        return (
            f"several in a row could not finish: {facts.unfinished[-1].note.removesuffix('.')}",
            ["Correct that, and run it again. It resumes, and repeats no replay."],
        )
    return (
        "they reached their limit before the counts were clear",
        ["Run it again, and allow more replays (--max-replays). It resumes, and repeats no replay."],
    )


def _advise_on_unjudged(facts: ProofFacts) -> list[str]:
    unjudged = facts.unjudged
    if any(replay.left_recording for replay in unjudged):
        return [
            "Replays made calls that the recording cannot answer. Have a model write their results (--simulate tools), "
            "or give them on the command line (--mock TOOL=TEXT)."
        ]
    if unjudged:
        return ["Correct what kept the replays from a verdict, and run it again with --fresh."]
    return []


def _find_deciding_step(run: Run, turn: Step) -> Step:
    """Return the one tool call that a model call asked for, or else the model call itself.

    A replay asks again for all the calls of a turn, so it cannot tell which of several decided.
    """
    tool_steps = [step for step in run.steps if step.tool and step.parent == turn.id and not step.retry_of]
    if len(turn.tool_calls) == 1 and len(tool_steps) == 1:
        return tool_steps[0]
    return turn


def _describe_action(turn: Step) -> str:
    if turn.error:
        return f"failed with “{shorten(turn.error.message, 100)}”"
    if not turn.tool_calls:
        return f"answered “{shorten(turn.text, 100)}”"
    calls = [format_call(call.name, call.arguments) for call in turn.tool_calls[:_MAX_LISTED_CALLS]]
    if len(turn.tool_calls) > len(calls):
        calls.append(f"{len(turn.tool_calls) - len(calls)} more")
    return f"called {format_list(calls)}"


def _count_both_sides(facts: ProofFacts, point: int) -> list[Evidence]:
    """Count the replays from a model call and from the next. Then count each whole side, if that adds replays."""
    turn = facts.turns[point]
    before = facts.tally_from(point)
    evidence = _count(f"step {turn.n}", before, turn)
    all_before = facts.tally(slice(point + 1))
    pooled = []
    if all_before.total > before.total:
        pooled += _count(f"step {turn.n} or earlier", all_before)

    if point + 1 < len(facts.turns):
        following = facts.turns[point + 1]
        after = facts.tally_from(point + 1)
        evidence += _count(f"step {following.n}", after, following)
        all_after = facts.tally(slice(point + 1, None))
        if all_after.total > after.total:
            pooled += _count(f"step {following.n} or later", all_after)
    return evidence + pooled


def _count(origin: str, tally: ReplayTally, turn: Step | None = None) -> list[Evidence]:
    """Return a pass rate as evidence, or nothing if no replay got a verdict."""
    if not tally.total:
        return []
    low, high = tally.interval
    text = f"{tally.passed} of {format_count(tally.total, 'replay')} from {origin} passed"
    text += f" (95% interval: {low:.0%} to {high:.0%})."
    counted = Evidence(
        basis="replay",
        text=text,
        step=turn.id if turn else None,
        runs=tally.runs[:_MAX_LISTED_RUNS],
        passed=tally.passed,
        total=tally.total,
        interval=tally.interval,
        simulated=tally.simulated,
    )
    return [counted]


def _describe_unjudged(facts: ProofFacts) -> list[Evidence]:
    """Count the replays that got no verdict, and give the commonest reason."""
    unjudged = facts.unjudged
    if not unjudged:
        return []
    [(reason, _)] = Counter(replay.note for replay in unjudged).most_common(1)
    text = f"{format_count(len(unjudged), 'replay')} got no verdict, and counted neither way"
    text += f". The commonest reason: {reason.removesuffix('.')}."
    runs = tuple(replay.run for replay in unjudged if replay.run)
    return [Evidence(basis="replay", text=text, runs=runs[:_MAX_LISTED_RUNS])]


def _describe_confidence(facts: ProofFacts) -> Evidence:
    tally = facts.tally()
    confidence = format_confidence(facts.search.rank()[0].confidence)
    text = f"The confidence is {confidence}, from {format_count(tally.total, 'replay')} scored by {facts.scored_by}."
    return Evidence(basis="replay", text=text, simulated=tally.simulated)
