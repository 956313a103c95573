"""Reads an exchange into a step: its request when it arrives, and its reply when there is one.

A model call's way: why it went where it did, and each attempt.
"""

import logging
from collections.abc import Iterator
from typing import Literal, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from playhead.analysis.digests import named
from playhead.analysis.formatting import clipped, listed
from playhead.analysis.linking.index import LinkIndex, LinkRecord
from playhead.analysis.pricing import has_special_rates, limit_notes, with_spending
from playhead.analysis.reading import history_changes as cache
from playhead.analysis.reading.history_changes import weight_notes
from playhead.analysis.reading.link_records import ending_of, has_spoken, is_answer, with_handles
from playhead.analysis.reading.replies import ending_notes, error_of, has_timed_out, refusal_in, reply_to
from playhead.analysis.reading.requests import PendingRequest, Recall, RequestReader, losing_only_findings
from playhead.analysis.reading.tool_calls import CallChecker, listed_setup, with_asked
from playhead.analysis.versions import PromptVersion
from playhead.formats.pieces import SplitBody
from playhead.schemas.exchange import Exchange, Fault
from playhead.schemas.messages import ThinkingPart
from playhead.schemas.readings import Reading, StepFacts, StepFinding
from playhead.schemas.routing import Attempt, AttemptError, Decision, StepRoute
from playhead.schemas.runs import Placement, RequestedCall, Step
from playhead.schemas.settings import Config
from playhead.wire import mcp
from playhead.wire.billed_calls import read_billed_reply
from playhead.wire.late_results import Handle, completed, failure_in, result_in
from playhead.wire.providers.base import ModelResponse, Prompt

_LONGEST_QUOTED = 2000
_LONGEST_NAME = 300
_PASSING = ("provider_error", "rate_limited")
_TOO_LATE = "; its error was not retried, since the reply had begun to reach the client (see timeout_seconds)"


def with_way(step: Step, exchange: Exchange) -> Step:
    """`step` has the outcome already, if there is one."""
    attempts, decision, said = _attempts(step, exchange), exchange.decision, exchange.labels.reason
    route = StepRoute(reason=_reason(exchange, attempts), agent_reason=said)
    if decision:
        route = replace(
            route, policy=decision.policy, rule=decision.rule, candidates=decision.candidates, key=decision.key
        )
    return replace(step, route=route, attempts=attempts)


def final_destination(exchange: Exchange, asked: str | None) -> tuple[str, str | None]:
    """The upstream and the model of the latest attempt."""
    last = exchange.attempts[-1] if exchange.attempts else None
    model = (last and last.model) or asked
    return last.upstream if last else exchange.upstream, model and model[:_LONGEST_NAME]


def _attempts(step: Step, exchange: Exchange) -> tuple[Attempt, ...]:
    is_routed = exchange.decision and (exchange.decision.rule or _is_out_of_bounds(exchange))
    if not exchange.attempts and (exchange.refused or exchange.replayed or is_routed):
        return ()
    *earlier, last = exchange.attempts or [Attempt(target=exchange.upstream, upstream=exchange.upstream, model=None)]
    last = replace(last, model=last.model or step.requested_model)
    if last.error or exchange.in_flight:
        return *earlier, last
    response, before = exchange.response, sum(one.wait_ms + (one.latency_ms or 0) for one in earlier) + last.wait_ms
    status = None if exchange.is_declined else step.status
    body = response.body if response and status and status >= 300 and not response.encoded else b""
    quoted = body[:_LONGEST_QUOTED].decode("utf-8", "replace") or None
    return *earlier, replace(
        last,
        status=status,
        error=step.error and AttemptError(step.error.kind, step.error.message, quoted),
        latency_ms=None if step.latency_ms is None else round(max(0, step.latency_ms - before), 3),
    )


def _is_out_of_bounds(exchange: Exchange) -> bool:
    return exchange.fault is not None and exchange.fault.kind == "no_candidate"


def _reason(exchange: Exchange, attempts: tuple[Attempt, ...]) -> str:
    decision, said = exchange.decision, exchange.labels.reason
    if exchange.refused:
        return "the call was not sent, since its run was stopped"
    if decision and decision.rule:
        last = attempts[-1] if attempts else None
        is_late = last and last.status == 200 and last.error and last.error.kind in _PASSING and not exchange.fault
        way = (
            decision.reason
            + _fallback(decision, attempts)
            + _TOO_LATE * bool(is_late and not exchange.attempts[-1].error)
        )
        return way + f"; the agent said: {said}" * bool(said)
    if exchange.swapped and attempts:
        return f"the replay sent the call to '{attempts[-1].target}'"
    if said:
        return said
    if exchange.replayed:
        return f"the call was not routed: {'a mock' if exchange.mocked else 'a recording'} answered it"
    return (
        decision.reason if decision else f"no route is configured, so the call went to '{exchange.upstream}' as it was"
    )


def _fallback(decision: Decision, attempts: tuple[Attempt, ...]) -> str:
    latest = {one.target: one for one in attempts}
    if len(latest) < 2:
        return ""
    *left, last = latest.values()
    causes = [f"'{one.target}' ({_failure(one)})" for one in left]
    limit = next((one.output_limit for one in decision.candidates if one.target == last.target), None)
    lowered = f", with the limit on output lowered to {limit:,} tokens" if limit else ""
    return f"; it fell back to '{last.target}'{lowered}, since {listed(causes)} failed"


def _failure(attempt: Attempt) -> str:
    kind = attempt.error.kind.replace("_", " ") if attempt.error else "no reply"
    return str(attempt.status) if attempt.status and attempt.status >= 300 else kind


log = logging.getLogger(__name__)

_MOST_DEFERRED = 200  # calls with a late result; any others are read from the store again


class CompletedCall(NamedTuple):
    """An earlier call, read again because a later one has brought its result, or more of it."""

    opening: PendingRequest
    exchange: Exchange
    reading: Reading
    ending: LinkRecord
    was_pending: bool


class StepReader:
    """What was recorded with an exchange goes before `config`. `shape_only` skips prices and a reply's findings."""

    def __init__(self, config: Config, recall: Recall = lambda run, step: None, shape_only: bool = False) -> None:
        self.endings = LinkIndex()
        self._prices = config.prices
        self._shape_only = shape_only
        self.requests = RequestReader(self.endings, config.rules, recall)
        self._calls = CallChecker()
        self.completed: list[CompletedCall] = []
        self._deferred: LRUCache[str, tuple[PendingRequest, Exchange]] = LRUCache(_MOST_DEFERRED)
        self._merged: LRUCache[str, Exchange] = LRUCache(_MOST_DEFERRED)  # each with what has come of its result

    def open(
        self, exchange: Exchange, body: SplitBody, run: str | None = None, placement: Placement | None = None
    ) -> tuple[PendingRequest, Prompt]:
        """`run` or the whole `placement` is given when it was chosen earlier."""
        return self.requests.open(exchange, body, run, placement)

    def read(self, opening: PendingRequest, exchange: Exchange) -> tuple[Reading, LinkRecord | None]:
        """The step as far as the exchange has got. Once it has ended, later requests can link to it.

        Afterwards, `completed` has the earlier calls whose results it has brought.
        """
        self.completed = []
        if exchange.in_flight:
            return _finished(Reading(_bare_step(opening, exchange), opening.facts), opening, exchange), None
        if merged := self._merged.get(exchange.id):  # its result came before its own connection had closed
            return self._read_ended(opening, merged, is_late=True)
        reading, ending = self._read_ended(opening, exchange, is_late=False)
        with losing_only_findings(exchange.id):
            reading = self._pass_on_result(opening, exchange, reading)
        return reading, ending

    def _read_ended(self, opening: PendingRequest, exchange: Exchange, is_late: bool) -> tuple[Reading, LinkRecord]:
        step, facts = _bare_step(opening, exchange), opening.facts
        try:
            reply = _reply_of(opening, exchange)
            step = self._with_reply(step, opening, exchange, reply)
            ending = with_handles(ending_of(step, opening, exchange, reply), opening, exchange, reply)
        except Exception as error:
            log.exception("could not read the reply of step %s; its bytes are kept", exchange.id)
            step = replace(step, error=Fault("unreadable", f"Playhead could not read this reply: {error!r}"[:500]))
            ending = ending_of(step, opening, exchange, reply := ModelResponse())
        if has_spoken(step) and not self._shape_only:
            with losing_only_findings(step.id):
                facts = self._facts(step, opening, exchange, reply)
        if exchange.limits and not step.error and not self._shape_only:
            with losing_only_findings(step.id):
                facts = replace(facts, notes=(*facts.notes, *limit_notes(exchange, step, reply)))
        facts = replace(
            facts,
            timed_out=has_timed_out(exchange),
            labelled=bool(exchange.labels.run),
            is_pending=ending.is_pending,
            has_special_rates=not self._shape_only and has_special_rates(step, exchange, reply, self._prices),
        )
        self.endings.remember(ending)
        if ending.handles:
            self._deferred[exchange.id] = opening, exchange
        return _finished(Reading(step, facts), opening, exchange, is_late), ending

    def _pass_on_result(self, opening: PendingRequest, exchange: Exchange, reading: Reading) -> Reading:
        """If this exchange has the result of an earlier call, reads that call again with it."""
        handle = opening.asked.handle if opening.asked else None
        if not handle:
            return reading
        result = result_in(exchange, handle, reading.step.rpc)
        if not result:
            return reading
        earlier = self.endings.under(named(*handle), opening.placement.run)
        if not earlier:  # there is no other step to show a failure on
            return Reading(replace(reading.step, error=reading.step.error or failure_in(result, handle)), reading.facts)
        # An MCP task's status may have come first, and its result says more.
        if earlier[-1].is_pending or reading.step.rpc == mcp.TASK_RESULT:
            self._complete(earlier[-1], exchange, handle, result)
        return Reading(replace(reading.step, error=None), reading.facts)

    def _complete(self, earlier: LinkRecord, fetch: Exchange, handle: Handle, result: bytes) -> None:
        """Reads the earlier call again, with the result that `fetch` has brought."""
        found = self._deferred.get(earlier.step) or self.requests.reopen(earlier)
        if not found:
            return
        opening, call = found
        merged = completed(call, fetch, handle, result)
        self._merged[merged.id] = merged
        reading, ending = self._read_ended(opening, merged, is_late=True)
        ending = replace(ending, handles=tuple(dict.fromkeys([named(*handle), *ending.handles])))
        self.endings.remember(ending)  # the client may ask again
        reading = self._pass_on_result(opening, merged, reading)
        self.completed.append(CompletedCall(opening, merged, reading, ending, earlier.is_pending))

    def _with_reply(self, step: Step, opening: PendingRequest, exchange: Exchange, reply: ModelResponse) -> Step:
        step = replace(step, error=error_of(exchange, reply))
        billed = opening.asked.billed if opening.asked else None
        if billed and reply.usage.input_tokens is not None:
            step = replace(step, model=billed.model, requested_model=billed.model[:_LONGEST_NAME])
        if not (opening.api or step.model):
            return step
        step = replace(step, model=(reply.model or step.model or "")[:_LONGEST_NAME] or None, usage=reply.usage)
        if not self._shape_only:
            step = with_spending(step, exchange, reply, self._prices)
        if not opening.api:
            return step
        thoughts = (part.text for part in reply.message.parts if isinstance(part, ThinkingPart) and part.text)
        return replace(
            step,
            streamed=reply.streamed,
            text=reply.message.text,
            reasoning="\n\n".join(thoughts),
            refusal=refusal_in(reply) or None,
            finish_reason=reply.finish_reason,
            tool_calls=tuple(RequestedCall(call.id, call.name, call.arguments) for call in reply.message.calls),
        )

    def _facts(self, step: Step, opening: PendingRequest, exchange: Exchange, reply: ModelResponse) -> StepFacts:
        options, rules = opening.options, opening.rules
        prompt_tokens = None if reply.billing.extras else step.usage.input_tokens
        # A conversation that never listed a tool gets them from somewhere else, such as a gateway.
        may_be_more = options.hidden_tools or not (options.tools or "tools" in step.handoff)
        notes = (
            *opening.facts.notes,
            *ending_notes(reply, options.most_output),
            *self._calls.notes(reply, options.tools, may_be_more),
            *self._cache_notes(step, opening, exchange, reply),
            *weight_notes(opening.setup, opening.size, prompt_tokens, rules.findings),
        )
        answers, side_effects = [], []
        for index, call in enumerate(step.tool_calls):
            settings = rules.tool(call.name)
            answers += [index] * is_answer(call.name, opening)
            side_effects += [index] * bool(settings.side_effects)
        return replace(
            opening.facts,
            notes=notes,
            answers=tuple(answers),
            side_effects=tuple(side_effects),
            may_answer=options.needs_a_tool
            and not side_effects
            and not any(is_answer(tool.name, opening) for tool in options.tools),
            title="" if step.module or step.tool_calls else clipped(opening.setup.system, 40),
        )

    def _cache_notes(
        self, step: Step, opening: PendingRequest, exchange: Exchange, reply: ModelResponse
    ) -> Iterator[StepFinding]:
        parent = opening.parent
        if not parent or parent.api != step.api or reply.billing.extras:
            return
        if not (lost := cache.lost_tokens(parent.usage, step.usage, step.api)):
            return
        guess = not cache.was_cached(parent.usage)  # some servers report a cache that they do not have
        if guess and opening.intact and parent.exact_setup == opening.setup.exact:
            return
        before, now = (self.requests.prompt_of(step.run, id) for id in (parent.step, step.id))
        with_the_cache = replace(reply, usage=cache.had_it_held(step.usage, lost))
        cheaper = with_spending(step, exchange, with_the_cache, self._prices).cost_usd
        wasted = None if cheaper is None or step.cost_usd is None else round(step.cost_usd - cheaper, 12)
        if before and now and (note := cache.break_note(before, now, lost, max(wasted or 0, 0) or None, guess)):
            yield note


def step_version(opening: PendingRequest, exchange: Exchange) -> PromptVersion:
    """What a step's version stands for: its request's prompt and tools, or the tools that an MCP server listed."""
    return (opening.asked and listed_setup(opening.asked, exchange)) or opening.setup


def _reply_of(opening: PendingRequest, exchange: Exchange) -> ModelResponse:
    reply, response = reply_to(opening.api, exchange), exchange.response
    is_billed = opening.asked and opening.asked.billed
    if is_billed and response and not (reply.error or response.encoded or response.clipped):
        return replace(read_billed_reply(exchange.request, response.body), complete=reply.complete)
    return reply


def _finished(reading: Reading, opening: PendingRequest, exchange: Exchange, is_late: bool = False) -> Reading:
    if opening.api:
        return Reading(with_way(reading.step, exchange), reading.facts)
    if opening.asked:
        with losing_only_findings(exchange.id):
            return with_asked(reading, opening.asked, exchange, opening.rules, is_late)
    return reading


def _bare_step(opening: PendingRequest, exchange: Exchange) -> Step:
    placement, parent, setup, model = opening.placement, opening.parent, opening.setup, opening.options.model
    if opening.asked:
        billed = opening.asked.billed
        model = billed.model if billed and billed.is_sure else None
    upstream, sent = final_destination(exchange, model)
    changed: list[Literal["prompt", "tools"]] = []
    if opening.api and parent and parent.system and opening.goes_on and not placement.retry_of:
        # Where the provider keeps the history, it may keep the setup too.
        is_kept = opening.trace.states and opening.options.hidden_tools
        changed += ["prompt"] * (parent.system != setup.system_digest and not (is_kept and not setup.system))
        changed += ["tools"] * (parent.tools != setup.tools_digest and not (is_kept and not setup.tools))
    return Step(
        id=exchange.id,
        run=placement.run,
        kind="model" if opening.api else "http",
        parent=placement.parent,
        retry_of=placement.retry_of,
        spawned_by=placement.spawned_by,
        linked_by=placement.linked_by,
        module=exchange.labels.module,
        tags=exchange.labels.tags,
        started_at=exchange.started_at,
        upstream=upstream,
        method=exchange.request.method,
        path=exchange.request.path,
        in_flight=exchange.in_flight,
        latency_ms=exchange.latency_ms,
        first_token_ms=exchange.first_token_ms,
        status=exchange.response.status if exchange.response else None,
        redacted=exchange.redacted,
        replayed=exchange.replayed,
        mocked=exchange.mocked,
        api=opening.api,
        model=sent,
        requested_model=model and model[:_LONGEST_NAME],
        version=setup.version,
        handoff=tuple(changed),
        task=opening.task,
    )


setup_in = step_version  # TEMP-ALIAS
destination = final_destination  # TEMP-ALIAS
