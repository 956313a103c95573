"""Whether a variant's switch changed anything that the models were asked."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from playhead.analysis.paired import Differences
from playhead.replay.experiments.traffic import TrialUsage

Sameness = Literal["equal", "equal_until_chance", "alike"]

_NOTICEABLE = 0.01  # of the requests' size


def sameness_of(pairs: Sequence[tuple[TrialUsage, TrialUsage]]) -> Sameness | None:
    """None if the variant shows in its requests.

    A model that answers one request in two ways makes all later requests differ, with no switch at all, and so does a
    prompt with something new in it each time. What then shows a switch is another module, prompt, tool or model, or
    requests of another size.
    """
    if not any(one.calls for pair in pairs for one in pair):
        return None
    unequal = [(one, other) for one, other in pairs if _requests(one) != _requests(other)]
    if not unequal:
        return "equal"
    ours, theirs = ({setup for pair in pairs for setup in pair[side].setups} for side in (0, 1))
    low, high = Differences.of([other.size - one.size for one, other in pairs]).in_amount(0)
    if ours != theirs or max(low, -high) > _NOTICEABLE * fmean(one.size for one, _ in pairs):
        return None
    return "equal_until_chance" if all(_parted_by_chance(*pair) for pair in unequal) else "alike"


def _requests(traffic: TrialUsage) -> list[str]:
    return [request for request, _ in traffic.calls]


def _parted_by_chance(one: TrialUsage, other: TrialUsage) -> bool:
    shared = {*_requests(one)} & {*_requests(other)}
    return any(request in shared for request, _ in {*one.calls} ^ {*other.calls})
