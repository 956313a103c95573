"""Reads exchanges into steps: the request when it arrives, and the response when it has ended.

Some calls get their result on a later request of the same run: a background response, an MCP task, or an MCP stream
that the client resumes. The result then goes on the step that began the work, which is read again. The later request
stays a plain HTTP step.
"""

import logging
from typing import Literal, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from playhead.analysis.budgets import check_budget_coverage
from playhead.analysis.digests import hash_strings
from playhead.analysis.formatting import shorten
from playhead.analysis.identity import identify
from playhead.analysis.linking.index import LinkIndex, LinkRecord
from playhead.analysis.pricing import has_special_rates, with_cost
from playhead.analysis.reading import prompt_findings
from playhead.analysis.reading.ending_tools import is_ending_tool
from playhead.analysis.reading.link_records import build_link_record, is_answer_tool, with_result_handles
from playhead.analysis.reading.requests import LoadRequest, PendingRequest, RequestReader, ignore_analysis_errors
from playhead.analysis.reading.responses import (
    call_error,
    check_finish,
    client_timed_out,
    final_destination,
    limit_name,
    read_response,
    refusal_text,
    with_routing,
)
from playhead.analysis.reading.tool_calls import CallChecker, listed_tools_version, with_wire_call
from playhead.analysis.spending import check_limit_coverage
from playhead.analysis.versions import PromptVersion
from playhead.formats.pieces import SplitBody
from playhead.schemas.exchange import Exchange, Fault
from playhead.schemas.messages import ThinkingPart
from playhead.schemas.readings import Reading, StepFacts, StepFinding
from playhead.schemas.runs import UNCHECKED_TAG
from playhead.schemas.settings import Config
from playhead.schemas.spans import NO_CONTENT, NO_CONTENT_HINT
from playhead.schemas.steps import Placement, RequestedCall, Step
from playhead.wire import mcp
from playhead.wire.billed_calls import parse_billed_response
from playhead.wire.late_results import Handle, complete_exchange, extract_result, find_failure
from playhead.wire.neutral import ModelResponse, Prompt
from playhead.wire.providers.registry import is_conversational

log = logging.getLogger(__name__)

_MAX_AWAITING_CALLS = 200  # any older call that gets a late result is loaded from the store


class CompletedCall(NamedTuple):
    """An earlier call that was read again, because a later request brought its result or more of it."""

    request: PendingRequest
    exchange: Exchange
    reading: Reading
    record: LinkRecord
    was_pending: bool


class StepReader:
    """Turns exchanges into steps. Call `open` when a request arrives, and `read` whenever its step is needed.

    Prices and rules that were recorded with an exchange take precedence over `config`. With `shape_only`, the reader
    skips prices and the findings about responses, and still gives each step its links and calls.
    """

    def __init__(
        self, config: Config, load_request: LoadRequest = lambda run, step: None, shape_only: bool = False
    ) -> None:
        self.index = LinkIndex()
        self.requests = RequestReader(self.index, config.rules, load_request)
        self.completed: list[CompletedCall] = []  # the earlier calls that the latest `read` brought results for
        self._prices = config.prices
        self._shape_only = shape_only
        self._call_checker = CallChecker()
        self._awaiting_result: LRUCache[str, tuple[PendingRequest, Exchange]] = LRUCache(_MAX_AWAITING_CALLS)
        self._with_late_result: LRUCache[str, Exchange] = LRUCache(_MAX_AWAITING_CALLS)

    def open(
        self, exchange: Exchange, body: SplitBody, run: str | None = None, placement: Placement | None = None
    ) -> tuple[PendingRequest, Prompt]:
        """Read a request. `run`, or the whole `placement`, is given when it was chosen earlier."""
        return self.requests.open(exchange, body, run, placement)

    def read(self, request: PendingRequest, exchange: Exchange) -> tuple[Reading, LinkRecord | None]:
        """Read a step from the current state of its exchange. Once the exchange has ended, also return the record that
        later requests can link to.
        """
        self.completed = []
        if exchange.in_flight:
            reading = Reading(_build_step(request, exchange), _mark_simulated(request.facts, exchange))
            return _with_call_details(reading, request, exchange, is_late=False), None
        if merged := self._with_late_result.get(exchange.id):  # its result came before its own connection closed
            return self._read_ended(request, merged, is_late=True)
        reading, record = self._read_ended(request, exchange, is_late=False)
        with ignore_analysis_errors(exchange.id):
            reading = self._deliver_late_result(request, exchange, reading)
        return reading, record

    def _read_ended(self, request: PendingRequest, exchange: Exchange, is_late: bool) -> tuple[Reading, LinkRecord]:
        step = _build_step(request, exchange)
        try:
            response = _parse_response(request, exchange)
            step = self._with_response(step, request, exchange, response)
            record = build_link_record(step, request, exchange, response)
            record = with_result_handles(record, request, exchange, response)
        except Exception as error:
            log.exception("could not read the response of step %s; its bytes are kept", exchange.id)
            response = ModelResponse()
            step = replace(step, error=Fault("unreadable", f"Playhead could not read this reply: {error!r}"[:500]))
            record = build_link_record(step, request, exchange, response)

        facts = request.facts
        if not self._shape_only and not step.error:
            facts = self._read_response_facts(step, request, exchange, response)
        facts = replace(
            facts,
            timed_out=client_timed_out(exchange),
            labelled=bool(exchange.labels.run),
            is_pending=record.is_pending,
            has_special_rates=not self._shape_only and has_special_rates(step, exchange, response, self._prices),
        )
        self.index.remember(record)
        if record.handle_keys:
            self._awaiting_result[exchange.id] = request, exchange
        return _with_call_details(Reading(step, _mark_simulated(facts, exchange)), request, exchange, is_late), record

    def _with_response(self, step: Step, request: PendingRequest, exchange: Exchange, response: ModelResponse) -> Step:
        step = replace(step, error=call_error(exchange, response))
        billed = request.wire_call.billed if request.wire_call else None
        if billed and response.usage.input_tokens is not None:  # the usage shows that this HTTP call is paid for
            step = replace(step, model=billed.model, requested_model=limit_name(billed.model))
        if not request.api and not step.model:
            return step
        step = replace(step, model=limit_name(response.model or step.model) or None, usage=response.usage)
        if not self._shape_only:
            step = with_cost(step, exchange, response, self._prices)
        if not request.api:
            return step
        if step.tags.get(UNCHECKED_TAG) == NO_CONTENT:
            step = replace(step, hints=(*step.hints, NO_CONTENT_HINT))
        message = response.message
        return replace(
            step,
            streamed=response.streamed,
            text=message.text,
            reasoning="\n\n".join(part.text for part in message.parts if isinstance(part, ThinkingPart) and part.text),
            refusal=refusal_text(response) or None,
            finish_reason=response.finish_reason,
            tool_calls=tuple(RequestedCall(call.id, call.name, call.arguments) for call in message.calls),
        )

    def _read_response_facts(
        self, step: Step, request: PendingRequest, exchange: Exchange, response: ModelResponse
    ) -> StepFacts:
        """Add what a successful response shows to the facts of its request."""
        facts = request.facts
        if is_conversational(step.api):
            with ignore_analysis_errors(step.id):
                findings = self._check_response(step, request, exchange, response)
                facts = replace(_with_call_facts(facts, step, request), notes=(*facts.notes, *findings))
        if exchange.limits:
            with ignore_analysis_errors(step.id):
                facts = replace(facts, notes=(*facts.notes, *check_limit_coverage(exchange, step, response)))
        if exchange.budgeted:
            facts = replace(facts, notes=(*facts.notes, *check_budget_coverage(step)))
        return facts

    def _check_response(
        self, step: Step, request: PendingRequest, exchange: Exchange, response: ModelResponse
    ) -> list[StepFinding]:
        options = request.options
        # A conversation that has never listed a tool gets its tools from somewhere else, such as a gateway.
        has_listed_tools = bool(options.tools) or "tools" in step.handoff
        allow_unlisted = options.hidden_tools or not has_listed_tools
        # Tokens that are billed separately say nothing about the size of this prompt.
        input_tokens = None if response.billing.extras else step.usage.input_tokens
        findings = [
            check_finish(response, options.max_output_tokens),
            *self._call_checker.check(response.message.calls, options.tools, allow_unlisted),
            self._check_cache(step, request, exchange, response),
        ]
        if not request.coding_agent:  # its user has not written the prompt or the tools, and cannot shorten them
            settings = request.rules.findings
            findings += prompt_findings.check_prompt_size(request.version, request.text_bytes, input_tokens, settings)
        return [finding for finding in findings if finding]

    def _check_cache(
        self, step: Step, request: PendingRequest, exchange: Exchange, response: ModelResponse
    ) -> StepFinding | None:
        """Return a finding if a change since the parent's request made this request miss the prompt cache."""
        parent = request.parent
        if not parent or parent.api != step.api or response.billing.extras:
            return None
        missed = prompt_findings.count_missed_cache_tokens(parent.usage, step.usage, step.api)
        if not missed:
            return None
        is_guess = not prompt_findings.used_cache(parent.usage)  # some servers report a cache that they do not have
        if is_guess and request.is_history_intact and parent.exact_version == request.version.exact_digest:
            return None
        before = self.requests.load_prompt(step.run, parent.step)
        after = self.requests.load_prompt(step.run, step.id)
        if not before or not after:
            return None
        with_hit = replace(response, usage=prompt_findings.usage_with_cache_hit(step.usage, missed))
        cost_with_hit = with_cost(step, exchange, with_hit, self._prices).cost_usd
        extra_cost = _extra_cost(step.cost_usd, cost_with_hit)
        finding = prompt_findings.explain_cache_miss(before, after, missed, extra_cost, is_guess)
        if finding and finding.pattern == "system" and request.coding_agent:
            return None
        return finding

    def _deliver_late_result(self, request: PendingRequest, exchange: Exchange, reading: Reading) -> Reading:
        """If this exchange fetched an earlier call's result, complete that call. Return this exchange's reading."""
        handle = request.wire_call.handle if request.wire_call else None
        if not handle:
            return reading
        step = reading.step
        result = extract_result(exchange, handle, step.rpc)
        if not result:
            return reading
        records = self.index.find_in_run(hash_strings(*handle), request.placement.run)
        if not records:  # there is no other step to show a failure on
            return Reading(replace(step, error=step.error or find_failure(exchange, result, handle)), reading.facts)
        # An MCP task's status may have completed the call already, but its result says more.
        if records[-1].is_pending or step.rpc == mcp.TASK_RESULT:
            self._complete(records[-1], exchange, handle, result)
        return Reading(replace(step, error=None), reading.facts)

    def _complete(self, earlier: LinkRecord, fetch: Exchange, handle: Handle, result: bytes) -> None:
        """Read an earlier call again, with the result that `fetch` has brought."""
        call = self._awaiting_result.get(earlier.step) or self.requests.reopen(earlier)
        if not call:
            return
        request, exchange = call
        merged = complete_exchange(exchange, fetch, handle, result)
        self._with_late_result[merged.id] = merged
        reading, record = self._read_ended(request, merged, is_late=True)
        # The handle stays valid, because the client may ask again.
        record = replace(record, handle_keys=tuple(dict.fromkeys([hash_strings(*handle), *record.handle_keys])))
        self.index.remember(record)
        reading = self._deliver_late_result(request, merged, reading)  # that call may itself have been a fetch
        self.completed.append(CompletedCall(request, merged, reading, record, earlier.is_pending))


def step_version(request: PendingRequest, exchange: Exchange) -> PromptVersion:
    """Return what a step's `version` stands for: its prompt and tools, or the tools that an MCP server listed."""
    if request.wire_call:
        return listed_tools_version(request.wire_call, exchange) or request.version
    return request.version


def _build_step(request: PendingRequest, exchange: Exchange) -> Step:
    """Build a step from everything that does not depend on parsing the response."""
    placement = request.placement
    requested_model = _requested_model(request)
    upstream, model = final_destination(exchange, requested_model)
    identity = identify(exchange.labels, request.options)
    return Step(
        id=exchange.id,
        run=placement.run,
        kind="model" if request.api else "http",
        parent=placement.parent,
        retry_of=placement.retry_of,
        spawned_by=placement.spawned_by,
        linked_by=placement.linked_by,
        module=exchange.labels.module,
        tags=exchange.labels.tags,
        user=identity.user,
        session=identity.session,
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
        simulated=exchange.simulated or exchange.simulated_user,
        from_span=exchange.from_span,
        api=request.api,
        model=model,
        requested_model=limit_name(requested_model),
        version=request.version.id,
        handoff=_find_agent_changes(request),
        task=request.task,
    )


def _mark_simulated(facts: StepFacts, exchange: Exchange) -> StepFacts:
    """Mark the tool results in a request that a simulator made up."""
    if not exchange.simulated_results:
        return facts
    results = (replace(result, simulated=result.call in exchange.simulated_results) for result in facts.results)
    return replace(facts, results=tuple(results))


def _requested_model(request: PendingRequest) -> str | None:
    if not request.wire_call:
        return request.options.model
    billed = request.wire_call.billed
    return billed.model if billed and billed.is_sure else None


def _find_agent_changes(request: PendingRequest) -> tuple[Literal["prompt", "tools"], ...]:
    """List what differs from the parent's prompt version. Any difference marks an agent transfer."""
    parent = request.parent
    if not request.api or not parent or not parent.system or request.only_quotes_parent or request.placement.retry_of:
        return ()
    version = request.version
    # A provider that stores the history may store the prompt and tools too, so leaving them out changes nothing.
    may_omit = request.digest.state_keys and request.options.hidden_tools
    changes: list[Literal["prompt", "tools"]] = []
    if parent.system != version.system_digest and (version.system or not may_omit):
        changes.append("prompt")
    if parent.tools != version.tools_digest and (version.tools or not may_omit):
        changes.append("tools")
    return tuple(changes)


def _parse_response(request: PendingRequest, exchange: Exchange) -> ModelResponse:
    """Parse the response of a model call, or the usage of another call that a provider bills."""
    parsed = read_response(request.api, exchange)
    is_billed = request.wire_call and request.wire_call.billed
    raw = exchange.response
    if not is_billed or parsed.error or not raw or raw.encoded or raw.clipped:
        return parsed
    return replace(parse_billed_response(exchange.request, raw.body), complete=parsed.complete)


def _with_call_details(reading: Reading, request: PendingRequest, exchange: Exchange, is_late: bool) -> Reading:
    """Add the routing of a model call, or the tool call or MCP method of any other exchange."""
    if not request.wire_call:
        return Reading(with_routing(reading.step, exchange), reading.facts)
    with ignore_analysis_errors(exchange.id):
        return with_wire_call(reading, request.wire_call, exchange, request.rules, is_late)
    return reading


def _with_call_facts(facts: StepFacts, step: Step, request: PendingRequest) -> StepFacts:
    """Note which of a response's tool calls are its answer, which end the run, and which have side effects."""
    names = [call.name for call in step.tool_calls]
    answers = tuple(position for position, name in enumerate(names) if is_answer_tool(name, request))
    endings = tuple(position for position, name in enumerate(names) if _ends_the_run(name, request))
    settings = [request.rules.tool(name).side_effects for name in names]
    side_effects = tuple(position for position, setting in enumerate(settings) if setting)
    read_only = tuple(position for position, setting in enumerate(settings) if setting is False)
    may_answer = (
        request.options.needs_a_tool
        and not side_effects
        and not any(is_answer_tool(tool.name, request) for tool in request.options.tools)
    )
    title = "" if step.module or names else shorten(request.version.system, 40)
    return replace(
        facts,
        answers=answers,
        endings=endings,
        side_effects=side_effects,
        read_only=read_only,
        may_answer=may_answer,
        title=title,
    )


def _ends_the_run(name: str, request: PendingRequest) -> bool:
    if request.rules.tool(name).answer is not None:  # the setting says whether the tool needs a result
        return False
    description = next((tool.description for tool in request.options.tools if tool.name == name), None)
    return description is not None and is_ending_tool(name, description)


def _extra_cost(cost: float | None, lower_cost: float | None) -> float | None:
    if cost is None or lower_cost is None:
        return None
    difference = round(cost - lower_cost, 12)
    return difference if difference > 0 else None
