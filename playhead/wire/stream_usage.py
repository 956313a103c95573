"""Asks a Chat Completions stream for its usage on the client's behalf, and hides the chunk that this adds."""

from playhead.schemas import jsontext
from playhead.wire.sse import Splitter, parse_event
from playhead.wire.values import obj


def asking_for_usage(body: bytes) -> bytes | None:
    """The request with the option added, or None if it does not stream or already has it."""
    request = obj(jsontext.loads_or_none(body))
    options = obj(request.get("stream_options"))
    if request.get("stream") is not True or options.get("include_usage"):
        return None
    if "stream_options" not in request:  # every other byte stays as it was
        return body.rstrip()[:-1] + b',"stream_options":{"include_usage":true}}'
    return jsontext.dumps(request | {"stream_options": options | {"include_usage": True}})


class UsageHider:
    """A client that never asked for usage may take `choices[0]` of every chunk, and that chunk has none."""

    def __init__(self) -> None:
        self._splitter = Splitter()

    def feed(self, chunk: bytes) -> bytes:
        return b"".join(block for block in self._splitter.feed(chunk) if not _is_only_usage(block))

    def rest(self) -> bytes:
        return self._splitter.rest()


def _is_only_usage(block: bytes) -> bool:
    event = parse_event(block) if b'"prompt_tokens"' in block else None
    chunk = obj(event and jsontext.loads_or_none(event.data))
    return bool(chunk.get("usage")) and not chunk.get("choices") and not chunk.get("error")
