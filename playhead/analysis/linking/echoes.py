"""Finds an earlier step's reply in a request that does not repeat it word for word, and so what is new since."""

from msgspec import Struct

from playhead.analysis.digests import named
from playhead.analysis.linking.endings import LastMessage, LinkRecord
from playhead.analysis.linking.history import HistoryDigest, HistoryTurn, echo_of
from playhead.schemas.messages import Message, TextPart, squeezed
from playhead.wire.dialect import Prompt

_SHORTEST_MARK = 12  # a shorter reply, such as "Yes", may stand in any text
_REPORTS = ("Observation:", "Error:", "Call id:")


class NewContent(Struct, frozen=True):
    """What a request has that its parent had not."""

    echo: tuple[Message, ...]  # the parent's reply, as it came back
    messages: tuple[Message, ...]  # all that follows
    intact: bool  # what comes before is the parent's history


def last_message(prompt: Prompt, trace: HistoryDigest) -> LastMessage | None:
    text = _last_text(prompt).rstrip()
    return LastMessage(trace.stem, len(text), named(text)) if text else None


def _last_text(prompt: Prompt) -> str:
    return prompt.messages[-1].text if prompt.messages and prompt.messages[-1].role == "user" else ""


def may_have_grown(prompt: Prompt) -> bool:
    return len(_last_text(prompt)) > _SHORTEST_MARK


def quotes(words: bytes, ending: LinkRecord) -> bool:
    return any(len(mark) >= _SHORTEST_MARK and mark in words for mark in ending.marks)


def resembles(words: bytes, ending: LinkRecord) -> bool:
    """Whether these words could be the step's reply: cut, added to, or with its calls written out as prose."""
    if quotes(words, ending) or any(map(words.startswith, ending.marks)):
        return True
    return any(call.name and squeezed(call.name) in words for call in ending.calls)


def added_text(prompt: Prompt, trace: HistoryDigest, ending: LinkRecord) -> str | None:
    """What the request adds to the step's last message, if it tells there what came of that step."""
    last, text = ending.last, _last_text(prompt)
    if not last or last.stem != trace.stem or len(text) <= last.length or named(text[: last.length]) != last.digest:
        return None
    added = text[last.length :].strip()
    return added if added.startswith(_REPORTS) or quotes(squeezed(added), ending) else None


def news_in(prompt: Prompt, trace: HistoryDigest, parent: LinkRecord | None) -> NewContent:
    if parent and (added := added_text(prompt, trace, parent)):
        return NewContent((), (Message("user", (TextPart(added),)),), intact=True)
    if parent and any(key in parent.keys for key in trace.states):
        return NewContent((), prompt.messages, intact=True)
    for turn in trace.turns if parent else ():
        if parent and turn.before == parent.settled:
            return _after(prompt, turn, intact=True)
    replies = trace.turns[bool(trace.prefill) :]
    return _after(prompt, replies[0], intact=False) if replies else NewContent((), prompt.messages, intact=False)


def _after(prompt: Prompt, turn: HistoryTurn, intact: bool) -> NewContent:
    return NewContent(tuple(echo_of(prompt, turn)), prompt.messages[turn.end :], intact)
