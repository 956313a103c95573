"""Says what a request has lost of the history that its parent was sent."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from playhead.analysis.signatures import without_counters
from playhead.analysis.wording import call_text, clipped, counted
from playhead.schemas.messages import MediaPart, Message, ToolCallPart, ToolResultPart, squeezed
from playhead.schemas.readings import StepFinding
from playhead.schemas.runs import Class

_MOST_LISTED = 10


class _Item(NamedTuple):
    digest: bytes
    message: Message
    action: ToolCallPart | ToolResultPart | MediaPart | None  # None for the message's words

    @property
    def is_the_users(self) -> bool:
        return self.message.role == "user" and not self.action

    def __str__(self) -> str:
        match self.action:
            case ToolCallPart():
                return f"call: {call_text(self.action.name, self.action.arguments)}"
            case ToolResultPart():
                return f"result: {clipped(self.action.text, 200)}"
            case MediaPart():
                return f"attachment: {self.action.media_type}"
        return f"{self.message.role}: {clipped(self.message.text, 200)}"


def dropped_note(before: Sequence[Message], now: Sequence[Message], news: int, same_api: bool) -> StepFinding | None:
    """`news` counts the messages at the end of `now` that are new in their own right.

    Losing a user's words with nothing in their place is an error. Trimming and summing up is a choice, so it is advice.
    """
    if summed_up := next((message.compactions for message in reversed(now) if message.compactions), None):
        start = next((at for at, message in enumerate(before) if message.compactions == summed_up), len(before))
        before = before[start:]  # the provider's summary stands for the rest
    old, new = list(_items(before)), list(_items(now))
    if _ends_in_a_reminder(old, new):
        old.pop()
    lost = [item for item in _missing(old, new) if same_api or item.is_the_users]  # translation respells the rest
    words = squeezed("".join(message.text for message in now)) if lost else b""
    lost = [
        item
        for place, item in enumerate(lost)
        if item.action or place >= _MOST_LISTED or squeezed(item.message.text) not in words  # merged into another
    ]
    if not lost:
        return None
    put_in = _missing(list(_items(now[: len(now) - news])), list(_items(before)))
    is_summed_up = _system(before) != _system(now) or any(not item.action for item in put_in)
    users = [item for item in lost if item.is_the_users]
    verb = "rewritten" if put_in else "dropped"
    first = (users or lost)[0]
    message = f"{counted(len(lost), 'earlier message')} {'was' if len(lost) == 1 else 'were'} {verb}"
    evidence = [f"- {item}" for item in lost[:_MOST_LISTED]] + [f"+ {item}" for item in put_in[:_MOST_LISTED]]
    class_: Class = "strategy" if users and not is_summed_up else "advice"
    said = f"{message}{', among them' * (len(lost) > 1)} ({clipped(str(first), 100)})"
    return StepFinding("history_dropped", class_, said, "\n".join(evidence), f"{verb} {str(first).partition(':')[0]}")


def _ends_in_a_reminder(old: list[_Item], new: list[_Item]) -> bool:
    """Some agents put a note behind their latest message, and move it on with every turn."""
    if len(old) < 2 or not old[-1].is_the_users or old[-2].message.role == "assistant":
        return False
    moved = (
        new
        and new[-1].is_the_users
        and without_counters(new[-1].message.text) == without_counters(old[-1].message.text)
    )
    return bool(moved) or isinstance(old[-2].action, ToolResultPart)


def _items(messages: Sequence[Message]) -> Iterator[_Item]:
    for message in messages:
        if message.role != "system":
            gist = message.gist
            yield from (_Item(key, message, action) for key, action in zip(gist.actions, message.actions, strict=True))
            if gist.words:
                yield _Item(gist.words, message, None)


def _missing(items: list[_Item], among: list[_Item]) -> list[_Item]:
    """Of equal items the latest are taken to be the ones that stayed."""
    left, missing = Counter(item.digest for item in among), []
    for item in reversed(items):
        left[item.digest] -= 1
        if left[item.digest] < 0:
            missing.append(item)
    return missing[::-1]


def _system(messages: Sequence[Message]) -> int:
    """Only its length: a summary put there makes it longer, and a clock in it does not."""
    return sum(len(message.text) for message in messages if message.role == "system") // 50
