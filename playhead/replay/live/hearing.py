"""Listens to the models' replies as they pass, before they are scrubbed.

Later calls need them: to rebuild a history that a provider would have kept, to tell the new model's signatures from the
recorded one's, and to know which tool an HTTP request belongs to.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from playhead.proxy.source import ResponseStream
from playhead.replay.report import Origin
from playhead.schemas.apis import Api
from playhead.schemas.messages import ToolCallPart
from playhead.wire.replies import read_reply
from playhead.wire.translation.kept import HistoryCache
from playhead.wire.translation.signatures import marks_of

_MOST_CALLS = 200


@dataclass(eq=False)
class _Passing:
    api: Api
    request: bytes
    origin: Origin
    is_swapped: bool
    body: bytearray = field(default_factory=bytearray)
    has_ended: bool = False


class _Tapped:
    def __init__(self, passing: _Passing, answer: ResponseStream) -> None:
        self.status, self.headers = answer.status, answer.headers
        self.usage_added, self.step = answer.usage_added, answer.step
        self._passing = passing
        self._answer = answer

    async def read(self) -> tuple[bytes, bool]:
        chunk, last = await self._answer.read()
        self._passing.body += chunk
        return chunk, last

    def close(self) -> None:
        self._passing.has_ended = True
        self._answer.close()


class ReplyObserver:
    def __init__(self) -> None:
        self.kept = HistoryCache()
        self.own: set[str] = set()  # the marks of what the swapped-in model has said
        self.held: set[str] = set()  # the ids of replies that their live upstream keeps
        self.calls: deque[ToolCallPart] = deque(maxlen=_MOST_CALLS)  # the latest first
        self._passing: list[_Passing] = []

    def tap(
        self, api: Api, request: bytes, origin: Origin, is_swapped: bool = False
    ) -> Callable[[ResponseStream], ResponseStream]:
        return functools.partial(self._tapped, _Passing(api, request, origin, is_swapped))

    def _tapped(self, passing: _Passing, answer: ResponseStream) -> ResponseStream:
        if answer.status != 200:
            return answer
        self._passing.append(passing)
        return _Tapped(passing, answer)

    def catch_up(self) -> None:
        """A client may go on at a stream's terminal event, before the stream has ended here."""
        for passing in list(self._passing):
            reply = read_reply(passing.api, body := bytes(passing.body))
            is_whole = reply.complete and not reply.error
            if is_whole or passing.has_ended:
                self._passing.remove(passing)
            if not is_whole:
                continue
            self.kept.learn(passing.api, passing.request, body)
            self.calls.extendleft(reversed(reply.message.calls))
            if passing.is_swapped:
                self.own |= marks_of(reply.message)
            elif passing.origin == "live" and reply.id:
                self.held.add(reply.id)
