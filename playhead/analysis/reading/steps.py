"""Reads an exchange into a step: its request when it arrives, and its reply when there is one."""

import logging
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from playhead.analysis.linking import clues, likeness
from playhead.analysis.linking.endings import Ending, Endings, OpenCall
from playhead.analysis.linking.history import keys_after
from playhead.analysis.linking.linker import caller_of, shorter_key
from playhead.analysis.reading import cache
from playhead.analysis.reading.calls import CallChecker
from playhead.analysis.reading.prices import cost_of, has_both_counts
from playhead.analysis.reading.replies import ending_notes, error_of, has_timed_out, refusal_in, reply_to
from playhead.analysis.reading.requests import Opening, Recall, RequestReader, losing_only_findings
from playhead.analysis.reading.results import call_digest
from playhead.analysis.reading.ways import destination, with_way
from playhead.analysis.reading.weight import weight_notes
from playhead.analysis.reading.wire_calls import listed_setup, with_asked
from playhead.analysis.setups import Setup
from playhead.analysis.spending import limit_notes
from playhead.analysis.wording import clipped
from playhead.schemas.apis import converses
from playhead.schemas.config import Config
from playhead.schemas.exchange import Exchange, Fault
from playhead.schemas.jsontext import encodable
from playhead.schemas.messages import Thinking
from playhead.schemas.pieces import Cut
from playhead.schemas.readings import Facts, Note, Reading
from playhead.schemas.runs import Placement, RequestedCall, Step
from playhead.wire.dialect import Prompt, Reply
from playhead.wire.errors import is_overflow

log = logging.getLogger(__name__)

_LONGEST_NAME = 300
ANSWER_TOOLS = ("final_answer", "final_result")
_NO_USAGE = (
    "This stream reported no usage. Ask for it with stream_options={'include_usage': True} (LangChain: "
    "stream_usage=True; Agents SDK: ModelSettings(include_usage=True)), or set stream_usage = true under "
    "[upstreams.%s] in playhead.toml."
)
_NO_PRICE = 'No price is known for %s. Add it under [prices."%s"] in playhead.toml, and run `playhead reindex`.'


class StepReader:
    """What was recorded with an exchange goes before `config`. `shape_only` skips prices and a reply's findings."""

    def __init__(self, config: Config, recall: Recall = lambda run, step: None, shape_only: bool = False) -> None:
        self.endings = Endings()
        self._prices = config.prices
        self._shape_only = shape_only
        self.requests = RequestReader(self.endings, config.rules, recall)
        self._calls = CallChecker()

    def open(
        self, exchange: Exchange, body: Cut, run: str | None = None, placement: Placement | None = None
    ) -> tuple[Opening, Prompt]:
        """`run` or the whole `placement` is given when it was chosen earlier."""
        return self.requests.open(exchange, body, run, placement)

    def read(self, opening: Opening, exchange: Exchange) -> tuple[Reading, Ending | None]:
        """The step as far as the exchange has got. Once it has ended, later requests can link to it."""
        step, facts = _bare_step(opening, exchange), opening.facts
        if exchange.in_flight:
            return _finished(Reading(step, facts), opening, exchange), None
        try:
            reply = reply_to(opening.api, exchange)
            step = self._with_reply(step, opening, exchange, reply)
            ending = _ending(step, opening, exchange, reply)
        except Exception as error:
            log.exception("could not read the reply of step %s; its bytes are kept", exchange.id)
            step = replace(step, error=Fault("unreadable", f"Playhead could not read this reply: {error!r}"[:500]))
            ending = _ending(step, opening, exchange, reply := Reply())
        if _has_spoken(step) and not self._shape_only:
            with losing_only_findings(step.id):
                facts = self._facts(step, opening, exchange, reply)
        if exchange.limits and not step.error and not self._shape_only:
            with losing_only_findings(step.id):
                facts = replace(facts, notes=(*facts.notes, *limit_notes(exchange, step, reply)))
        facts = replace(facts, timed_out=has_timed_out(exchange), labelled=bool(exchange.labels.run))
        self.endings.remember(ending)
        return _finished(Reading(step, facts), opening, exchange), ending

    def _cost(self, opening: Opening, exchange: Exchange, reply: Reply) -> float | None:
        if not opening.api or self._shape_only:
            return None
        return 0.0 if exchange.replayed else cost_of(exchange, opening.api, opening.options.model, reply, self._prices)

    def _with_reply(self, step: Step, opening: Opening, exchange: Exchange, reply: Reply) -> Step:
        step = replace(step, error=error_of(exchange, reply))
        if not opening.api:
            return step
        parts, model = reply.message.parts, (reply.model or step.model or "")[:_LONGEST_NAME] or None
        cost, hints = self._cost(opening, exchange, reply), []
        if reply.usage.input_tokens is None:
            if reply.streamed and opening.api == "openai-chat" and not step.error:
                hints.append(_NO_USAGE % step.upstream)
        elif cost is None and model and not step.error and has_both_counts(opening.api, reply.usage):
            hints.append(_NO_PRICE % (model, model))
        return replace(
            step,
            model=model,
            streamed=reply.streamed,
            text=reply.message.text,
            reasoning="\n\n".join(part.text for part in parts if isinstance(part, Thinking) and part.text),
            refusal=refusal_in(reply) or None,
            finish_reason=reply.finish_reason,
            tool_calls=tuple(RequestedCall(call.id, call.name, call.arguments) for call in reply.message.calls),
            usage=reply.usage,
            cost_usd=cost,
            hints=tuple(hints),
        )

    def _facts(self, step: Step, opening: Opening, exchange: Exchange, reply: Reply) -> Facts:
        options, rules = opening.options, opening.rules
        # A conversation that never listed a tool gets them from somewhere else, such as a gateway.
        may_be_more = options.hidden_tools or not (options.tools or "tools" in step.handoff)
        notes = (
            *opening.facts.notes,
            *ending_notes(reply, options.most_output),
            *self._calls.notes(reply, options.tools, may_be_more),
            *self._cache_notes(step, opening, exchange, reply),
            *weight_notes(opening.setup, opening.size, step.usage.input_tokens, rules.findings),
        )
        answers, side_effects = [], []
        for index, call in enumerate(step.tool_calls):
            settings = rules.tool(call.name)
            answers += [index] * _is_answer(call.name, opening)
            side_effects += [index] * bool(settings.side_effects)
        return replace(
            opening.facts,
            notes=notes,
            answers=tuple(answers),
            side_effects=tuple(side_effects),
            may_answer=options.needs_a_tool
            and not side_effects
            and not any(_is_answer(tool.name, opening) for tool in options.tools),
            title="" if step.module or step.tool_calls else clipped(opening.setup.system, 40),
        )

    def _cache_notes(self, step: Step, opening: Opening, exchange: Exchange, reply: Reply) -> Iterator[Note]:
        parent = opening.parent
        if not parent or parent.api != step.api or not (lost := cache.lost_tokens(parent.usage, step.usage, step.api)):
            return
        guess = not cache.was_cached(parent.usage)  # some servers report a cache that they do not have
        if guess and opening.intact and parent.exact_setup == opening.setup.exact:
            return
        before, now = (self.requests.prompt_of(step.run, id) for id in (parent.step, step.id))
        cheaper = self._cost(opening, exchange, replace(reply, usage=cache.had_it_held(step.usage, lost)))
        wasted = None if cheaper is None or step.cost_usd is None else round(step.cost_usd - cheaper, 12)
        if before and now and (note := cache.break_note(before, now, lost, max(wasted or 0, 0) or None, guess)):
            yield note


def setup_in(opening: Opening, exchange: Exchange) -> Setup:
    """What a step's version stands for: its request's prompt and tools, or the tools that an MCP server listed."""
    return (opening.asked and listed_setup(opening.asked, exchange)) or opening.setup


def _finished(reading: Reading, opening: Opening, exchange: Exchange) -> Reading:
    if opening.api:
        return Reading(with_way(reading.step, exchange), reading.facts)
    if opening.asked:
        with losing_only_findings(exchange.id):
            return with_asked(reading, opening.asked, exchange, opening.rules)
    return reading


def _is_answer(name: str, opening: Opening) -> bool:
    said = opening.rules.tool(name).answer
    return opening.options.forces_a_tool or name.startswith(ANSWER_TOOLS) if said is None else said


def _has_spoken(step: Step) -> bool:
    return not step.error and converses(step.api)


def _bare_step(opening: Opening, exchange: Exchange) -> Step:
    placement, parent, setup, model = opening.placement, opening.parent, opening.setup, opening.options.model
    upstream, sent = destination(exchange, model)
    changed: list[Literal["prompt", "tools"]] = []
    if parent and parent.system and opening.goes_on and not placement.retry_of:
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


def _ending(step: Step, opening: Opening, exchange: Exchange, reply: Reply) -> Ending:
    trace, calls = opening.trace, reply.message.calls
    keys = (trace.attempt, *[shorter_key(trace, opening.setup)] * is_overflow(step.error)) if step.error else ()
    trace_id = clues.trace_id_of(exchange.request.headers)
    caller = caller_of(exchange, opening.options)
    bare = Ending(step.id, opening.placement, step.ended_at, keys, trace.setup, trace_id=trace_id, caller=caller)
    if not _has_spoken(step):
        return replace(bare, prior=opening.prior, size=trace.size, was_refused=exchange.refused) if step.error else bare
    handoff = opening.handoff if clues.hands_off(call.name for call in calls) else None
    unique = (clues.id_key(call.id) for call in calls if call.id and clues.is_unique(call.id.replace(call.name, "")))
    return replace(
        bare,
        keys=(*keys_after(trace, reply), *filter(None, [handoff])),
        proofs=(*unique, *clues.signature_keys(reply.message)),
        calls=tuple(
            OpenCall(
                clues.id_key(call.id) if call.id else b"",
                encodable(call.name[:_LONGEST_NAME]),
                call_digest(call),
                ()
                if _is_answer(call.name, opening) and not opening.options.forces_a_tool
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
        usage=step.usage,
    )
