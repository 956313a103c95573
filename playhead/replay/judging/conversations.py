"""A run's conversations, and which of another run's each corresponds to."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from playhead.schemas.apis import converses
from playhead.schemas.jsontext import canonical
from playhead.schemas.runs import Step

Conversation = list[Step]
Pair = tuple[Conversation, Conversation]  # either may be empty


def has_spoken(step: Step) -> bool:
    return converses(step.api) and not step.error and not step.in_flight


def conversations_of(steps: Iterable[Step]) -> list[Conversation]:
    """The turns that a model answered. Where two go on from one, the second starts a conversation of its own."""
    found: list[Conversation] = []
    by_end: dict[str | None, Conversation] = {}
    for step in filter(has_spoken, steps):
        if (conversation := by_end.pop(step.parent, None)) is None:
            found.append(conversation := [])
        conversation.append(step)
        by_end[step.id] = conversation
    return found


def calls_of(conversation: Conversation) -> tuple[tuple[str, ...], ...]:
    """Each turn's tool calls, in a form that is equal whatever their order within the turn."""
    turns = (sorted(canonical([call.name, call.arguments]) for call in step.tool_calls) for step in conversation)
    return tuple(map(tuple, turns))


# What two conversations may have in common, from the most telling down to nothing.
_LIKENESSES: tuple[Callable[[Conversation], Hashable], ...] = (
    lambda one: (one[0].task, one[0].version, calls_of(one), one[-1].text),
    lambda one: (one[0].task, one[0].version, calls_of(one)),
    lambda one: (one[0].task, one[0].version),
    lambda one: (one[0].version, calls_of(one)),
    lambda one: (one[0].task, one[0].module),
    lambda one: one[0].version,
    lambda one: (one[0].module, bool(one[0].spawned_by)),
    lambda one: None,
)


def paired(ours: Sequence[Conversation], theirs: Sequence[Conversation]) -> list[Pair]:
    """The most alike first, and otherwise in their order: parallel conversations may start in any."""
    partners: dict[int, int] = {}
    for likeness in _LIKENESSES:
        free: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for place in sorted(set(range(len(theirs))) - set(partners.values())):
            free[likeness(theirs[place])].append(place)
        for place, conversation in enumerate(ours):
            if place not in partners and (alike := free[likeness(conversation)]):
                partners[place] = alike.popleft()
    pairs = [(one, theirs[partners[place]] if place in partners else []) for place, one in enumerate(ours)]
    return [*pairs, *(([], theirs[place]) for place in sorted(set(range(len(theirs))) - set(partners.values())))]
