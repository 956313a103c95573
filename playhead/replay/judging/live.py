"""Judges a replay that went live: by its calls, or by its text."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from playhead.analysis.wording import counted
from playhead.replay.judging.agreement import RunComparator
from playhead.replay.judging.conversations import Pair
from playhead.replay.report import Divergence, ReplayReport, RunFigures, Verdict
from playhead.schemas.apis import converses
from playhead.schemas.runs import Step


def with_agreement(
    report: ReplayReport, yardstick: RunComparator, pairs: Sequence[Pair], problem: str | None
) -> ReplayReport:
    """`report` has both texts. `problem` is why nothing can be concluded, if that is so."""
    agreement = yardstick.measure([(old[: len(new)], new) for old, new in pairs] if problem else pairs)
    is_changed = not yardstick.says_the_same(report.recorded_text, report.text)
    verdict: Verdict = "inconclusive" if problem else "different" if agreement.divergence else "same"
    what = "same calls, answer changed" if is_changed else "same calls, same answer"
    what = "the same answer" if yardstick.basis == "text" else what
    reason = (
        _parting(agreement.divergence) if agreement.divergence else f"{what} ({counted(agreement.turns, 'live turn')})"
    )
    return replace(
        report,
        verdict=verdict,
        basis=yardstick.basis,
        reason=problem or reason,
        answer_changed=is_changed,
        turns=agreement.turns,
        turns_agreed=agreement.agreed,
        divergence=agreement.divergence,
        changed_calls=agreement.changed_calls,
    )


def _parting(divergence: Divergence) -> str:
    place = f"at step {divergence.step}" if divergence.step else "past the recorded turns"
    return f"{place} the replay has {divergence.received}, and the recording {divergence.recorded}"


def figures_of(steps: Iterable[Step]) -> RunFigures:
    """The calls and their time are those of the conversations. Tokens and cost count all that is billed."""
    answered = [step for step in steps if not step.error]
    calls = [step for step in answered if converses(step.api)]
    billed = [step for step in answered if step.is_billed]

    def total(values: Iterable[Any]) -> Any:
        return None if None in (known := list(values)) else sum(known)

    return RunFigures(
        len(calls),
        total(step.usage.input_tokens for step in billed),
        total(step.usage.output_tokens for step in billed if step.api != "openai-embeddings"),
        total(step.cost_usd for step in billed),
        total(step.latency_ms for step in calls),
    )
