"""Carries one reply to the client as it arrives, and into the journal just ahead of its end."""

import asyncio

from playhead.journal.capture import Capture
from playhead.journal.entries import INTERRUPTED
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.source import Answer, Call, CutError, Source, UnreachableError
from playhead.schemas.exchange import Exchange, Fault, header
from playhead.wire.stream_usage import UsageHider
from playhead.wire.tools import error_for

_WORTH_A_THREAD = 2**20


async def open_record(capture: Capture, exchange: Exchange) -> None:
    """Other calls' tokens must not wait while a large request is decoded and scrubbed."""
    request = exchange.request
    if len(request.body) > _WORTH_A_THREAD or header(request.headers, "content-encoding") is not None:
        await asyncio.to_thread(capture.open, exchange)
    else:
        capture.open(exchange)


class Passage:
    def __init__(self, capture: Capture, receive: asgi.Receive, send: asgi.Send, hide_usage: bool) -> None:
        self._capture = capture
        self._receive = receive
        self._send = send
        self._hide_usage = hide_usage
        self._client_left = False
        self.began = False

    async def carry(self, source: Source, call: Call) -> None:
        """A reply that breaks is left unfinished, which makes the server drop the connection as the upstream did."""
        task = asyncio.current_task()
        assert task

        def stop(_: object) -> None:
            self._client_left = True
            task.cancel()

        watcher = asyncio.ensure_future(self._receive())  # with the body read, all that can come is a disconnect
        watcher.add_done_callback(stop)
        fault = INTERRUPTED
        try:
            answer = await source.answer(call)
            try:
                await self._pass_on(answer, call.request.method)
            finally:
                answer.close()
        except UnreachableError as error:
            await self._report(call, error)
        except CutError as error:
            fault = Fault("stream_cut", str(error))
        except asyncio.CancelledError:
            if self._client_left:
                fault = Fault("abandoned", "the client left before the reply had ended")
        finally:
            watcher.remove_done_callback(stop)
            watcher.cancel()
            self._capture.close(None if self._capture.answered else fault)

    async def _pass_on(self, answer: Answer, method: str) -> None:
        capture, send = self._capture, self._send
        headers = [pair for pair in asgi.end_to_end(answer.headers) if pair[0] != asgi.STEP_HEADER]
        step = (asgi.STEP_HEADER, (answer.step or capture.id).encode())
        capture.start(answer.status, asgi.decoded(headers))
        named = dict(headers)
        hides = (self._hide_usage or answer.usage_added) and answer.status == 200 and b"content-encoding" not in named
        hider = UsageHider() if hides else None
        if hider or answer.status in (204, 304):
            headers = [pair for pair in headers if pair[0] != b"content-length"]
        if method == "HEAD" or answer.status in (204, 304) or named.get(b"content-length") == b"0":
            capture.close()  # the head is all that the client waits for
        self.began = True
        await send({"type": "http.response.start", "status": answer.status, "headers": [*headers, step]})
        last = False
        while not last:
            chunk, last = await answer.read()
            capture.feed(chunk, last)
            if last:
                capture.close()
            if hider:
                chunk = hider.feed(chunk) + (hider.rest() if last else b"")
            await send({"type": "http.response.body", "body": chunk, "more_body": not last})

    async def _report(self, call: Call, error: UnreachableError) -> None:
        message = (
            f"the upstream '{call.upstream}' at {Scrubber().url(call.url)} could not be reached: {error}. "
            f"Check that it is up, or give its address with --upstream {call.upstream}=URL."
        )
        body = error_for(call.request, 502, "upstream_unreachable", message)
        self._capture.start(502, asgi.decoded(asgi.json_headers(body)))
        self._capture.feed(body, last=True)
        self._capture.close(Fault("unreachable", message))
        self.began = True
        await asgi.respond(self._send, 502, body, [(asgi.STEP_HEADER, self._capture.id.encode())])
