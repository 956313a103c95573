"""Sends a call in another API than its caller's, and relays the response in the caller's API while it arrives.

Routes and replays both use this. The translation itself is in `wire.translation`, which does no I/O.
"""

import asyncio
from collections.abc import Callable

from playhead.journal.credentials import find_api_key
from playhead.proxy import asgi
from playhead.proxy.addressing import with_key
from playhead.proxy.transports.base import BufferedResponse, ResponseStream, TruncatedError, read_all
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Headers, Request, get_header
from playhead.schemas.messages import Api
from playhead.wire.encoding import Decoder, UndecodableError
from playhead.wire.errors import parse_error_response
from playhead.wire.neutral import OutgoingResponse
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.translation.base import Framing
from playhead.wire.translation.stream import (
    IncompleteResponseError,
    ResponseFailure,
    ResponseTranslator,
    TranslatedCall,
)

_AZURE_KEY_HEADER = "api-key"
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")
_CLOSING_SECONDS = 1.0  # How long a stream may stay open after its terminal event.
_FINISH_IN_THREAD_BYTES = 2**17


def request_in_other_api(request: Request, api: Api, framing: Framing) -> Request:
    """Start a request for another API. Of the caller's headers, only its API key and Playhead's own are kept.

    `build_candidate_request` removes that key unless the request goes to the upstream that the caller named.
    """
    provider = get_provider(api)
    headers: Headers = (("content-type", "application/json"), *provider.default_headers)
    headers += tuple(pair for pair in request.headers if pair[0].startswith(own_headers.PREFIX))
    key_headers = tuple(pair for pair in request.headers if pair[0] in (provider.key_header, _AZURE_KEY_HEADER))
    if key_headers:
        headers += key_headers
    elif key := find_api_key(request):
        headers = with_key(headers, provider.key_header, key)
    return Request("POST", get_translation(api).request_path(framing), headers)


def find_retry_headers(headers: Headers) -> Headers:
    """Return the headers of an error that tell a client when to try again, which mean the same in every API."""
    return tuple(pair for pair in headers if pair[0] in _RETRY_HEADERS)


async def translate_response(
    response: ResponseStream,
    call: TranslatedCall,
    max_bytes: int,
    waits_for_output: bool,
    on_finish: Callable[[OutgoingResponse], None] | None = None,
) -> ResponseStream:
    """Return the target's response in the caller's API. Raises `TruncatedError`.

    With `waits_for_output`, a stream is held back until its first output, so that an early error gets a real status.
    `on_finish` gets a response that has ended well, before the caller gets its end.
    """
    if response.status != 200:
        return await _translate_error(response, call, max_bytes)
    translated = _TranslatedResponse(response, call, max_bytes, on_finish)
    if call.framing != "json" and not waits_for_output:
        return translated
    try:
        failure = await translated.wait_for_output()
    except BaseException:
        translated.close()
        raise
    if failure:
        translated.close()
        return _error_response(call, failure)
    return translated


async def _translate_error(response: ResponseStream, call: TranslatedCall, max_bytes: int) -> ResponseStream:
    try:
        body = _create_decoder(response, max_bytes).feed(await read_all(response))
    except UndecodableError:
        body = b""
    status = response.status if response.status >= 400 else 502
    failure = ResponseFailure(status, parse_error_response(response.status, body))
    return _error_response(call, failure, find_retry_headers(_read_headers(response)))


def _error_response(call: TranslatedCall, failure: ResponseFailure, headers: Headers = ()) -> ResponseStream:
    body = call.error_body(failure)
    encoded = [(name.encode(), value.encode()) for name, value in headers]
    return BufferedResponse(failure.status, [*asgi.json_headers(body), *encoded], body)


def _read_headers(response: ResponseStream) -> Headers:
    return asgi.decode_headers(asgi.end_to_end_headers(response.headers))


def _create_decoder(response: ResponseStream, max_bytes: int) -> Decoder:
    return Decoder(get_header(_read_headers(response), "content-encoding") or "", max_bytes)


class _TranslatedResponse:
    """A successful response of the target, as a `ResponseStream` in the caller's API."""

    def __init__(
        self,
        response: ResponseStream,
        call: TranslatedCall,
        max_bytes: int,
        on_finish: Callable[[OutgoingResponse], None] | None,
    ) -> None:
        content_type = call.request.callers_translation.content_type(call.framing)
        self.status = 200
        self.headers: asgi.RawHeaders = [(b"content-type", content_type.encode())]
        self.usage_added = False
        self.step: str | None = None
        self._response = response
        self._decoder = _create_decoder(response, max_bytes)
        self._translator = ResponseTranslator(call)
        self._max_bytes = max_bytes
        self._on_finish = on_finish
        self._unsent = bytearray()
        self._cut: TruncatedError | None = None

    async def wait_for_output(self) -> ResponseFailure | None:
        """Read until the model's output begins. Returns the error if one comes first."""
        while not self._translator.has_begun and not self._translator.has_ended:
            await self._read_more()
        if self._translator.has_begun:
            return None
        return self._translator.failure

    async def read(self) -> tuple[bytes, bool]:
        while not self._unsent and not self._translator.has_ended:
            await self._read_more()
        chunk = bytes(self._unsent)
        self._unsent.clear()
        return chunk, self._translator.has_ended

    def close(self) -> None:
        self._response.close()

    async def _read_more(self) -> None:
        """Translate the next chunk. A break is raised only by the next call, so that the output before it is sent."""
        if self._cut:
            raise self._cut
        try:
            async with asyncio.timeout(_CLOSING_SECONDS if self._translator.has_terminal_marker else None):
                chunk, is_last = await self._response.read()
        except TimeoutError:
            await self._try_to_finish()
            return
        except TruncatedError as error:
            self._cut = error
            if self._translator.has_terminal_marker:
                await self._try_to_finish()
            return

        self._unsent += self._translator.feed(self._decode(chunk))
        if is_last and not self._translator.has_ended:
            self._cut = TruncatedError("the stream ended without its terminal event")
            await self._try_to_finish()

    def _decode(self, chunk: bytes) -> bytes:
        try:
            decoded = self._decoder.feed(chunk)
        except UndecodableError as error:
            raise TruncatedError(f"the upstream's response could not be decompressed: {error}") from None
        if self._translator.size + len(decoded) > self._max_bytes:
            raise TruncatedError(f"the response is too large to translate: it has over {self._max_bytes:,} bytes")
        return decoded

    async def _try_to_finish(self) -> None:
        """End the caller's response, if the target's is complete."""
        try:
            if self._translator.size > _FINISH_IN_THREAD_BYTES:
                self._unsent += await asyncio.to_thread(self._translator.finish)
            else:
                self._unsent += self._translator.finish()
        except IncompleteResponseError:
            return
        if self._on_finish and self._translator.outgoing:
            self._on_finish(self._translator.outgoing)
