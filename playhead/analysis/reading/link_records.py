"""Builds the `LinkRecord` of a step that has ended, by which later requests find that step."""

from msgspec.structs import replace

from playhead.analysis.digests import hash_strings
from playhead.analysis.linking import clues
from playhead.analysis.linking.history import continuation_keys, response_id_key
from playhead.analysis.linking.index import LinkRecord, OpenCall
from playhead.analysis.linking.linker import identify_caller, shortened_retry_key
from playhead.analysis.linking.tool_traffic import requested_values
from playhead.analysis.reading.requests import PendingRequest
from playhead.analysis.reading.responses import (
    MAX_NAME_CHARS,
)
from playhead.analysis.reading.tool_results import call_digest
from playhead.analysis.shell.commands import find_searches
from playhead.schemas.exchange import Exchange
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.messages import ToolCallPart
from playhead.schemas.steps import Step, Usage
from playhead.wire.errors import is_context_too_long
from playhead.wire.late_results import Handle, find_mcp_handles
from playhead.wire.mcp import parse_tool_outcome
from playhead.wire.neutral import Finish, ModelResponse
from playhead.wire.providers.registry import is_conversational

ANSWER_TOOLS = ("final_answer", "final_result")  # the prefixes that frameworks give to a tool for the final answer


def build_link_record(step: Step, request: PendingRequest, exchange: Exchange, response: ModelResponse) -> LinkRecord:
    """Build a step's `LinkRecord`. A failed step gets the keys by which a retry finds it, and a successful turn gets
    the keys by which the next turn finds it.
    """
    record = LinkRecord(
        step=step.id,
        placement=request.placement,
        ended_at=step.ended_at,
        keys=(),
        setup=request.digest.setup,
        trace_id=clues.trace_key(exchange.request.headers),
        caller=identify_caller(exchange, request.options),
    )
    if step.error:
        keys = [request.digest.attempt_key]
        if is_context_too_long(step.error):
            keys.append(shortened_retry_key(request.digest, request.version))
        return replace(
            record,
            keys=tuple(keys),
            previous_turn=request.previous_turn,
            request_size=request.digest.size,
            was_refused=exchange.refused,
        )
    if request.wire_call and request.wire_call.is_compaction:
        summaries = tuple(clues.compaction_keys(response.message))
        return replace(record, keys=(response_id_key(response.id),), unique_keys=summaries, is_compaction=True)
    if is_conversational(step.api):
        return _with_turn(record, step, request, response)
    return record


def _with_turn(record: LinkRecord, step: Step, request: PendingRequest, response: ModelResponse) -> LinkRecord:
    message = response.message
    calls = message.calls
    keys = continuation_keys(request.digest, response)
    if request.transfer_key and clues.has_transfer_tool(call.name for call in calls):
        keys += (request.transfer_key,)
    # Some servers build an id from the tool's name and a counter, so the name must not make it look random.
    unique_ids = [call.id for call in calls if call.id and clues.is_unique_id(call.id.replace(call.name, ""))]
    # The usage is kept to estimate the size of the prompt cache. Separately billed tokens would distort the estimate.
    usage = Usage() if response.billing.extras else step.usage
    return replace(
        record,
        keys=keys,
        unique_keys=(
            *map(clues.call_id_key, unique_ids),
            *clues.signature_keys(message),
            *clues.compaction_keys(message),
        ),
        calls=tuple(_open_call(call, request) for call in calls),
        history=request.digest.history,
        snippets=clues.response_snippets(message),
        last_message=request.last_message,
        previous_turn=request.previous_turn,
        conversation_start=request.conversation_start,
        system=request.version.system_digest,
        tools=request.version.tools_digest,
        exact_version=request.version.exact_digest,
        api=step.api,
        usage=usage,
    )


def _open_call(call: ToolCallPart, request: PendingRequest) -> OpenCall:
    # A final answer starts no sub-agent. A forced call also counts as an answer, but may still start a sub-agent.
    may_start_sub_agent = request.options.forces_a_tool or not is_answer_tool(call.name, request)
    return OpenCall(
        id_key=clues.call_id_key(call.id) if call.id else b"",
        name=replace_surrogates(call.name[:MAX_NAME_CHARS]),
        digest=call_digest(call),
        argument_keys=clues.argument_keys(call) if may_start_sub_agent else (),
        values=requested_values(call.arguments),
        searches=find_searches(call.name, call.arguments),
    )


def with_result_handles(
    record: LinkRecord, request: PendingRequest, exchange: Exchange, response: ModelResponse
) -> LinkRecord:
    """Add the keys by which a later request may fetch the result of a background response or an MCP task."""
    if response.in_background and response.id:
        key = hash_strings(*Handle("response", response.id))
        return replace(record, handle_keys=(key,), is_pending=response.finish is Finish.PENDING)
    if not request.wire_call or not request.wire_call.rpc:
        return record
    handles = find_mcp_handles(exchange, request.wire_call.rpc)
    if not handles:
        return record
    has_result = exchange.response and parse_tool_outcome("mcp", exchange.response.body)
    return replace(record, handle_keys=tuple(hash_strings(*handle) for handle in handles), is_pending=not has_result)


def is_answer_tool(name: str, request: PendingRequest) -> bool:
    """Whether a call to this tool is the model's final answer, so that no result is expected.

    The tool's `answer` setting decides. Without that setting, the request must force the tool, or the tool's name must
    start with one of `ANSWER_TOOLS`.
    """
    configured = request.rules.tool(name).answer
    if configured is not None:
        return configured
    return request.options.forces_a_tool or name.startswith(ANSWER_TOOLS)
