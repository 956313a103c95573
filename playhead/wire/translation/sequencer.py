"""Puts the deltas of a stream in order, so that one part ends before the next begins.

Chat Completions may alternate between the fragments of two tool calls, and most other APIs cannot. So the first part
is passed on as it arrives, and the parts behind it wait until it is whole.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from playhead.schemas.jsontext import canonical
from playhead.schemas.messages import Message, RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.wire.deltas import CallDelta, Delta, Prose
from playhead.wire.translation.calls import CallRestorer
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import Json, parse_arguments, to_text

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class _ObjectScanner:
    """Follows the text of a call's arguments, to tell whether it is a JSON object and when that object ends."""

    def __init__(self) -> None:
        self.first_character = ""
        self._depth = 0
        self._is_in_string = False
        self._cut_escape = ""

    @property
    def is_object(self) -> bool:
        return self.first_character == "{"

    @property
    def has_ended(self) -> bool:
        return self.is_object and self._depth == 0

    def feed(self, fragment: str) -> None:
        self.first_character = self.first_character or fragment.lstrip()[:1]
        text = self._cut_escape + fragment
        self._cut_escape = ""
        for token in _JSON_STRUCTURE.findall(text):
            if token == "\\":
                self._cut_escape = token
            elif token == '"':
                self._is_in_string = not self._is_in_string
            elif token == "{" and not self._is_in_string:
                self._depth += 1
            elif token == "}" and not self._is_in_string:
                self._depth -= 1


@dataclass(eq=False)
class _ArrivingPart:
    """A part of the response, as far as it has arrived."""

    head: OutputPart
    """The part as the model names it, without its text or arguments."""
    fragments: list[str] = field(default_factory=list)
    scanner: _ObjectScanner = field(default_factory=_ObjectScanner)
    is_whole: bool = False
    opened: OutputPart | None = None
    """The part as the client was told of it. None while it waits."""
    sent_fragments: int = 0
    """How many of the fragments the client has."""

    def build(self) -> OutputPart:
        text = "".join(self.fragments)
        if isinstance(self.head, ToolCallPart):
            return replace(self.head, arguments=parse_arguments(text))
        return replace(self.head, text=text)


class PartSequencer:
    """Takes deltas in any order, and returns the events that `writer` makes of them."""

    def __init__(self, writer: StreamWriter, restorer: CallRestorer) -> None:
        self.written: list[OutputPart] = []
        """The parts that the client has in full."""
        self._writer = writer
        self._restorer = restorer
        self._parts: list[_ArrivingPart] = []
        self._queue: deque[_ArrivingPart] = deque()
        self._calls: dict[Hashable, _ArrivingPart] = {}

    def add(self, delta: Delta) -> list[Json]:
        self._take(delta)
        return list(self._write_ready_parts())

    def contradicts(self, message: Message) -> bool:
        """Whether the client was sent a call that the whole response does not have."""
        sent_calls: Counter[Hashable] = Counter()
        for part in self._list_calls():
            if not part.opened:
                continue
            if "".join(part.fragments[part.sent_fragments :]).strip():  # It went on after it had seemed whole.
                return True
            sent_calls[_identify(part.build())] += 1
        return bool(sent_calls - Counter(map(_identify, message.calls)))

    def finish(self, message: Message, is_wanted: Callable[[Delta], bool]) -> list[Json]:
        """Write the parts that still wait, and whatever the whole response has that no delta brought."""
        missing_calls = self._settle_calls(message)
        for delta in filter(is_wanted, [*self._find_missing_prose(message), *missing_calls]):
            self._take(delta)
        for part in self._queue:
            part.is_whole = True
        return list(self._write_ready_parts())

    def _take(self, delta: Delta) -> None:
        if isinstance(delta, CallDelta):
            self._take_call_delta(delta)
        elif isinstance(delta, ToolCallPart):
            call = self._begin_part(ToolCallPart(delta.id, delta.name, ""))
            call.fragments.append(to_text(delta.arguments))
            call.is_whole = True
        elif delta.text:
            self._take_prose(delta)

    def _take_prose(self, delta: Prose) -> None:
        kind = type(delta)
        if not self._queue or not isinstance(self._queue[-1].head, kind):
            self._begin_part(kind(""))
        self._queue[-1].fragments.append(delta.text)

    def _take_call_delta(self, delta: CallDelta) -> None:
        if delta.key not in self._calls:
            self._calls[delta.key] = self._begin_part(ToolCallPart(None, "", ""))
        call = self._calls[delta.key]
        assert isinstance(call.head, ToolCallPart)
        call.head = replace(call.head, id=call.head.id or delta.id, name=delta.name or call.head.name)
        call.is_whole = call.is_whole or delta.is_last
        if delta.arguments:
            call.fragments.append(delta.arguments)
            call.scanner.feed(delta.arguments)

    def _begin_part(self, head: OutputPart) -> _ArrivingPart:
        part = _ArrivingPart(head)
        self._parts.append(part)
        self._queue.append(part)
        return part

    def _list_calls(self) -> list[_ArrivingPart]:
        return [part for part in self._parts if isinstance(part.head, ToolCallPart)]

    def _settle_calls(self, message: Message) -> list[ToolCallPart]:
        """Forget the waiting calls that the whole response does not have, and return its calls that are still new."""
        expected = Counter(map(_identify, message.calls))
        forgotten = set()
        for part in self._list_calls():
            identity = _identify(part.build())
            if expected[identity] > 0:
                expected[identity] -= 1
            elif not part.opened:
                forgotten.add(part)
        self._queue = deque(part for part in self._queue if part not in forgotten)

        missing = []
        for call in reversed(message.calls):
            identity = _identify(call)
            if expected[identity] > 0:
                expected[identity] -= 1
                missing.append(call)
        return missing[::-1]

    def _find_missing_prose(self, message: Message) -> Iterator[Prose]:
        for kind in (ThinkingPart, TextPart, RefusalPart):
            whole = "".join(part.text for part in message.parts if isinstance(part, kind))
            arrived = "".join("".join(part.fragments) for part in self._parts if isinstance(part.head, kind))
            if whole.startswith(arrived):
                yield kind(whole.removeprefix(arrived))

    def _write_ready_parts(self) -> Iterator[Json]:
        while self._queue:
            part = self._queue[0]
            has_ended = part.is_whole or self._is_overtaken(part)
            if not part.opened and has_ended:
                yield from self._write_whole(part)
            elif part.opened or self._can_open(part):
                yield from self._write_fragments(part, has_ended)
            if not has_ended:
                return
            self._queue.popleft()

    def _is_overtaken(self, part: _ArrivingPart) -> bool:
        """Whether another part has begun, and this one needs nothing more."""
        if len(self._queue) < 2:
            return False
        if isinstance(part.head, ToolCallPart):
            return bool(part.head.name) and part.scanner.has_ended
        return True

    def _can_open(self, part: _ArrivingPart) -> bool:
        """Whether a part can be sent in fragments. A call's name is final only once its arguments have begun."""
        if not isinstance(part.head, ToolCallPart):
            return True
        return bool(part.head.name) and part.scanner.is_object and not self._restorer.takes_text(part.head.name)

    def _write_whole(self, part: _ArrivingPart) -> Iterator[Json]:
        part.opened = self._restore(part.build())
        part.sent_fragments = len(part.fragments)
        yield from self._writer.write_part(len(self.written), part.opened)
        self.written.append(part.opened)

    def _write_fragments(self, part: _ArrivingPart, has_ended: bool) -> Iterator[Json]:
        index = len(self.written)
        if not part.opened:
            part.opened = self._restore(part.head)
            yield from self._writer.open_part(index, part.opened)
        if text := "".join(part.fragments[part.sent_fragments :]):
            part.sent_fragments = len(part.fragments)
            yield from self._writer.write_fragment(index, part.opened, text)
        if not has_ended:
            return
        whole = part.build()
        if isinstance(whole, ToolCallPart):
            whole = replace(part.opened, arguments=whole.arguments)
        yield from self._writer.close_part(index, whole)
        self.written.append(whole)

    def _restore(self, part: OutputPart) -> OutputPart:
        if isinstance(part, ToolCallPart):
            return self._restorer.restore(part)
        return part


def _identify(call: OutputPart) -> Hashable:
    assert isinstance(call, ToolCallPart)
    return call.name, canonical(call.arguments)
