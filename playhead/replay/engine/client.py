"""Makes the engine's model calls, and records them in the new run.

The calls pass through the proxy's own code, so they are scrubbed and recorded like any others. They use no socket, so a
comparison needs one event loop, and no server for each run.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import format_count, format_error
from playhead.analysis.reading.responses import call_error, read_response
from playhead.analysis.spending import actual_spend
from playhead.formats.recording import with_request_body
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.proxy.addressing import without_secrets
from playhead.proxy.run_usage import RunUsage
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import FixedResponder, PreparedCall, UpstreamRequest
from playhead.proxy.transports.retries import parse_retry_after
from playhead.replay.engine.costs import BudgetGuard
from playhead.replay.engine.turns import InconclusiveError, RecordedTurn, TemporaryError
from playhead.replay.mock_responses import fault_response
from playhead.replay.mocks import MockRegistry
from playhead.replay.report import PlayedStep
from playhead.replay.simulation.simulator import Simulator
from playhead.replay.swap import ModelSwap, ResponseObserver, Rewriter
from playhead.replay.swap_targets import SwapTarget, key_variable
from playhead.replay.transport import as_mocked
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Request, Response, new_id, now
from playhead.schemas.messages import Message
from playhead.schemas.projects import project_of
from playhead.session.session import RunSession
from playhead.wire.errors import ErrorCode, classify_error, is_retryable
from playhead.wire.providers.registry import get_provider, protocol_headers
from playhead.wire.requests import PromptReader
from playhead.wire.responses import parse_response
from playhead.wire.values import Json

BodyEdit = Callable[[RecordedTurn, Json], Json]
"""Changes the body of a turn's request before it is sent live."""

_BACKOFF_SECONDS = (0.5, 1.0)  # two retries, as the SDKs make
_MAX_WAIT_SECONDS = 60.0
_TIMEOUT_SECONDS = 600.0


class SimulatedInput(NamedTuple):
    """Which of the things that are new in a request a simulator made up. See the fields of `Exchange`."""

    results: tuple[int, ...] = ()
    user: bool = False

    @classmethod
    def of_turn(cls, turn: RecordedTurn) -> "SimulatedInput":
        return cls(turn.exchange.simulated_results, turn.exchange.simulated_user)


@dataclass(kw_only=True)
class EngineClient:
    """Plays or sends the model calls of one replay."""

    settings: Settings
    session: RunSession
    swap: ModelSwap
    observer: ResponseObserver
    rewriter: Rewriter
    mocks: MockRegistry
    budget_guard: BudgetGuard
    find_target: Callable[[RecordedTurn], SwapTarget]
    paying_key: str | None = None
    """The name of the Playhead key whose budget pays for the live calls."""
    edit: BodyEdit | None = None
    max_calls: int | None = None
    """The most live calls that the replay may make, whatever `[limits]` allows."""
    usage: RunUsage = field(default_factory=lambda: RunUsage(None))
    """What the live calls and the simulator's calls have used. A call from the tape counts towards no limit."""
    simulator: Simulator | None = None
    steps: list[PlayedStep] = field(default_factory=list)
    """Who answered each call so far, in order. The driver adds the tool calls."""

    def recorded_body(self, turn: RecordedTurn) -> Json:
        """Return a turn's request with its whole history. Raises UnknownHistoryError if the tape lacks it."""
        return turn.full_body(self.rewriter.changes)

    def play_from_tape(self, turn: RecordedTurn) -> str:
        """Copy a recorded turn into the new run, and return its id there."""
        recorded = self.session.scrubber.scrub_exchange(with_request_body(turn.exchange, turn.body.join()))
        exchange = self._new_exchange(turn, recorded.request, SimulatedInput.of_turn(turn))
        prices = recorded.prices | exchange.prices
        exchange = replace(exchange, url=recorded.url, replayed=True, prices=prices, redacted=recorded.redacted)
        self.session.buffer.append(RequestEntry(exchange))
        self.session.buffer.append(ResponseEntry(exchange.id, 0.0, recorded.response, fault=recorded.fault))
        self.steps.append(PlayedStep(turn.step.n, "model"))
        return exchange.id

    async def send(self, turn: RecordedTurn, body: Json, simulated: SimulatedInput) -> tuple[str, Message]:
        """Send a turn live with the user's edits, and return the new step's id and the model's unscrubbed message.

        Raises TemporaryError if the call fails and will not be retried again, or if the budget is spent. Raises
        InconclusiveError at a limit.
        """
        if self.edit:
            body = self.edit(turn, body)
        body = self.rewriter.apply_text_edits(turn.api, body)
        target = self.find_target(turn)

        backoffs = list(_BACKOFF_SECONDS)
        while True:
            self.check_limits()
            async with self.budget_guard.reserve(turn, body, target) as reservation:
                call = self._prepare(turn, _build_request(turn, reservation.body), target, simulated)
                exchange, response_body = await self.session.send(call, _TIMEOUT_SECONDS)
                self._count(exchange)
                model_response = read_response(turn.api, exchange)
                reservation.record_response(exchange, model_response)
            error = call_error(exchange, model_response)
            if not error:
                return exchange.id, parse_response(turn.api, response_body).message

            # A call that got no response is retried like one whose stream broke off.
            response = exchange.response or Response(200)
            may_succeed = response.status == 200 or is_retryable(response.status, response.headers)
            if not backoffs or not may_succeed or classify_error(error) is ErrorCode.NO_CREDIT:
                raise TemporaryError(self._describe_failure(turn, target, response.status, error.message))
            await asyncio.sleep(_retry_delay(response, backoffs.pop(0)))

    def check_limits(self) -> None:
        """Raise InconclusiveError if the replay may make no further live call."""
        reached = self.usage.reached_limit(self.settings.config.limits)
        if reached:
            raise InconclusiveError(f"this run {reached}. To let it go on, raise that under [limits]")
        self.check_max_calls()

    def check_max_calls(self) -> None:
        """Raise InconclusiveError if the model and the simulator have together made `max_calls`."""
        made = self.usage.steps
        if self.simulator:
            made += self.simulator.summary.calls
        if self.max_calls and made >= self.max_calls:
            calls = format_count(self.max_calls, "live call")
            raise InconclusiveError(f"it has made {calls}, which is the most that it was allowed")

    def _count(self, exchange: Exchange) -> None:
        self.usage.steps += 1
        limits = self.settings.config.limits
        if limits.counts_usage and not exchange.mocked:
            spent = actual_spend(exchange, PromptReader(), is_priced=bool(limits.run_cost_usd))
            self.usage.tokens += spent.tokens
            self.usage.cost += spent.cost or 0.0

    def _prepare(
        self, turn: RecordedTurn, request: Request, target: SwapTarget, simulated: SimulatedInput
    ) -> PreparedCall:
        outgoing = UpstreamRequest(target.upstream, self.settings.config.upstreams[target.upstream].url, request)
        exchange = self._new_exchange(turn, request, simulated)
        call = PreparedCall(exchange, outgoing, turn.api, self.settings, self.session.buffer)
        fault = self.mocks.for_model(turn.step.requested_model, turn.step.module)
        if fault:
            call = replace(call, delay_ms=fault.delay_ms)
            if fault.answers:
                self.steps.append(PlayedStep(None, "model", "mock"))
                return as_mocked(call, FixedResponder(fault_response(fault, turn.api, request, target.model)))
        self.observer.catch_up()
        self.steps.append(PlayedStep(None, "model", "live"))
        return self.swap.prepare(call, turn.api, target)

    def _new_exchange(self, turn: RecordedTurn, request: Request, simulated: SimulatedInput) -> Exchange:
        config = self.settings.config
        recorded = turn.exchange
        run = self.session.run_id
        labels = replace(recorded.labels, run=run, project=project_of(run), key=self.paying_key, tags={}, reason=None)
        return Exchange(
            new_id(),
            now(),
            recorded.upstream,
            recorded.url,
            request,
            labels,
            prices=config.prices,
            rules=config.rules,
            simulated_results=simulated.results,
            simulated_user=simulated.user,
        )

    def _describe_failure(self, turn: RecordedTurn, target: SwapTarget, status: int, message: str) -> str:
        failure = f"{target.label} failed at step {turn.step.n}: {format_error(status, message)}"
        if status not in (401, 403) or target.upstream in self.settings.keys:
            return failure
        variable = key_variable(target.upstream, self.settings.config)
        setting = variable or f"api_key_env under [upstreams.{target.upstream}]"
        return f"{failure}; Playhead had no key to send, so set {setting}"


def _retry_delay(response: Response, backoff: float) -> float:
    requested = parse_retry_after(response.headers, response.body)
    if requested is None:
        return backoff
    return min(requested, _MAX_WAIT_SECONDS)


def _build_request(turn: RecordedTurn, body: Json) -> Request:
    """Build a live request. Of the recorded headers, it keeps only those that change how the body is read."""
    recorded = turn.exchange.request
    kept_names = protocol_headers()
    headers = {"content-type": "application/json"} | dict(get_provider(turn.api).default_headers)
    headers |= {name: value for name, value in recorded.headers if name in kept_names and value.isprintable()}
    return Request("POST", without_secrets(recorded.path), tuple(headers.items()), jsontext.dumps(body))
