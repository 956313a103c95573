"""Makes the record of a finished step by which later requests are linked to it."""

from msgspec.structs import replace

from playhead.analysis.digests import named
from playhead.analysis.linking import clues
from playhead.analysis.linking import clues as likeness
from playhead.analysis.linking.history import keys_after
from playhead.analysis.linking.index import LinkRecord, OpenCall
from playhead.analysis.linking.linker import caller_of, shorter_key
from playhead.analysis.reading.requests import PendingRequest
from playhead.analysis.reading.tool_results import call_digest
from playhead.schemas.apis import converses
from playhead.schemas.exchange import Exchange
from playhead.schemas.jsontext import encodable
from playhead.schemas.runs import Step, Usage
from playhead.wire.errors import is_overflow
from playhead.wire.finish_reasons import Finish
from playhead.wire.late_results import Handle, handles_in_mcp_reply
from playhead.wire.mcp import outcome_in
from playhead.wire.providers.base import ModelResponse

ANSWER_TOOLS = ("final_answer", "final_result")

_LONGEST_NAME = 300


def ending_of(step: Step, opening: PendingRequest, exchange: Exchange, reply: ModelResponse) -> LinkRecord:
    trace, calls = opening.trace, reply.message.calls
    keys = (trace.attempt, *[shorter_key(trace, opening.setup)] * is_overflow(step.error)) if step.error else ()
    trace_id = clues.trace_id_of(exchange.request.headers)
    caller = caller_of(exchange, opening.options)
    bare = LinkRecord(step.id, opening.placement, step.ended_at, keys, trace.setup, trace_id=trace_id, caller=caller)
    compactions = clues.compaction_keys(reply.message)
    if opening.asked and opening.asked.is_compaction and not step.error:
        return replace(bare, keys=(named("reply", reply.id),), proofs=tuple(compactions), is_compaction=True)
    if not has_spoken(step):
        return replace(bare, prior=opening.prior, size=trace.size, was_refused=exchange.refused) if step.error else bare
    handoff = opening.handoff if clues.hands_off(call.name for call in calls) else None
    unique = (clues.id_key(call.id) for call in calls if call.id and clues.is_unique(call.id.replace(call.name, "")))
    return replace(
        bare,
        keys=(*keys_after(trace, reply), *filter(None, [handoff])),
        proofs=(*unique, *clues.signature_keys(reply.message), *compactions),
        calls=tuple(
            OpenCall(
                clues.id_key(call.id) if call.id else b"",
                encodable(call.name[:_LONGEST_NAME]),
                call_digest(call),
                ()
                if is_answer(call.name, opening) and not opening.options.forces_a_tool
                else clues.argument_keys(call),
                likeness.asked_values(call.arguments),
            )
            for call in calls
        ),
        settled=trace.settled,
        marks=clues.marks_of(reply.message),
        last=opening.last,
        prior=opening.prior,
        opening=opening.first,
        system=opening.setup.system_digest,
        tools=opening.setup.tools_digest,
        exact_setup=opening.setup.exact,
        api=step.api,
        usage=Usage() if reply.billing.extras else step.usage,  # it is kept for the size of the prompt's cache
    )


def with_handles(ending: LinkRecord, opening: PendingRequest, exchange: Exchange, reply: ModelResponse) -> LinkRecord:
    """With what a later request may name to get this call's result."""
    if reply.in_background and reply.id:
        is_pending = reply.finish is Finish.PENDING
        return replace(ending, handles=(named(*Handle("response", reply.id)),), is_pending=is_pending)
    if opening.asked and opening.asked.rpc and (handles := handles_in_mcp_reply(exchange, opening.asked.rpc)):
        has_a_result = exchange.response and outcome_in("mcp", exchange.response.body)
        return replace(ending, handles=tuple(named(*handle) for handle in handles), is_pending=not has_a_result)
    return ending


def is_answer(name: str, opening: PendingRequest) -> bool:
    said = opening.rules.tool(name).answer
    return opening.options.forces_a_tool or name.startswith(ANSWER_TOOLS) if said is None else said


def has_spoken(step: Step) -> bool:
    return not step.error and converses(step.api)
