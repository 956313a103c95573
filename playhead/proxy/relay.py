"""The proxy's ASGI app. It admits a call and opens its record; `passage` carries the reply back."""

import asyncio
import logging

from msgspec.structs import replace

from playhead.journal.capture import Capture
from playhead.journal.entries import Entry, Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi, guard
from playhead.proxy.checks import Checks
from playhead.proxy.neighbour import RECORDED_HEADER, Neighbour
from playhead.proxy.passage import Passage, open_record
from playhead.proxy.reported import ReportedCalls
from playhead.proxy.scrubbers import Scrubbers
from playhead.proxy.source import Call, Source
from playhead.proxy.targets import OWN_ROUTES, BadTargetError, Target, parse_target, with_missing_version
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange, Labels, Request, header, new_id, now
from playhead.wire import mcp
from playhead.wire.apis import DIALECTS, api_of
from playhead.wire.errors import error_body
from playhead.wire.stream_usage import asking_for_usage

log = logging.getLogger(__name__)

# Set anew for the upstream's connection. `expect` was answered when the body was read.
_NOT_FORWARDED = ("host", "content-length", "expect")
_OWN_ROUTES = f"a gate's result goes to POST /{OWN_ROUTES}/checks, and a tool's call to POST /{OWN_ROUTES}/tools."


class _RefusedError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message


class _Nowhere:
    def append(self, entry: Entry) -> None:
        pass


class Relay:
    """`run` puts every call into one run. Each call has a Scrubber of its own, unless one is given for all."""

    def __init__(
        self,
        config: Config,
        source: Source,
        sink: Sink,
        run: str | None = None,
        scrubber: Scrubber | None = None,
        announced: Neighbour | None = None,
    ) -> None:
        self._config = config
        self._rules = config.rules
        self._source = source
        self._sink = sink
        self._run = run
        self._scrubbers = Scrubbers(scrubber)
        self._recorded_mark = announced and (RECORDED_HEADER.encode(), announced.secret.encode())
        self._limit = config.proxy.max_body_bytes
        self._checks = Checks(sink, self._scrubbers)
        self.reported = ReportedCalls(config, source, sink, self._scrubbers)
        self.refused = 0
        self._endless: set[asyncio.Task[None]] = set()

    async def drain(self) -> None:
        """Before the proxy stops listening. An MCP client's stream would only use up the time that calls get to end."""
        for task in self._endless:
            task.cancel()
        await self.reported.drain()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        try:
            target = self._admit(scope)
            if target.upstream == OWN_ROUTES:
                await self._take_own(target, asgi.Connection(scope, receive, send))
                return
            body = await self._read(receive)
        except _RefusedError as refusal:
            self.refused += 1
            asked = Request(scope["method"], scope["path"], asgi.decoded(scope["headers"]))
            error = error_body(api_of(asked), refusal.status, refusal.code, refusal.message)
            await asgi.respond(send, refusal.status, error, [(b"x-should-retry", b"false")])
            return
        if body is None:
            return
        headers = asgi.decoded(asgi.end_to_end(scope["headers"]))
        sent = tuple([pair for pair in headers if pair[0] not in _NOT_FORWARDED and not _is_ours(pair[0])])
        sink = _Nowhere() if self._recorded_mark in scope["headers"] else self._sink
        request = Request(scope["method"], target.path, sent, body)
        if not await self._relay(target, request, sink, receive, send):
            await asgi.hang_up(scope, receive)

    async def _take_own(self, target: Target, connection: asgi.Connection) -> None:
        (path, _, query), (scope, receive, send) = target.path.partition("?"), connection
        labels = self._labels(target.labels)
        try:
            match [scope["method"], *path.strip("/").split("/")]:
                case ["POST", "checks"]:
                    await self._checks.take(labels.run, receive, send)
                case ["POST", "tools", step]:
                    if (body := await asgi.read_start(receive, self._limit)) is not None:
                        self.reported.end(step, query, body, connection)
                        await asgi.acknowledge(send)
                case ["POST", "tools"] | ["POST", "mcp", _]:
                    if (body := await self._read(receive)) is not None:
                        server = path.strip("/").partition("/")[2] or None
                        await self.reported.begin(server, labels, body, connection)
                case _:
                    raise _RefusedError(404, "unknown_route", _OWN_ROUTES)
        except PlayheadError as error:
            raise _RefusedError(400, "bad_request", str(error)) from None

    def _admit(self, scope: asgi.Scope) -> Target:
        headers = dict(scope["headers"])
        host, origin = (headers[name].decode("latin-1") if name in headers else None for name in (b"host", b"origin"))
        if origin is None and headers.get(b"sec-fetch-site") == b"cross-site":  # as for an <img>, which has no Origin
            origin = "null"
        if why := guard.refusal(host, origin):
            raise _RefusedError(403, "forbidden", why)
        if b"websocket" in headers.get(b"upgrade", b"").lower():
            raise _RefusedError(426, "websocket_not_supported", "WebSockets are not relayed. Use HTTP.")
        ours = asgi.decoded([pair for pair in headers.items() if pair[0].startswith(b"x-playhead-")])
        try:
            target = parse_target(asgi.text_of(scope["raw_path"]), asgi.text_of(scope["query_string"]), ours)
        except BadTargetError as error:
            raise _RefusedError(400, "bad_request", str(error)) from None
        if target.upstream not in self._config.upstreams and target.upstream != OWN_ROUTES:
            urls = ", ".join(f"http://{host}/{name}" for name in self._config.upstreams)
            advice = f"The base URLs are {urls}. Add another with --upstream NAME=URL."
            raise _RefusedError(404, "unknown_upstream", f"no upstream is named '{target.upstream[:40]}'. {advice}")
        if int(headers.get(b"content-length", 0)) > self._limit and target.upstream != OWN_ROUTES:
            raise self._too_large()
        return target

    async def _read(self, receive: asgi.Receive) -> bytes | None:
        try:
            return await asgi.read_body(receive, self._limit)
        except asgi.TooLargeError:
            raise self._too_large() from None

    def _too_large(self) -> _RefusedError:
        message = (
            f"the request is over the limit of {self._config.proxy.max_body_mb} MB. "
            "Raise max_body_mb under [proxy] in playhead.toml."
        )
        log.warning("refused a call: %s", message)
        return _RefusedError(413, "request_too_large", message)

    async def _relay(
        self, target: Target, request: Request, sink: Sink, receive: asgi.Receive, send: asgi.Send
    ) -> bool:
        """Returns whether the client was sent anything."""
        upstream, api = self._config.upstreams[target.upstream], api_of(request)
        outgoing = replace(request, path=with_missing_version(target.upstream, upstream.url, request.path))
        wants_usage = upstream.stream_usage and api == "openai-chat" and not self._source.is_recording
        asking = (
            asking_for_usage(request.body)
            if wants_usage and header(request.headers, "content-encoding") is None
            else None
        )
        if asking:  # a chunk can be hidden only in a stream that is not compressed
            plain = (
                *(pair for pair in request.headers if pair[0] != "accept-encoding"),
                ("accept-encoding", "identity"),
            )
            outgoing = replace(outgoing, headers=plain, body=asking)
        exchange = Exchange(
            id=new_id(),
            started_at=now(),
            upstream=target.upstream,
            url=upstream.url,
            request=request,
            labels=self._labels(target.labels),
            usage_added=asking is not None,
            replayed=self._source.is_recording,
            prices=self._config.prices,
            rules=self._rules,
        )
        scrubber = self._scrubbers.for_relayed()
        terminal = DIALECTS[api].terminal if api else mcp.terminal_of(request)
        capture = Capture(sink, scrubber, exchange.id, self._limit, terminal)
        await open_record(capture, exchange)
        self._scrubbers.learn(scrubber)
        call = Call(target.upstream, upstream.url, outgoing)
        passage = Passage(capture, receive, send, exchange.usage_added)
        if not api and mcp.is_listening(request) and (task := asyncio.current_task()):
            self._endless.add(task)
            task.add_done_callback(self._endless.discard)
        await passage.carry(self._source, call)
        return passage.began

    def _labels(self, labels: Labels) -> Labels:
        if self._run is None:
            return labels
        return Labels(self._run, labels.module, labels.tags | ({"run": labels.run} if labels.run else {}))


def _is_ours(name: str) -> bool:
    return name.startswith("x-playhead-")
