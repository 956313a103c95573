"""Explains a failed run by the first difference that matters between it and passing runs of the same task.

A difference among the calls that change something is strong evidence. If those calls agree, weaker evidence may name a
step, and says that it is weak. Lookups differ between any two runs, so they are blamed only where nothing else is done.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from playhead.analysis.why.answers import Answer
from playhead.analysis.why.arguments import Strictness, find_numbers
from playhead.analysis.why.calls import MadeCall, ObservedRun
from playhead.analysis.why.contrast_answer import ContrastWriter
from playhead.analysis.why.differences import CallComparison, Difference, ExtraCall, MissingCall, WrongArgument
from playhead.analysis.why.effects import Effect, ToolClues, find_effect


class Kinship(enum.Enum):
    """Why a passing run counts as the same task, the most specific first. The value is how a sentence says it."""

    REPLAY = "of its own"
    EXPERIMENT = "of the same task in its experiment"
    TAG = "with the same task tag"
    REQUEST = "with the same opening request"


class Contrast(NamedTuple):
    """What a comparison with passing runs has shown. Its answer may name no step."""

    answer: Answer
    is_strong: bool = False


def contrast_runs(failed: ObservedRun, passing: Sequence[ObservedRun], kinship: Kinship) -> Contrast:
    """Compare a failed run with one or more passing runs."""
    effects = _find_effects([failed, *passing])
    comparison = CallComparison(failed, passing, effects, Strictness.LENIENT)
    noun = "passing replay" if kinship is Kinship.REPLAY else "passing run"
    writer = ContrastWriter(failed.run, [observed.run for observed in passing], noun, kinship.value)
    if changes := comparison.find_differences(Effect.CHANGES):
        return Contrast(writer.blame(changes), is_strong=True)

    unknown = comparison.find_differences(Effect.UNKNOWN)
    if telling := [difference for difference in unknown if _is_more_than_a_detour(difference, may_change=True)]:
        if _is_ending(telling[0].call):
            return Contrast(writer.blame(telling, "only the way in which the run ended differs"))
        advice = "Set `side_effects` for your tools in the settings, so that Playhead knows which change something."
        return Contrast(writer.blame(telling, "Playhead does not know whether this tool changes anything", advice))

    numbers = _find_wrong_texts(CallComparison(failed, passing, effects, Strictness.NUMBERS))
    if other_numbers := list(filter(_has_another_number, numbers)):
        return Contrast(writer.blame(other_numbers, "only a number in the text differs"))

    wordings = _find_wrong_texts(CallComparison(failed, passing, effects, Strictness.EXACT))
    if agreed_wordings := [wrong for wrong in wordings if len(wrong.runs) > 1]:
        return Contrast(writer.blame(agreed_wordings, "only the text differs"))

    reads = comparison.find_differences(Effect.READS)
    telling = [difference for difference in reads if _is_more_than_a_detour(difference, may_change=False)]
    passing_calls = (call for observed in passing for call in observed.calls if not call.has_failed)
    if telling and all(effects[call.name] is Effect.READS for call in passing_calls):
        return Contrast(writer.blame(telling, "no call of these runs changes anything"))
    if answer := writer.blame_final_response():
        return Contrast(answer)
    return Contrast(writer.blame_nothing([*wordings, *telling, *unknown]))


def _find_wrong_texts(comparison: CallComparison) -> list[WrongArgument]:
    """List the wrong arguments of the calls that may change something."""
    differences = [*comparison.find_differences(Effect.CHANGES), *comparison.find_differences(Effect.UNKNOWN)]
    return [difference for difference in differences if isinstance(difference, WrongArgument)]


def _has_another_number(wrong: WrongArgument) -> bool:
    """Whether a text has one number in place of another. One that only has more or fewer numbers may mean the same."""
    if not wrong.sent or not wrong.expected:
        return False
    sent = find_numbers(" ".join(map(str, wrong.sent.values)))
    expected = find_numbers(" ".join(map(str, wrong.expected.values)))
    return bool(sent - expected and expected - sent)


def _find_effects(runs: Sequence[ObservedRun]) -> dict[str, Effect]:
    clues: dict[str, ToolClues] = {}
    endings: set[str] = set()
    for observed in runs:
        for name, found in observed.clues.items():
            clues[name] = clues.get(name, ToolClues()).completed_by(found)
        endings |= {call.name for call in observed.calls if _is_ending(call)}
    effects = {name: find_effect(name, found) for name, found in clues.items()}
    # Giving up or answering is the result of a mistake more often than the mistake, so any real change comes first.
    return effects | {name: Effect.UNKNOWN for name in endings if clues[name].side_effects is None}


def _is_ending(call: MadeCall) -> bool:
    return call.step.tool is not None and call.step.tool.state in ("answer", "ending")


def _is_more_than_a_detour(difference: Difference, may_change: bool) -> bool:
    """Whether a difference can matter even if its tool only reads. One lookup more or fewer does not."""
    if isinstance(difference, ExtraCall):
        return may_change and difference.is_new_tool
    if isinstance(difference, MissingCall):
        return difference.made == 0
    return True
