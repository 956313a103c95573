"""Makes the engine's calls. They are recorded by the proxy's own code, in this process and through no socket."""

import asyncio

from msgspec.structs import replace

from playhead.analysis.formatting import format_error
from playhead.analysis.reading.replies import call_error, read_response
from playhead.formats.recording import with_request_body
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.proxy.addressing import without_secrets
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import FixedResponder, PreparedCall, UpstreamRequest
from playhead.proxy.transports.retries import parse_retry_after
from playhead.replay.engine.budget import BudgetGuard
from playhead.replay.engine.turns import RecordedTurn, TemporaryError
from playhead.replay.mock_responses import fault_response
from playhead.replay.mocks import MockRegistry
from playhead.replay.report import PlayedStep
from playhead.replay.swap import ModelSwap, ResponseObserver, SwapTarget, key_variable
from playhead.replay.transport import as_mocked
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Request, new_id, now
from playhead.schemas.messages import Message
from playhead.session.session import RunSession
from playhead.wire.errors import NO_CREDIT, is_retryable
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
        hearing: ResponseObserver,
        mocks: MockRegistry,
        session: RunSession,
        meter: BudgetGuard,
    ) -> None:
        self.steps: list[PlayedStep] = []
        self._settings = settings
        self._swap = swap
        self._hearing = hearing
        self._mocks = mocks
        self._session = session
        self._meter = meter

    def play(self, turn: RecordedTurn) -> str:
        """Puts a recorded turn into the new run, and returns its id there."""
        recorded = self._session.scrubber.scrub_exchange(with_request_body(turn.exchange, turn.cut.join()))
        exchange = replace(self._exchange(turn, recorded.request), url=recorded.url, replayed=True)
        self._session.buffer.append(
            RequestEntry(replace(exchange, prices=recorded.prices | exchange.prices, redacted=recorded.redacted))
        )
        self._session.buffer.append(ResponseEntry(exchange.id, 0.0, recorded.response, fault=recorded.fault))
        self.steps.append(PlayedStep(turn.step.n, "model"))
        return exchange.id

    async def ask(self, turn: RecordedTurn, body: Json, target: SwapTarget) -> tuple[str, Message]:
        """The step's id, and what the model said, unscrubbed. Raises TemporaryError once the retries are spent."""
        backoffs = list(_BACKOFFS)
        while True:
            async with self._meter.ticket(turn, body, target) as ticket:
                exchange, said = await self._session.send(
                    self._prepare(turn, _request(turn, ticket.body), target), _TIMEOUT_SECONDS
                )
                ticket.settle(exchange, reply := read_response(turn.api, exchange))
            if not (error := call_error(exchange, reply)):
                return exchange.id, read_reply(turn.api, said).message
            response = exchange.response
            status = response.status if response else 200
            may_pass = status == 200 or is_retryable(status, response.headers if response else ())
            if not backoffs or not may_pass or NO_CREDIT in error.message:
                why = format_error(status, error.message) + self._hint(target, status)
                raise TemporaryError(f"{target.label} failed at step {turn.step.n}: {why}")
            backoff, asked = backoffs.pop(0), parse_retry_after(response.headers, response.body) if response else None
            await asyncio.sleep(backoff if asked is None else min(asked, _LONGEST_WAIT))

    def _hint(self, target: SwapTarget, status: int | None) -> str:
        if status not in (401, 403) or target.upstream in self._settings.keys:
            return ""
        variable = key_variable(target.upstream, self._settings.config)
        return f"; it was sent no key, so set {variable or f'api_key_env under [upstreams.{target.upstream}]'}"

    def _exchange(self, turn: RecordedTurn, request: Request) -> Exchange:
        config, recorded = self._settings.config, turn.exchange
        labels = replace(recorded.labels, run=self._session.buffer.recording.run, tags={}, reason=None)
        return Exchange(
            new_id(), now(), recorded.upstream, recorded.url, request, labels, prices=config.prices, rules=config.rules
        )

    def _prepare(self, turn: RecordedTurn, request: Request, target: SwapTarget) -> PreparedCall:
        outgoing = UpstreamRequest(target.upstream, self._settings.config.upstreams[target.upstream].url, request)
        call = PreparedCall(self._exchange(turn, request), outgoing, turn.api, self._settings, self._session.buffer)
        fault = self._mocks.for_model(turn.step.requested_model, turn.step.module)
        if fault:
            call = replace(call, delay_ms=fault.delay_ms)
            if fault.status or fault.cut:
                self.steps.append(PlayedStep(None, "model", "mock"))
                return as_mocked(call, FixedResponder(fault_response(fault, turn.api, request, target.model)))
        self._hearing.catch_up()
        self.steps.append(PlayedStep(None, "model", "live"))
        return self._swap.prepare(call, turn.api, target)


def _request(turn: RecordedTurn, body: Json) -> Request:
    """Of the recorded headers, only those that change how the body is read."""
    recorded, headers = turn.exchange.request, {"content-type": "application/json"}
    if turn.api == "anthropic":
        headers["anthropic-version"] = ANTHROPIC_VERSION
    headers |= {name: value for name, value in recorded.headers if name in _KEPT_HEADERS and value.isprintable()}
    return Request("POST", without_secrets(recorded.path), tuple(headers.items()), jsontext.dumps(body))
