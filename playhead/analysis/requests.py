"""Reads a request when it arrives: where its step belongs, and what it tells of the step before."""

import logging
from collections.abc import Callable

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis import echoes, linker
from playhead.analysis.calls import may_know_more_tools
from playhead.analysis.digests import label
from playhead.analysis.dropped import dropped_note
from playhead.analysis.endings import Ending, Endings, LastMessage
from playhead.analysis.history import Trace, trace_of
from playhead.analysis.results import results_in
from playhead.analysis.setups import Setup, Setups
from playhead.analysis.signatures import without_numbers
from playhead.analysis.weight import text_bytes
from playhead.schemas.config import Rules
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import findable_text, squeezed
from playhead.schemas.pieces import Cut
from playhead.schemas.readings import Facts
from playhead.schemas.runs import Api, Placement
from playhead.wire.apis import api_of
from playhead.wire.dialect import Prompt
from playhead.wire.prompts import PromptReader

log = logging.getLogger(__name__)

Recall = Callable[[str, str], tuple[Exchange, Cut] | None]  # a step's request, by its run and id

_LONGEST_TASK = 500
_KEPT_PROMPT_BYTES = 48 * 2**20  # counted as whole bodies, though prompts share most of their messages
_PROMPT_OVERHEAD = 3000
_LOOP_COUNT = 3


class Opening(Struct, frozen=True, kw_only=True):
    """What is kept of a request until its reply comes."""

    api: Api | None
    placement: Placement
    parent: Ending | None
    rules: Rules
    options: Prompt  # without its messages
    setup: Setup
    trace: Trace  # without its turns
    task: str | None
    facts: Facts
    intact: bool  # it starts with its parent's history
    size: int | None
    last: LastMessage | None
    prior: bytes
    first: bytes  # how its conversation began


class RequestReader:
    def __init__(self, endings: Endings, rules: Rules | None, recall: Recall) -> None:
        self._endings = endings
        self._rules = rules or Rules()
        self._recall = recall
        self._reader = PromptReader()
        self._setups = Setups()
        self._prompts: LRUCache[str, tuple[Prompt, int]] = LRUCache(_KEPT_PROMPT_BYTES, lambda entry: entry[1])

    def open(
        self, exchange: Exchange, body: Cut, run: str | None, placement: Placement | None
    ) -> tuple[Opening, Prompt]:
        api = api_of(exchange.request)
        try:
            prompt = self._reader.read(api, exchange.request, body) if api else Prompt()
            opening = self._open(exchange, body, api, prompt, run, placement)
        except Exception:  # a fault of ours in one request must not hold up those behind it
            log.exception("could not read the request of step %s; its bytes are kept", exchange.id)
            prompt = Prompt()
            opening = self._open(exchange, body, api, prompt, run, placement)
        self._endings.note(opening.placement)
        if api and (size := sum(map(len, body.pieces)) + _PROMPT_OVERHEAD) <= _KEPT_PROMPT_BYTES:
            self._prompts[exchange.id] = replace(prompt, by_piece={}), size
        return opening, prompt

    def prompt_of(self, run: str, step: str) -> Prompt | None:
        """An earlier request. It is asked for only once digests have shown that something in it changed."""
        if kept := self._prompts.get(step):
            return kept[0]
        found = self._recall(run, step)
        api = found and api_of(found[0].request)
        return self._reader.read(api, found[0].request, found[1]) if found and api else None

    def _open(
        self, exchange: Exchange, body: Cut, api: Api | None, prompt: Prompt, run: str | None, given: Placement | None
    ) -> Opening:
        trace, setup = trace_of(exchange.request, prompt, body), self._setups.of(prompt)
        placement = given or linker.place(self._endings, exchange, prompt, trace, setup, run)
        parent = self._endings.get(placement.parent)
        rules = exchange.rules.over(self._rules) if exchange.rules else self._rules
        news = echoes.news_in(prompt, trace, parent)
        task = None if placement.parent else prompt.task
        return Opening(
            api=api,
            placement=placement,
            parent=parent,
            rules=rules,
            options=replace(prompt, messages=(), by_piece={}, hidden_tools=may_know_more_tools(prompt)),
            setup=setup,
            trace=replace(trace, turns=()),
            task=task and task.strip()[:_LONGEST_TASK],
            facts=self._facts(api, prompt, trace, placement, parent, news, rules),
            intact=news.intact,
            size=text_bytes(prompt, setup),
            last=echoes.last_message(prompt, trace),
            prior=linker.prior_of(prompt, trace),
            first=parent.opening if parent else linker.opening_of(prompt, setup),
        )

    def _facts(
        self,
        api: Api | None,
        prompt: Prompt,
        trace: Trace,
        placement: Placement,
        parent: Ending | None,
        news: echoes.News,
        rules: Rules,
    ) -> Facts:
        heard = findable_text(prompt.messages[-1]) if prompt.messages else ""
        latest = self._endings.latest_reply(placement.run)
        facts = Facts(
            asked=trace.attempt.hex()[:12],
            heard=label(without_numbers(heard[:200]), without_numbers(heard[-200:]), heard[200:-200]),
            quotes_the_last=latest is not None and echoes.quotes(squeezed(heard), latest),
            loop_count=rules.findings.loop_count or _LOOP_COUNT,
        )
        if placement.retry_of or not prompt.messages:  # the first try has told it all
            return facts
        results, skipped = results_in(prompt, news, parent.calls if parent else (), rules)
        facts = replace(facts, results=results, skipped=skipped)
        # A request that only quotes a conversation, as a judge's does, has lost nothing of it.
        goes_on = news.echo or results
        if parent and not news.intact and goes_on and (before := self.prompt_of(placement.run, parent.step)):
            note = dropped_note(before.messages, prompt.messages, len(news.echo + news.messages), parent.api == api)
            return replace(facts, notes=(note,) if note else ())
        return facts
