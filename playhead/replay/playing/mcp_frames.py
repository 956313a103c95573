"""A recorded MCP reply, cut into its frames and addressed to a new request."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from playhead.schemas import jsontext
from playhead.wire import mcp
from playhead.wire.sse import Splitter, is_sse
from playhead.wire.values import Json, obj

_IDLE_QUESTIONS = ("ping", "roots/list")  # the answers matter only to a server that runs


class McpFrame(NamedTuple):
    """An event of a stream, a line, or a whole JSON body."""

    raw: bytes
    messages: list[Json]

    def with_messages(self, messages: list[Json]) -> "McpFrame":
        if messages == self.messages:
            return self
        if not messages:
            return McpFrame(b"", [])
        document = jsontext.dumps(messages if len(messages) > 1 or self.raw.lstrip()[:1] == b"[" else messages[0])
        if not is_sse(self.raw):
            return McpFrame(document + b"\n" * self.raw.endswith(b"\n"), messages)
        fields = [line for line in self.raw.splitlines() if line and not line.startswith(b"data")]
        return McpFrame(b"\n".join([*fields, b"data: " + document]) + b"\n\n", messages)


def frames_of(body: bytes, is_stdio: bool) -> list[McpFrame]:
    if is_stdio:
        parts = [line + b"\n" for line in body.removesuffix(b"\n").split(b"\n")]
    else:
        splitter = Splitter()
        parts = [*splitter.feed(body), splitter.rest()] if is_sse(body) else [body]
    return [McpFrame(part, mcp.messages_in(part)) for part in parts if part.strip()]


class RpcIdMap:
    """The ids and progress tokens of a recorded request, and those that the client has chosen now."""

    def __init__(self, recorded: mcp.Rpc, asked: mcp.Rpc) -> None:
        pairs = list(zip(*(filter(mcp.is_request, rpc.messages) for rpc in (recorded, asked)), strict=False))
        self._ids = [(old["id"], new["id"]) for old, new in pairs]
        self._tokens = [(mcp.progress_token(old), mcp.progress_token(new)) for old, new in pairs]

    def applied(self, frame: McpFrame) -> McpFrame:
        return frame.with_messages([new for old in frame.messages for new in self._readdressed(old)])

    def _readdressed(self, message: Json) -> Iterator[Json]:
        """Nothing, for what this client has not asked to hear."""
        part = "result" if "result" in message else "params"
        if mcp.SUBSCRIPTION_ID in (meta := mcp.subscription_of(message)):
            meta = meta | {mcp.SUBSCRIPTION_ID: _new(self._ids, meta[mcp.SUBSCRIPTION_ID])}
            message = message | {part: obj(message.get(part)) | {"_meta": meta}}
        if mcp.is_response(message):
            if (id := _new(self._ids, message.get("id"))) is not None:
                yield message | {"id": id}
            elif message.get("id") is None or len(self._ids) == 1:  # an error of the transport names no request
                yield message
        elif mcp.is_request(message):
            yield from [message] * (message["method"] not in _IDLE_QUESTIONS)
        elif (token := mcp.progress_token(message)) is None:
            yield message
        elif (token := _new(self._tokens, token)) is not None:
            yield message | {"params": message["params"] | {"progressToken": token}}


def _new(pairs: list[tuple[Any, Any]], value: Any) -> Any:
    return next((new for old, new in pairs if old == value), None)
