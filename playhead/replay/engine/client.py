"""Makes the engine's calls. They are recorded by the proxy's own code, in this process and through no socket."""

import asyncio
import contextlib
from collections.abc import MutableMapping
from typing import Any

from msgspec.structs import replace

from playhead.analysis.formatting import error_text
from playhead.analysis.reading.replies import error_of, reply_to
from playhead.formats.recording import with_request_body
from playhead.journal.capture import Capture
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.journal.scrub import Scrubber
from playhead.proxy.addressing import without_secrets
from playhead.proxy.forwarder import ResponseForwarder, open_record
from playhead.proxy.settings import Settings
from playhead.proxy.transports.attempts import asked_wait
from playhead.proxy.transports.base import PreparedCall, UpstreamRequest, cued
from playhead.replay.engine.budget import BudgetGuard
from playhead.replay.engine.turns import RecordedTurn, TemporaryError
from playhead.replay.mocks import MockRegistry, fault_reply
from playhead.replay.player import at_once
from playhead.replay.report import PlayedStep
from playhead.replay.swap import ModelSwap, ReplyObserver, SwapTarget, key_variable
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Request, new_id, now
from playhead.schemas.messages import Message
from playhead.session.session import RunBuffer
from playhead.wire.errors import NO_CREDIT, is_retryable
from playhead.wire.providers.registry import DIALECTS
from playhead.wire.responses import read_reply
from playhead.wire.translation.fitting import ANTHROPIC_VERSION
from playhead.wire.values import Json

_KEPT_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_BACKOFFS = (0.5, 1.0)  # as the SDKs have them
_LONGEST_WAIT, _TIMEOUT_SECONDS = 60.0, 600.0


class EngineClient:
    def __init__(
        self,
        settings: Settings,
        swap: ModelSwap,
        hearing: ReplyObserver,
        mocks: MockRegistry,
        copy: RunBuffer,
        scrubber: Scrubber,
        meter: BudgetGuard,
    ) -> None:
        self.steps: list[PlayedStep] = []
        self._settings = settings
        self._swap = swap
        self._hearing = hearing
        self._mocks = mocks
        self._copy = copy
        self._scrubber = scrubber
        self._meter = meter

    def play(self, turn: RecordedTurn) -> str:
        """Puts a recorded turn into the new run, and returns its id there."""
        recorded = self._scrubber.exchange(with_request_body(turn.exchange, turn.cut.join()))
        exchange = replace(self._exchange(turn, recorded.request), url=recorded.url, replayed=True)
        self._copy.append(
            RequestEntry(replace(exchange, prices=recorded.prices | exchange.prices, redacted=recorded.redacted))
        )
        self._copy.append(ResponseEntry(exchange.id, 0.0, recorded.response, fault=recorded.fault))
        self.steps.append(PlayedStep(turn.step.n, "model"))
        return exchange.id

    async def ask(self, turn: RecordedTurn, body: Json, target: SwapTarget) -> tuple[str, Message]:
        """The step's id, and what the model said, unscrubbed. Raises TemporaryError once the retries are spent."""
        backoffs = list(_BACKOFFS)
        while True:
            async with self._meter.ticket(turn, body, target) as ticket:
                exchange, said = await self._try(turn, _request(turn, ticket.body), target)
                ticket.settle(exchange, reply := reply_to(turn.api, exchange))
            if not (error := error_of(exchange, reply)):
                return exchange.id, read_reply(turn.api, said).message
            response = exchange.response
            status = response.status if response else 200
            may_pass = status == 200 or is_retryable(status, response.headers if response else ())
            if not backoffs or not may_pass or NO_CREDIT in error.message:
                why = error_text(status, error.message) + self._hint(target, status)
                raise TemporaryError(f"{target.label} failed at step {turn.step.n}: {why}")
            backoff, asked = backoffs.pop(0), asked_wait(response.headers, response.body) if response else None
            await asyncio.sleep(backoff if asked is None else min(asked, _LONGEST_WAIT))

    def _hint(self, target: SwapTarget, status: int | None) -> str:
        if status not in (401, 403) or target.upstream in self._settings.keys:
            return ""
        variable = key_variable(target.upstream, self._settings.config)
        return f"; it was sent no key, so set {variable or f'api_key_env under [upstreams.{target.upstream}]'}"

    def _exchange(self, turn: RecordedTurn, request: Request) -> Exchange:
        config, recorded = self._settings.config, turn.exchange
        labels = replace(recorded.labels, run=self._copy.recording.run, tags={}, reason=None)
        return Exchange(
            new_id(), now(), recorded.upstream, recorded.url, request, labels, prices=config.prices, rules=config.rules
        )

    def _cue(self, turn: RecordedTurn, request: Request, target: SwapTarget) -> PreparedCall:
        exchange = self._exchange(turn, request)
        fault = self._mocks.for_model(turn.step.requested_model, turn.step.module)
        if fault and (fault.status or fault.cut):
            reply = fault_reply(fault, turn.api, request, target.model)
            cue = PreparedCall(replace(exchange, replayed=True, mocked=True), request, at_once(reply))
        else:
            self._hearing.catch_up()
            cue = self._swap.cue(exchange, request, turn.api, target)
        self.steps.append(PlayedStep(None, "model", "mock" if cue.exchange.mocked else "live"))
        return cue._replace(delay_ms=fault.delay_ms if fault else 0)

    async def _try(self, turn: RecordedTurn, request: Request, target: SwapTarget) -> tuple[Exchange, bytes]:
        cue, said = self._cue(turn, request, target), bytearray()
        assert cue.answer
        limit, id = self._settings.config.proxy.max_body_bytes, cue.exchange.id
        capture = Capture(self._copy, self._scrubber, id, limit, DIALECTS[turn.api].terminal)
        await open_record(capture, cue.exchange)

        async def give_up() -> MutableMapping[str, Any]:
            await asyncio.sleep(_TIMEOUT_SECONDS)
            return {"type": "http.disconnect"}

        async def take(message: MutableMapping[str, Any]) -> None:
            said.extend(message.get("body", b""))

        call = UpstreamRequest(target.upstream, self._settings.config.upstreams[target.upstream].url, request)
        carrying = asyncio.ensure_future(ResponseForwarder(capture, cued(cue, cue.answer), call, give_up, take).carry())
        try:
            await asyncio.shield(carrying)  # a passage takes a cancellation for its own, and would swallow ours
        finally:
            carrying.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await carrying
        recorded = self._copy.recording.call(id)
        assert recorded
        return recorded[0], bytes(said)


def _request(turn: RecordedTurn, body: Json) -> Request:
    """Of the recorded headers, only those that change how the body is read."""
    recorded, headers = turn.exchange.request, {"content-type": "application/json"}
    if turn.api == "anthropic":
        headers["anthropic-version"] = ANTHROPIC_VERSION
    headers |= {name: value for name, value in recorded.headers if name in _KEPT_HEADERS and value.isprintable()}
    return Request("POST", without_secrets(recorded.path), tuple(headers.items()), jsontext.dumps(body))
