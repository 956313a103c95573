"""The transport that refuses the calls of a run which was stopped or has reached a limit.

Parallel calls could overshoot a limit by far. So when a call is admitted, its estimated tokens and cost are reserved.
While the reservations cover what is left of a limit, further calls wait for the real figures. A run then overshoots by
about one call, and an estimate that is too high never causes a refusal.
"""

import asyncio
import functools
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache
from msgspec.structs import replace

from playhead.analysis.formatting import shorten
from playhead.analysis.spending import Spend, actual_spend, estimate_spend, may_be_billed_unseen
from playhead.proxy.run_commands import RunCommandLog
from playhead.proxy.run_usage import (
    ADMISSION_POLL_SECONDS,
    MAX_RUNS,
    ConversationLinker,
    ResponseReader,
    RunLookup,
    RunUsage,
    UsageFile,
)
from playhead.proxy.transports.base import (
    DecliningResponder,
    HaltedError,
    InFlightCall,
    PreparedCall,
    ResponseStream,
    Transport,
    WrappingTransport,
)
from playhead.schemas.exchange import RESUME_ADVICE_PREFIX, Exchange, Fault
from playhead.schemas.settings import Config, Limits
from playhead.wire import mcp
from playhead.wire.requests import PromptReader

if TYPE_CHECKING:
    from playhead.analysis.reading.requests import PendingRequest

_NOTHING_SPENT = Spend(0, 0.0)
_CHECK_IN_FLIGHT_SECONDS = 0.1
_LINK_AFTER_STOP_SECONDS = 600


class LimitTransport(WrappingTransport):
    """Lets a call through only if `RunLimiter` admits it."""

    def __init__(self, inner: Transport, limiter: "RunLimiter", responses: ResponseReader) -> None:
        super().__init__(inner)
        self._limiter = limiter
        self._responses = responses

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        if call.is_reported:
            return await self._refuse_tool_if_halted(call)
        call = await self.inner.prepare(call)
        if call.is_listening or call.settings.is_recorded_elsewhere:
            return call

        limited = self._limiter.track(call.exchange, has_limits=call.exchange.limits is not None)
        if not limited:
            return call
        on_response = None
        if limited.run is None or limited.counts_usage:
            on_response = functools.partial(self._limiter.count_response, limited)
        sink = self._responses.watch(call.sink, on_request=limited.set_recorded_exchange, on_response=on_response)
        return replace(call, sink=sink, limited=limited)

    async def send(self, call: PreparedCall) -> ResponseStream:
        if call.limited:
            assert call.in_flight
            self._limiter.watch(call.in_flight, call.limited)
            await self._limiter.admit(call.limited, call.settings.config)
        return await self.inner.send(call)

    async def _refuse_tool_if_halted(self, call: PreparedCall) -> PreparedCall:
        """Keep the tools of a halted run from running. Its MCP client may still do a handshake, or cancel a call."""
        rpc = mcp.parse_rpc(call.request)
        if call.responder or (rpc and rpc.kind is not mcp.RpcKind.WORK):
            return call
        try:
            await self._limiter.admit_tool(call.exchange, call.settings.limits)
        except HaltedError as error:
            return replace(call, responder=DecliningResponder(error.fault, is_halt=True))
        return call


@dataclass(eq=False)
class LimitedCall:
    """What the limiter knows of one call, from its arrival to its end."""

    run: str | None
    """For a call with no label, this is None until the call is linked."""
    limits: Limits | None
    recorded_exchange: Exchange | None = None
    """Kept only until the call is admitted."""
    pending_request: "PendingRequest | None" = None
    charged: Spend = _NOTHING_SPENT
    is_admitted: bool = False

    @property
    def counts_usage(self) -> bool:
        """Whether a limit on tokens or cost applies to it."""
        return self.limits is not None and self.limits.counts_usage

    def set_recorded_exchange(self, exchange: Exchange) -> None:
        self.recorded_exchange = exchange


class RunLimiter:
    """Counts what each run uses, and refuses the calls of runs that were stopped or have reached a limit.

    It calls `on_limit(run, reason)` once when a run reaches a limit. With a `usage_path`, the counts outlive the
    process. `look_up` asks the recorder for the runs of steps.
    """

    def __init__(
        self,
        run_commands: RunCommandLog,
        responses: ResponseReader,
        on_limit: Callable[[str, str], None],
        usage_path: Path | None = None,
        look_up: RunLookup | None = None,
    ) -> None:
        self._run_commands = run_commands
        self._responses = responses
        self._on_limit = on_limit
        self._file = UsageFile(usage_path) if usage_path else None
        self._look_up = look_up
        self._lock = threading.RLock()  # Calls are admitted on the event loop, and counted in the reader's thread.
        self._usages: LRUCache[str, RunUsage] = LRUCache(MAX_RUNS)
        self._stored_ids: LRUCache[str, str] = LRUCache(MAX_RUNS)  # For runs that the store has under another id.
        self._last_stop_enforced_at = float("-inf")
        self._in_flight: dict[LimitedCall, InFlightCall] = {}
        self._is_check_scheduled = False
        # Only the reader's thread uses these two.
        self._prompt_reader = PromptReader()
        self._linker: ConversationLinker | None = None

    def close(self) -> None:
        self._responses.finish()
        with self._lock:
            if self._file:
                self._file.close()

    def track(self, exchange: Exchange, has_limits: bool) -> LimitedCall | None:
        """Start to track a call. Returns None if no limit or stop can apply to it.

        Finding the run of an unlabelled call requires parsing the call. Without limits, the limiter does this only for
        ten minutes after it last saw or enforced a stop.
        """
        self._run_commands.refresh()
        last_sign_of_stop = max(self._run_commands.last_stop_seen_at, self._last_stop_enforced_at)
        may_be_stopped = time.monotonic() - last_sign_of_stop < _LINK_AFTER_STOP_SECONDS
        if exchange.labels.run or has_limits or may_be_stopped:
            return LimitedCall(exchange.labels.run, exchange.limits)
        return None

    async def admit(self, call: LimitedCall, config: Config) -> None:
        """Return once the call may be sent. Raises `HaltedError` if it may not."""
        exchange = call.recorded_exchange
        call.recorded_exchange = None
        assert exchange
        run = await self._find_run(call, exchange)
        self._raise_if_stopped(run)

        if call.limits:
            estimate = None
            if call.counts_usage:
                # This also waits until every response that a client has received is counted.
                estimate = await self._responses.run(lambda: estimate_spend(exchange, self._prompt_reader, config))
            async with self._usage(run).admission_lock:
                while not self._try_to_reserve(call, run, call.limits, estimate):
                    await asyncio.sleep(ADMISSION_POLL_SECONDS)
                    self._run_commands.refresh()
                    self._raise_if_stopped(run)
        call.is_admitted = True

    async def admit_tool(self, exchange: Exchange, limits: Limits | None) -> None:
        """Raise `HaltedError` if the tool's run was stopped, or has had a model call refused at a limit."""
        call = self.track(exchange, has_limits=limits is not None)
        if not call:
            return
        run = await self._find_run(call, exchange)
        self._raise_if_stopped(run)
        if not limits:
            return
        usage = self._usage(run)
        reached = usage.reached_limit(limits)
        if reached and usage.is_halted:
            raise HaltedError(self._halt_at_limit(run, reached))

    def usage_of(self, run: str) -> RunUsage:
        """Return a run's counts, for a caller that spends on the run's behalf."""
        return self._usage(run)

    def count_response(self, call: LimitedCall, exchange: Exchange) -> None:
        """Add what a call has used to its run. The reader's thread calls this as the response is recorded."""
        if self._linker and call.pending_request:
            self._linker.add_response(call.pending_request, exchange)
        if not call.is_admitted or not call.counts_usage:
            return
        assert call.run
        assert call.limits
        spent = actual_spend(exchange, self._prompt_reader, is_priced=bool(call.limits.run_cost_usd))

        with self._lock:
            usage = self._usage(call.run)
            reserved = usage.reserved.pop(call, None)
            if reserved and may_be_billed_unseen(exchange.fault) and not spent.tokens:
                spent = usage.largest_call or reserved
            usage.tokens += spent.tokens - call.charged.tokens
            usage.cost += (spent.cost or 0.0) - (call.charged.cost or 0.0)
            if spent.tokens:
                usage.largest_call = spent.at_least(usage.largest_call)
            call.charged = spent
            self._save(call.run)

    def watch(self, in_flight: InFlightCall, call: LimitedCall) -> None:
        """Halt the call if its run is stopped or passes `run_seconds` before the call ends."""
        self._in_flight[call] = in_flight
        in_flight.add_done_callback(functools.partial(self._release, call))
        self._schedule_check()

    def _release(self, call: LimitedCall) -> None:
        del self._in_flight[call]
        if call.counts_usage:
            # This runs after the response is counted, and also if the response could not be read.
            self._responses.submit(functools.partial(self._drop_reservation, call))

    def _drop_reservation(self, call: LimitedCall) -> None:
        with self._lock:
            if call.run:
                self._usage(call.run).reserved.pop(call, None)

    async def _find_run(self, call: LimitedCall, exchange: Exchange) -> str:
        if not call.run:
            call.run = await self._responses.run(functools.partial(self._link, call, exchange))
        return call.run

    def _link(self, call: LimitedCall, exchange: Exchange) -> str:
        if self._linker is None:
            self._linker = ConversationLinker(self._look_up, self._merge_runs)
        call.pending_request = self._linker.link_request(exchange)
        return call.pending_request.placement.run

    def _merge_runs(self, run: str, stored_id: str) -> None:
        """Merge the counts of a run that this proxy linked into the stored run that it belongs to."""
        with self._lock:
            if self._stored_id(run) == stored_id:
                return
            usage = self._usages.pop(run, None)
            if usage:
                self._usage(stored_id).add(usage)
                self._save(stored_id)
            self._stored_ids[run] = stored_id

    def _stored_id(self, run: str) -> str:
        with self._lock:
            return self._stored_ids.get(run, run)

    def _usage(self, run: str) -> RunUsage:
        """Return a run's counts. They start from zero when a person resumes the run."""
        with self._lock:
            run = self._stored_id(run)
            usage = self._usages.get(run)
            if usage is None and self._file:
                usage = self._file.load(run)
            resumed = self._run_commands.resumed_at(run)
            resumed_at = resumed.timestamp() if resumed else None
            if usage is None or usage.resumed_at != resumed_at:
                usage = RunUsage(resumed_at)
            self._usages[run] = usage
            return usage

    def _save(self, run: str) -> None:
        with self._lock:
            if self._file:
                self._file.save(self._stored_id(run), self._usage(run))

    def _try_to_reserve(self, call: LimitedCall, run: str, limits: Limits, estimate: Spend | None) -> bool:
        """Count the call and reserve its estimate. Returns False if it must wait. Raises `HaltedError` at a limit."""
        with self._lock:
            usage = self._usage(run)
            reached = usage.reached_limit(limits)
            if reached:
                raise HaltedError(self._halt_at_limit(run, reached))
            if usage.is_fully_reserved(limits):
                return False
            usage.steps += 1
            usage.is_halted = False
            if estimate:
                usage.reserved[call] = estimate.at_least(usage.largest_call)
            self._save(run)
            return True

    def _halt_at_limit(self, run: str, reached: str) -> Fault:
        run = self._stored_id(run)
        usage = self._usage(run)
        if not usage.is_halted:
            usage.is_halted = True
            self._save(run)
            self._on_limit(run, f"this run {reached}")
        return Fault("limit", f"this run {reached}. {how_to_resume(run)}")

    def _stop_fault(self, run: str) -> Fault | None:
        """Return the fault for a call of a run that a person has stopped, or None if nobody has."""
        run = self._stored_id(run)
        stop = self._run_commands.stop_of(run)
        if not stop:
            return None
        self._last_stop_enforced_at = time.monotonic()
        message = "a person stopped this run"
        if stop.note:
            message += f" ({shorten(stop.note, 200)})"
        return Fault("stopped", f"{message}. {how_to_resume(run)}")

    def _raise_if_stopped(self, run: str) -> None:
        fault = self._stop_fault(run)
        if fault:
            raise HaltedError(fault)

    def _schedule_check(self) -> None:
        if self._in_flight and not self._is_check_scheduled:
            self._is_check_scheduled = True
            asyncio.get_running_loop().call_later(_CHECK_IN_FLIGHT_SECONDS, self._check_calls_in_flight)

    def _check_calls_in_flight(self) -> None:
        self._is_check_scheduled = False
        self._schedule_check()
        self._run_commands.refresh()
        for call, in_flight in self._in_flight.items():
            if not call.is_admitted or not in_flight.can_halt:
                continue
            fault = self._reason_to_halt(call)
            if fault:
                in_flight.halt(fault)

    def _reason_to_halt(self, call: LimitedCall) -> Fault | None:
        assert call.run
        fault = self._stop_fault(call.run)
        if fault or not call.limits or not call.limits.run_seconds:
            return fault
        reached = self._usage(call.run).reached_time_limit(call.limits)
        if reached:
            return self._halt_at_limit(call.run, reached)
        return None


def how_to_resume(run: str) -> str:
    """Return the sentence that tells a user how to let a halted run go on."""
    argument = shlex.quote(run)
    if run.startswith("-"):
        argument = f"-- {argument}"
    return f"{RESUME_ADVICE_PREFIX}playhead resolve --resume --note WHY {argument}"
