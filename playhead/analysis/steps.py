"""Reads an exchange into a step: its request when it arrives, and its reply when there is one."""

import logging
from collections.abc import Mapping
from datetime import timedelta

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.history import Trace, keys_after, trace_of
from playhead.analysis.linker import Ending, Linker
from playhead.analysis.prices import cost_of, has_both_counts
from playhead.analysis.tool_errors import new_outcomes
from playhead.schemas.config import Price
from playhead.schemas.exchange import Exchange, Fault
from playhead.schemas.messages import Message, Refusal, Thinking
from playhead.schemas.pieces import Cut
from playhead.schemas.runs import Api, Placement, RequestedCall, Step, ToolOutcome
from playhead.wire.apis import api_of
from playhead.wire.dialect import Prompt, Reply
from playhead.wire.errors import error_of_status
from playhead.wire.prompts import PromptReader
from playhead.wire.replies import read_reply

log = logging.getLogger(__name__)

_LONGEST_TASK = 500
_LONGEST_NAME = 300
_NO_USAGE = (
    "This stream reported no usage. Ask for it with stream_options={'include_usage': True} (LangChain: "
    "stream_usage=True; Agents SDK: ModelSettings(include_usage=True)), or set stream_usage = true under "
    "[upstreams.%s] in playhead.toml."
)
_NO_PRICE = 'No price is known for %s. Add it under [prices."%s"] in playhead.toml.'


class Opening(Struct, frozen=True):
    """What is kept of a request until its reply comes."""

    api: Api | None
    model: str | None
    task: str | None
    tool_results: tuple[ToolOutcome, ...]
    trace: Trace
    placement: Placement


class StepReader:
    def __init__(self, prices: Mapping[str, Price]) -> None:
        self.linker = Linker()
        self._prices = prices
        self._prompts = PromptReader()

    def open(
        self, exchange: Exchange, body: Cut, run: str | None = None, placement: Placement | None = None
    ) -> tuple[Opening, Prompt]:
        """`run` or the whole `placement` is given when it was chosen earlier."""
        api = api_of(exchange.request)
        try:
            prompt = self._prompts.read(api, exchange.request, body) if api else Prompt()
            trace, results = trace_of(exchange.request, prompt, body), new_outcomes(prompt)
        except Exception:  # a fault of ours in one request must not hold up those behind it
            log.exception("could not read the request of step %s; its bytes are kept", exchange.id)
            prompt = Prompt()
            trace, results = trace_of(exchange.request, prompt, body), ()
        if placement:
            self.linker.note(placement)
        placement = placement or self.linker.place(exchange, trace, run)
        task = None if placement.parent else prompt.task
        kept = replace(trace, prefixes=())
        return Opening(api, prompt.model, task and task.strip()[:_LONGEST_TASK], results, kept, placement), prompt

    def read(self, opening: Opening, exchange: Exchange) -> tuple[Step, Ending | None]:
        """The step as far as the exchange has got. Once it has ended, later requests can link to it."""
        step = _bare_step(opening, exchange)
        if exchange.in_flight:
            return step, None
        try:
            reply = _reply(opening.api, exchange)
            step = self._with_reply(step, opening, exchange, reply)
        except Exception as error:
            log.exception("could not read the reply of step %s; its bytes are kept", exchange.id)
            reply = Reply()
            step = replace(step, error=Fault("unreadable", f"Playhead could not read this reply: {error!r}"[:500]))
        talks = opening.api not in (None, "openai-embeddings")
        ending = Ending(
            step=step.id,
            placement=opening.placement,
            at=exchange.started_at + timedelta(milliseconds=exchange.latency_ms or 0),
            keys=(opening.trace.attempt,) if step.error else keys_after(opening.trace, reply) if talks else (),
            setup=opening.trace.setup,
            call_ids=frozenset(call.id for call in step.tool_calls if call.id and call.id.isprintable()),
        )
        self.linker.remember(ending)
        return step, ending

    def _with_reply(self, step: Step, opening: Opening, exchange: Exchange, reply: Reply) -> Step:
        step = replace(step, error=_error(exchange, reply))
        if not opening.api:
            return step
        parts, model = reply.message.parts, (reply.model or opening.model or "")[:_LONGEST_NAME] or None
        cost = 0.0 if exchange.replayed else cost_of(exchange, opening.api, opening.model, reply, self._prices)
        hints = []
        if reply.usage.input_tokens is None:
            if reply.streamed and opening.api == "openai-chat" and not step.error:
                hints.append(_NO_USAGE % exchange.upstream)
        elif cost is None and model and not step.error and has_both_counts(opening.api, reply.usage):
            hints.append(_NO_PRICE % (model, model))
        return replace(
            step,
            model=model,
            streamed=reply.streamed,
            text=reply.message.text,
            reasoning="\n\n".join(part.text for part in parts if isinstance(part, Thinking) and part.text),
            refusal="".join(part.text for part in parts if isinstance(part, Refusal)) or None,
            finish_reason=reply.finish_reason,
            tool_calls=tuple(RequestedCall(call.id, call.name, call.arguments) for call in reply.message.calls),
            usage=reply.usage,
            cost_usd=cost,
            hints=tuple(hints),
        )


def _bare_step(opening: Opening, exchange: Exchange) -> Step:
    return Step(
        id=exchange.id,
        run=opening.placement.run,
        kind="model" if opening.api else "http",
        parent=opening.placement.parent,
        retry_of=opening.placement.retry_of,
        linked_by=opening.placement.linked_by,
        module=exchange.labels.module,
        tags=exchange.labels.tags,
        started_at=exchange.started_at,
        upstream=exchange.upstream,
        method=exchange.request.method,
        path=exchange.request.path,
        in_flight=exchange.in_flight,
        latency_ms=exchange.latency_ms,
        first_token_ms=exchange.first_token_ms,
        status=exchange.response.status if exchange.response else None,
        redacted=exchange.redacted,
        replayed=exchange.replayed,
        api=opening.api,
        model=opening.model and opening.model[:_LONGEST_NAME],
        task=opening.task,
        tool_results=opening.tool_results,
    )


def said_in(exchange: Exchange) -> Message | None:
    """What the model said, if this is a call that a model answered."""
    api = api_of(exchange.request)
    reply = _reply(api, exchange) if api and api != "openai-embeddings" else None
    return reply.message if reply and reply.message.parts else None


def _reply(api: Api | None, exchange: Exchange) -> Reply:
    response = exchange.response
    if response is None:
        return Reply(complete=False)
    if response.status >= (300 if api else 400):
        return Reply(error=error_of_status(response.status, b"" if response.encoded else response.body))
    if api and (response.encoded or response.clipped):
        why = "is over the size limit" if response.clipped else "could not be decompressed within the size limit"
        return Reply(error=Fault("unreadable", f"the reply {why}, so it was relayed but not read"))
    return read_reply(api, response.body) if api else Reply(complete=exchange.fault is None)


def _error(exchange: Exchange, reply: Reply) -> Fault | None:
    fault = exchange.fault
    if fault and fault.kind == "abandoned" and reply.complete and not reply.error:
        return None  # the client left with the whole answer
    if fault and (fault.kind == "unreachable" or not reply.error or reply.error.kind == "unreadable"):
        return fault
    if reply.error or reply.complete:
        return reply.error
    return Fault("stream_cut", "the stream ended without its terminal event")
