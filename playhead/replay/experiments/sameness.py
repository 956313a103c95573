"""Whether a variant's switch changed anything that the models were asked."""

from collections.abc import Sequence
from typing import Literal

from playhead.replay.experiments.traffic import Traffic

Sameness = Literal["equal", "equal_until_chance"]


def sameness_of(pairs: Sequence[tuple[Traffic, Traffic]]) -> Sameness | None:
    """None if the variant shows in its requests.

    A model that answers one request in two ways makes all later requests differ, with no switch at all. Such a pair
    proves nothing, so then the modules, prompts, tools and models of all pairs decide.
    """
    if not any(one.calls for pair in pairs for one in pair):
        return None
    unequal = [(one, other) for one, other in pairs if _requests(one) != _requests(other)]
    if not unequal:
        return "equal"
    ours, theirs = ({setup for pair in pairs for setup in pair[side].setups} for side in (0, 1))
    return "equal_until_chance" if ours == theirs and all(_parted_by_chance(*pair) for pair in unequal) else None


def _requests(traffic: Traffic) -> list[str]:
    return [request for request, _ in traffic.calls]


def _parted_by_chance(one: Traffic, other: Traffic) -> bool:
    shared = {*_requests(one)} & {*_requests(other)}
    return any(request in shared for request, _ in {*one.calls} ^ {*other.calls})
