"""The proxy's own routes under `/_playhead/`, where an agent reports events and calls that the proxy cannot see.

| route                        | reports                                                   |
|------------------------------|-----------------------------------------------------------|
| `POST checks`                | the result of a gate                                      |
| `POST handoffs`              | that the run needs a person                               |
| `POST scores`                | a score for the run, such as its user's rating            |
| `POST hooks`                 | in a replay, that a function has a hook                   |
| `POST tools`, `POST mcp/NAME`| that a hooked function or a stdio server is to be called  |
| `POST tools/STEP`            | how that call went                                        |
| `POST traces`, `/v1/traces`  | OpenTelemetry spans (see `traces`)                        |

A tool's caller asks before it runs the tool. It gets either a recorded outcome, or permission to run the tool.
"""

import asyncio
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import parse_qsl

from msgspec.structs import replace

from playhead.journal import credentials
from playhead.journal.capture import Capture, close_stdio_call, stdio_request
from playhead.journal.entries import INTERRUPTED, EventEntry, Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.addressing import OWN_PATH_SEGMENT, RequestTarget
from playhead.proxy.admission import RefusedError, read_limited_body
from playhead.proxy.forwarder import ResponseForwarder, finish_in_thread, start_capture
from playhead.proxy.settings import ScrubberFactory, Settings
from playhead.proxy.traces import TraceReceiver
from playhead.proxy.transports.base import PreparedCall, ResponseStream, Transport, UpstreamRequest
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.callers import OWNER
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import (
    MAX_NAME_LENGTH,
    MAX_NOTE_LENGTH,
    MAX_POST_BYTES,
    Checked,
    HandedOff,
    HookedOutcome,
    HookRequest,
    NewScore,
    RestoreFailure,
    Scored,
    parse_posted_body,
    sign_event,
)
from playhead.schemas.exchange import (
    HOOK,
    MAX_ID_LENGTH,
    Exchange,
    Fault,
    Headers,
    Labels,
    Request,
    get_header,
    new_id,
    now,
)
from playhead.schemas.settings import upstream_name_problem
from playhead.wire import mcp
from playhead.wire.providers.registry import get_provider
from playhead.wire.values import as_dict, as_list, as_str

HandoffCallback = Callable[[str, str, datetime], None]
"""Takes the run, the reason and the time of a handoff."""

_PostedEvent = Checked | HandedOff | NewScore

_JSON_HEADERS = (("content-type", "application/json"),)
_RECORDED_HOOK_HEADERS = (own_headers.WITHIN, own_headers.THREAD, own_headers.HOOK_AGE)
_EXIT_CODE = re.compile(r"[0-9]{1,10}")
_OUTCOME_TIMEOUT_SECONDS = 3600
_CALLER_LEFT = Fault("abandoned", "the call was cancelled, or its process ended, before it had returned")
_NO_OUTCOME = Fault("abandoned", "no outcome was reported within an hour")
_HOW_TO_NAME_A_RUN = "Send the header x-playhead-run, or as `step` the x-playhead-step of a response."
_UNKNOWN_ROUTE = (
    f"POST /{OWN_PATH_SEGMENT}/checks takes a gate's result, …/scores a score, …/tools a tool's call, "
    "and …/handoffs a handoff."
)


@dataclass
class _RunningTool:
    """A tool call that its caller is running, and whose outcome has not been reported yet."""

    capture: Capture
    scrubber: Scrubber
    project: str
    is_hooked: bool
    is_listening: bool
    stop_waiting: Callable[[], None] = lambda: None


class AgentRoutes:
    """Serves the routes under `/_playhead/`."""

    def __init__(
        self,
        transport: Transport,
        sink: Sink,
        scrubbers: ScrubberFactory,
        is_replay: bool,
        on_handoff: HandoffCallback | None,
    ) -> None:
        self.hook_names: set[str] = set()
        """The hooks that a replayed command has announced."""
        self.restore_failures: list[str] = []
        """What hooks have reported when they could not use a result from the tape."""
        self._transport = transport
        self._sink = sink
        self._scrubbers = scrubbers
        self._is_replay = is_replay
        self._on_handoff = on_handoff
        self._running: dict[str, _RunningTool] = {}
        self._traces = TraceReceiver(sink, scrubbers, is_replay)

    async def handle(self, target: RequestTarget, connection: asgi.AsgiConnection, settings: Settings) -> None:
        """Answer one request. Raises `RefusedError`."""
        path, _, query = target.path.partition("?")
        try:
            match [connection.scope["method"], *path.strip("/").split("/")]:
                case ["POST", "checks"]:
                    await self._post_event(Checked, target.labels, connection)
                case ["POST", "handoffs"]:
                    await self._post_event(HandedOff, target.labels, connection)
                case ["POST", "scores"]:
                    await self._post_event(NewScore, target.labels, connection)
                case ["POST", "hooks"] if self._is_replay:
                    await self._announce_hook(connection, settings)
                case ["POST", "tools"]:
                    await self._begin_tool_call(None, target.labels, connection, settings)
                case ["POST", "mcp", server]:
                    await self._begin_tool_call(server, target.labels, connection, settings)
                case ["POST", "tools", step]:
                    await self._end_tool_call(step, target.labels.project, dict(parse_qsl(query)), connection, settings)
                case [_, "traces"]:
                    await self._traces.receive(target.labels, connection, settings)
                case _:
                    raise RefusedError(404, "unknown_route", _UNKNOWN_ROUTE)
        except PlayheadError as error:
            raise RefusedError(400, "bad_request", str(error)) from None

    async def drain(self) -> None:
        """Wait for the tools that are running now. Their outcomes come on new connections."""
        for step, tool in list(self._running.items()):
            if tool.is_listening:
                self._abandon(step, INTERRUPTED)
        steps = set(self._running)
        while not steps.isdisjoint(self._running):
            await asyncio.sleep(0.02)

    async def _post_event(
        self, event_type: type[_PostedEvent], labels: Labels, connection: asgi.AsgiConnection
    ) -> None:
        try:
            body = await asgi.read_body(connection.receive, MAX_POST_BYTES)
            if body is None:
                return
            event = self._scrub_event(parse_posted_body(body, event_type), labels.project)
            self._record_event(event, labels)
        except asgi.TooLargeError:
            await _send_error(connection, 413, "request_too_large", "an event may have 1 MB. Shorten its text.")
        except PlayheadError as error:
            await _send_error(connection, 400, "bad_request", str(error))
        else:
            await asgi.send_no_content(connection.send)

    def _scrub_event(self, event: _PostedEvent, project: str) -> Checked | HandedOff | Scored:
        # Text is scrubbed before it is shortened, so that no key is cut in two.
        scrubber = self._scrubbers.for_reported_call(project)
        step = event.step
        if step:
            step = scrubber.scrub_text(step)[:MAX_ID_LENGTH]
        if isinstance(event, HandedOff):
            return HandedOff(_shorten_note(scrubber.scrub_text(event.reason, is_error=True)), step)
        name = scrubber.scrub_text(event.name)[:MAX_NAME_LENGTH]
        if isinstance(event, NewScore):
            note = scrubber.scrub_text(event.note)[:MAX_NOTE_LENGTH]
            return replace(event.as_scored(), name=name, note=note, step=step)
        evidence = _shorten_note(scrubber.scrub_text(event.evidence, is_error=True))
        return Checked(name, event.ok, evidence, step)

    def _record_event(self, event: Checked | HandedOff | Scored, labels: Labels) -> None:
        run = labels.run
        if isinstance(event, HandedOff | Scored) and not run and not event.step:
            raise PlayheadError(f"a {event.KIND} needs its run. {_HOW_TO_NAME_A_RUN}")
        time = now()
        recorded = event.as_event(run, time, new_id())
        if isinstance(event, Scored):
            recorded = sign_event(recorded, labels.key or OWNER.name)
        self._sink.append(EventEntry(recorded, project=labels.project))
        if isinstance(event, HandedOff) and run and self._on_handoff:
            self._on_handoff(run, event.reason, time)

    async def _announce_hook(self, connection: asgi.AsgiConnection, settings: Settings) -> None:
        body = await read_limited_body(connection.receive, settings.config)
        if body is not None:
            self.hook_names.add(parse_posted_body(body, HookRequest).name)
            await asgi.send_no_content(connection.send)

    async def _begin_tool_call(
        self, server: str | None, labels: Labels, connection: asgi.AsgiConnection, settings: Settings
    ) -> None:
        """Journal a tool call, and answer it or let it run. `server` names a stdio server, and is None for a hook."""
        body = await read_limited_body(connection.receive, settings.config)
        if body is None:
            return
        headers = asgi.decode_headers(connection.scope["headers"])
        request = _tool_request(server, headers, body)
        scrubber = self._scrubbers.for_reported_call(labels.project)
        scrubber.learn(_listed_secrets(headers))
        call = await self._transport.prepare(self._new_call(server or OWN_PATH_SEGMENT, request, labels, settings))

        delay_headers = []
        if call.delay_ms and server is None:
            # The hook does the waiting itself, so that its agent's timeout can cut the wait short.
            delay_headers.append((own_headers.DELAY.encode(), b"%d" % call.delay_ms))
            call = replace(call, delay_ms=0)
        capture = await start_capture(call, scrubber)
        self._scrubbers.remember_tool_secrets(scrubber, labels.project)

        if call.responder:
            call = replace(call, wrap_response=functools.partial(_add_headers, delay_headers))
            forwarder = ResponseForwarder(call, self._transport, capture, connection.receive, connection.send)
            await forwarder.forward()
            if not forwarder.has_responded:
                await asgi.drop_connection(connection)
            return

        await asyncio.sleep(call.delay_ms / 1000)
        is_listening = server is not None and mcp.LISTEN.encode() in body[:1000]
        tool = _RunningTool(capture, scrubber, labels.project, is_hooked=server is None, is_listening=is_listening)
        self._running[capture.id] = tool
        permission = [(asgi.STEP_HEADER, capture.id.encode()), (own_headers.LIVE.encode(), b"1"), *delay_headers]
        if get_header(headers, own_headers.HOLD):
            await self._permit_and_hold(tool, connection, permission)
        else:
            await self._permit(tool, connection, permission)

    def _new_call(self, upstream: str, request: Request, labels: Labels, settings: Settings) -> PreparedCall:
        exchange = Exchange(
            id=new_id(),
            started_at=now(),
            upstream=upstream,
            url="",
            request=request,
            labels=labels,
            prices=settings.config.prices,
            rules=settings.rules,
        )
        return PreparedCall(exchange, UpstreamRequest(upstream, "", request), None, settings, self._sink)

    async def _permit(self, tool: _RunningTool, connection: asgi.AsgiConnection, headers: asgi.RawHeaders) -> None:
        """Let the caller run the tool, and wait up to an hour for the outcome."""
        step = tool.capture.id
        timer = asyncio.get_running_loop().call_later(_OUTCOME_TIMEOUT_SECONDS, self._abandon, step, _NO_OUTCOME)
        tool.stop_waiting = timer.cancel
        await asgi.send_json(connection.send, 202, jsontext.dumps({"step": step}), headers)

    async def _permit_and_hold(
        self, tool: _RunningTool, connection: asgi.AsgiConnection, headers: asgi.RawHeaders
    ) -> None:
        """Let the caller run the tool, and keep the connection open to notice at once if the caller's process dies."""
        step = tool.capture.id
        has_ended = asyncio.Event()
        tool.stop_waiting = has_ended.set
        disconnect = asyncio.ensure_future(connection.receive())
        disconnect.add_done_callback(lambda _: self._abandon(step, _CALLER_LEFT))
        try:
            await connection.send({"type": "http.response.start", "status": 202, "headers": headers})
            await has_ended.wait()
            await connection.send({"type": "http.response.body", "body": jsontext.dumps({"step": step})})
        except asyncio.CancelledError:
            self._abandon(step, INTERRUPTED)
        finally:
            disconnect.cancel()

    def _abandon(self, step: str, fault: Fault) -> None:
        """Record that a running tool will report no outcome."""
        tool = self._running.pop(step, None)
        if tool:
            tool.capture.start(200, ())
            tool.capture.close(fault)
            tool.stop_waiting()

    async def _end_tool_call(
        self, step: str, project: str, query: dict[str, str], connection: asgi.AsgiConnection, settings: Settings
    ) -> None:
        """Record a tool's outcome. An outcome over the size limit is truncated.

        Another project's step gets the same answer as a step that does not exist.
        """
        max_bytes = settings.config.proxy.max_body_bytes
        body = await asgi.read_body_start(connection.receive, max_bytes)
        if body is None:
            return
        tool = self._running.get(step)
        if tool and tool.project == project:
            tool.scrubber.learn(_listed_secrets(asgi.decode_headers(connection.scope["headers"])))
            await self._record_outcome(tool, query, body, is_whole=len(body) <= max_bytes)
        elif self._is_replay:
            problem = parse_posted_body(body, RestoreFailure).unusable[:1000]
            self.restore_failures.append(self._scrubbers.for_reported_call(project).scrub_text(problem))
        else:
            raise PlayheadError(f"step '{step[:40]}' waits for no outcome: it has one, or began before the proxy did.")
        await asgi.send_no_content(connection.send)

    async def _record_outcome(self, tool: _RunningTool, query: dict[str, str], body: bytes, is_whole: bool) -> None:
        has_left = "left" in query
        if tool.is_hooked and has_left:
            self._abandon(tool.capture.id, _CALLER_LEFT)
            return

        write: Callable[[], None]
        if tool.is_hooked:
            duration_ms = _check_hooked_outcome(body, tool.scrubber).duration_ms if is_whole else None
            tool.capture.start(200, _JSON_HEADERS)
            tool.capture.feed(body, last=True)
            write = functools.partial(tool.capture.close, latency_ms=duration_ms)
        else:
            write = functools.partial(close_stdio_call, tool.capture, body, has_left, _exit_code(query))

        del self._running[tool.capture.id]
        try:
            if tool.capture.is_slow:
                await finish_in_thread(write)
            else:
                write()
        finally:
            self._scrubbers.remember_tool_secrets(tool.scrubber, tool.project)
            tool.stop_waiting()


def _tool_request(server: str | None, headers: Headers, body: bytes) -> Request:
    """Build the request that is recorded for a reported call. Raises `PlayheadError` if the report is not valid."""
    if server is None:
        parse_posted_body(body, HookRequest)
        recorded = [(name, value) for name, value in dict(headers).items() if name in _RECORDED_HOOK_HEADERS]
        return Request(HOOK, "", (*_JSON_HEADERS, *recorded), body)
    problem = upstream_name_problem(server)
    if problem:
        raise PlayheadError(f"the MCP server's name cannot be used: {problem}.")
    return stdio_request(get_header(headers, mcp.SESSION_HEADER) or "", body)


def _check_hooked_outcome(body: bytes, scrubber: Scrubber) -> HookedOutcome:
    """Parse what a hook has reported, and teach the scrubber the secrets in it."""
    outcome = parse_posted_body(body, HookedOutcome)
    if outcome.error:
        # An HTTP client's exception quotes its URL.
        scrubber.learn_from_urls(f"{outcome.error.message} {outcome.error.traceback}")
    elif "result" not in as_dict(jsontext.loads_or_none(body)):
        raise PlayheadError("the outcome has neither a result nor an error. Send one of them.")
    scrubber.learn(credentials.secrets_in_values([outcome.result, outcome.restore]))
    return outcome


def _exit_code(query: dict[str, str]) -> int | None:
    """Return the exit code of a stdio server that ended before it had answered."""
    if _EXIT_CODE.fullmatch(query.get("exit", "")):
        return int(query["exit"])
    return None


def _listed_secrets(headers: Headers) -> list[str]:
    """Return the secrets that the caller has found in its own environment."""
    listed = get_header(headers, own_headers.SECRETS) or ""
    return [as_str(secret) for secret in as_list(jsontext.loads_or_none(listed))]


def _shorten_note(note: str) -> str:
    if len(note) <= MAX_NOTE_LENGTH:
        return note
    half = MAX_NOTE_LENGTH // 2
    return f"{note[:half]}\n…\n{note[-half:]}"


def _add_headers(headers: asgi.RawHeaders, response: ResponseStream) -> ResponseStream:
    response.headers = [*headers, *response.headers]
    return response


async def _send_error(connection: asgi.AsgiConnection, status: int, code: str, message: str) -> None:
    await asgi.send_json(connection.send, status, get_provider(None).error_body(status, code, message))
