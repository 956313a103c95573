"""How a reply ended: in an error, cut short at its limit, as a refusal, or for a reason that is no success."""

from collections.abc import Iterator

from playhead.analysis.formatting import clipped
from playhead.schemas.apis import Api, converses
from playhead.schemas.exchange import OWN_REPLIES, Exchange, Fault, header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Message, RefusalPart
from playhead.schemas.readings import StepFinding
from playhead.wire.errors import error_of_status
from playhead.wire.finish_reasons import KNOWN_REASONS, Finish
from playhead.wire.providers.base import ModelResponse
from playhead.wire.providers.registry import api_of
from playhead.wire.responses import read_reply

_PATIENCE_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")  # in seconds
_PROBE = 2  # a limit this low asks for a label or a sign of life, and is meant to be reached


def read_response(api: Api | None, exchange: Exchange) -> ModelResponse:
    response = exchange.response
    if response is None:
        return ModelResponse(complete=False)
    if response.status >= (300 if api else 400):
        return ModelResponse(error=error_of_status(response.status, b"" if response.encoded else response.body))
    if api and (response.encoded or response.clipped):
        why = "is over the size limit" if response.clipped else "could not be decompressed within the size limit"
        return ModelResponse(error=Fault("unreadable", f"the reply {why}, so it was relayed but not read"))
    return read_reply(api, response.body) if api else ModelResponse(complete=exchange.fault is None)


def response_message(exchange: Exchange) -> Message | None:
    """What the model said, if this is a call that a model answered."""
    api = api_of(exchange.request)
    reply = read_response(api, exchange) if converses(api) else None
    return reply.message if reply and reply.message.parts else None


def call_error(exchange: Exchange, reply: ModelResponse) -> Fault | None:
    fault = exchange.fault
    if fault and fault.kind == "abandoned" and reply.complete and not reply.error:
        return None  # the client left with the whole answer
    if fault and (fault.kind in OWN_REPLIES or not reply.error or reply.error.kind == "unreadable"):
        return fault
    if reply.error or reply.complete:
        return reply.error
    return Fault("stream_cut", "the stream ended without its terminal event")


def has_timed_out(exchange: Exchange) -> bool:
    """OpenAI's and Anthropic's SDKs say in a header how long they will wait."""
    if not exchange.fault or exchange.fault.kind != "abandoned":
        return False
    said = (loads_or_none(header(exchange.request.headers, name) or "") for name in _PATIENCE_HEADERS)
    return any(isinstance(limit, int | float) and 0 < limit * 900 <= (exchange.latency_ms or 0) for limit in said)


def refusal_in(reply: ModelResponse) -> str:
    return "".join(part.text for part in reply.message.parts if isinstance(part, RefusalPart))


def ending_notes(reply: ModelResponse, most_output: int | None) -> Iterator[StepFinding]:
    reason = reply.ending
    said, used = reply.message.text, reply.usage.output_tokens
    if reply.finish is Finish.TRUNCATED:
        if most_output is not None and most_output <= _PROBE:
            return
        limit = f" after {used:,} tokens" if used else ""
        where = "" if said or reply.message.calls else ", before any of the answer"
        evidence = f"finish reason {reason}" + (f"; it ends with: …{said[-200:]}" if said else "")
        yield StepFinding("truncated", "strategy", f"the reply was cut off at its limit{limit}{where}", evidence)
    elif refused := refusal_in(reply):
        yield StepFinding("refusal", "fatal", f"the model refused: {clipped(refused, 200)}", clipped(refused, 1000))
    elif reply.finish is Finish.FILTERED:
        evidence = f"finish reason {reason}" + (f"; it said: {clipped(said, 500)}" if said else "")
        yield StepFinding("refusal", "fatal", f"the provider refused or blocked the reply ({reason})", evidence, reason)
    elif reason == "MALFORMED_FUNCTION_CALL":
        yield StepFinding("bad_arguments", "strategy", "the provider could not parse the model's tool call", "")
    elif reply.finish is Finish.FAILED or (reply.finish is Finish.PENDING and not reply.in_background):
        is_known = reason.lower() in KNOWN_REASONS
        meaning = "so it is not a whole answer" if is_known else "which is not known to mean a whole answer"
        message = f"the reply ended as {clipped(reason, 100)}, {meaning}"
        yield StepFinding("failed_reply", "strategy", message, clipped(said, 500), reason[:100], guess=not is_known)


reply_to = read_response  # TEMP-ALIAS
said_in = response_message  # TEMP-ALIAS
error_of = call_error  # TEMP-ALIAS
