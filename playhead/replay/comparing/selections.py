"""Which of a comparison's runs each of its numbers counts."""

from collections.abc import Callable
from typing import NamedTuple

from playhead.replay.comparing.report import FIGURES, Compared, is_controlled, is_judged, shift_in


class Selection(NamedTuple):
    title: str
    has: Callable[[Compared], object]


def _measured(title: str, name: str) -> Selection:
    return Selection(f"Runs whose {title} is known on both sides", lambda one: shift_in(one.trial, FIGURES[name]))


SELECTIONS = {
    "all": Selection("All runs", lambda one: True),
    "same": Selection("Runs with the same calls", lambda one: one.trial.verdict == "same"),
    "answer_changed": Selection(
        "Runs with the same calls and another answer",
        lambda one: one.trial.verdict == "same" and one.trial.answer_changed,
    ),
    "different": Selection("Runs that differ", lambda one: one.trial.verdict == "different"),
    "inconclusive": Selection("Inconclusive runs", lambda one: one.trial.verdict == "inconclusive"),
    "turns": Selection("Runs with a turn that was judged", lambda one: one.trial.turns),
    "side_effects": Selection(
        "Runs with a changed call that has side effects",
        lambda one: any(call.side_effects for call in one.trial.changed_calls),
    ),
    "controlled": Selection("Runs that both models finished", is_controlled),
    "control_same": Selection(
        "Runs in which the recorded model agrees with itself",
        lambda one: is_controlled(one) and one.control and one.control.verdict == "same",
    ),
    "judged": Selection("Runs that the check judged", lambda one: is_judged(one.trial)),
    "passed": Selection("Runs in which the candidate passed", lambda one: is_judged(one.trial) and one.trial.passed),
    "recorded_passed": Selection(
        "Runs that passed as recorded", lambda one: is_judged(one.trial) and one.trial.recorded_passed
    ),
    "unjudged": Selection("Runs that the check did not judge", lambda one: not is_judged(one.trial)),
    "cost_usd": _measured("cost", "cost_usd"),
    "tokens": _measured("count of tokens", "tokens"),
    "latency_ms": _measured("latency", "latency_ms"),
}
