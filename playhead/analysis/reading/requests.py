"""Reads a request when it arrives: where its step belongs, and what it tells of the step before."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import label, without_counters
from playhead.analysis.linking import clues, linker
from playhead.analysis.linking import clues as echoes
from playhead.analysis.linking.history import HistoryDigest, HistoryHasher
from playhead.analysis.linking.index import LastMessage, LinkIndex, LinkRecord
from playhead.analysis.reading import tool_results as prose
from playhead.analysis.reading.history_changes import dropped_note, text_bytes
from playhead.analysis.reading.tool_calls import PendingWireCall, may_know_more_tools, read_asked
from playhead.analysis.reading.tool_results import complaint_in, results_in
from playhead.analysis.versions import PromptVersion, VersionCache
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import with_request_body
from playhead.schemas.apis import Api
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Message, findable_text, squeezed
from playhead.schemas.readings import LOOP_COUNT, StepFacts, StepFinding
from playhead.schemas.runs import Placement
from playhead.schemas.settings import Rules
from playhead.wire.billed_calls import is_compaction
from playhead.wire.providers.base import Prompt
from playhead.wire.providers.registry import api_of
from playhead.wire.requests import PromptReader

log = logging.getLogger(__name__)

Recall = Callable[[str, str], tuple[Exchange, SplitBody] | None]  # a step's request, by its run and id

_LONGEST_TASK = 500
_KEPT_PROMPT_BYTES = 48 * 2**20  # counted as whole bodies, though prompts share most of their messages
_PROMPT_OVERHEAD = 3000
_PASSING = (PlayheadError, OSError, MemoryError)  # from `recall`: they say nothing of the call, which is read again
_URGING = re.compile(
    r"(?i)\b(?:continue|go on|keep going|carry on|resume|cut off|truncated|token limit)\b|继续|繼續|接着"
)


@contextlib.contextmanager
def losing_only_findings(step: str) -> Iterator[None]:
    """A fault of ours in here must not change a step's run, or make a good call look failed."""
    try:
        yield
    except _PASSING:
        raise
    except Exception:
        log.exception("could not look for findings in step %s; `playhead reindex` will try again", step)


class PendingRequest(Struct, frozen=True, kw_only=True):
    """What is kept of a request until its reply comes."""

    api: Api | None
    placement: Placement
    parent: LinkRecord | None
    rules: Rules
    options: Prompt  # without its messages
    setup: PromptVersion
    trace: HistoryDigest  # without its turns
    task: str | None
    facts: StepFacts = StepFacts()
    goes_on: bool  # with its parent's conversation
    intact: bool  # it starts with its parent's history
    size: int | None
    last: LastMessage | None
    prior: bytes
    handoff: bytes | None
    first: tuple[bytes, ...]  # how its conversation began
    asked: PendingWireCall | None = None  # unless it is a model's


class RequestReader:
    def __init__(self, endings: LinkIndex, rules: Rules | None, recall: Recall) -> None:
        self._endings = endings
        self._rules = rules or Rules()
        self._recall = recall
        self._reader = PromptReader()
        self._setups = VersionCache()
        self._tracer = HistoryHasher()
        self._prompts: LRUCache[str, tuple[Prompt, int]] = LRUCache(_KEPT_PROMPT_BYTES, lambda entry: entry[1])

    def open(
        self, exchange: Exchange, body: SplitBody, run: str | None, placement: Placement | None
    ) -> tuple[PendingRequest, Prompt]:
        api = api_of(exchange.request)
        try:
            dialect = "openai-responses" if is_compaction(exchange.request) else api
            prompt = self._reader.read(dialect, exchange.request, body) if dialect else Prompt()
            opening = self._open(exchange, body, api, prompt, run, placement)
        except _PASSING:
            raise
        except Exception:  # a fault of ours in one request must not hold up those behind it
            log.exception("could not read the request of step %s; its bytes are kept", exchange.id)
            prompt = Prompt()
            opening = self._open(exchange, body, api, prompt, run, placement)
        self._endings.note(opening.placement)
        if api and (size := sum(map(len, body.pieces)) + _PROMPT_OVERHEAD) <= _KEPT_PROMPT_BYTES:
            self._prompts[exchange.id] = replace(prompt, by_piece={}), size
        return opening, prompt

    def lack_of(self, exchange: Exchange, body: SplitBody) -> linker.MissingParent | None:
        """What a step that is not known here might change in its placement. Asking changes nothing."""
        with losing_only_findings(exchange.id):
            if not (api := api_of(exchange.request)):
                return linker.lack_of_call(self._endings, exchange, _asked(exchange, body, self._rules).wire)
            prompt = self._reader.read(api, exchange.request, body)
            trace = self._tracer.trace_of(exchange.request, prompt, body)
            return linker.lack_of(self._endings, exchange, prompt, trace, self._setups.of(prompt))
        return None

    def prompt_of(self, run: str, step: str) -> Prompt | None:
        """An earlier request. It is asked for only once digests have shown that something in it changed."""
        if kept := self._prompts.get(step):
            return kept[0]
        found = self._recall(run, step)
        api = found and api_of(found[0].request)
        return self._reader.read(api, found[0].request, found[1]) if found and api else None

    def reopen(self, ending: LinkRecord) -> tuple[PendingRequest, Exchange] | None:
        """A stored call, read again in the place that it has."""
        with contextlib.suppress(NotFoundError):
            if found := self._recall(ending.placement.run, ending.step):
                return self.open(*found, None, ending.placement)[0], found[0]
        return None

    def _open(
        self,
        exchange: Exchange,
        body: SplitBody,
        api: Api | None,
        prompt: Prompt,
        run: str | None,
        given: Placement | None,
    ) -> PendingRequest:
        trace, setup = (
            self._tracer.trace_of(exchange.request, prompt, body),
            self._setups.of(prompt if api else Prompt()),
        )
        rules = exchange.rules.over(self._rules) if exchange.rules else self._rules
        asked = None if api else _asked(exchange, body, rules)
        if asked and not given:
            given = linker.place_call(self._endings, exchange, asked.wire, asked.rpc is not None, asked.handle, run)
        placement = given or linker.place(self._endings, exchange, prompt, trace, setup, run)
        parent = self._endings.get(placement.parent)
        news = echoes.news_in(prompt, trace, parent)
        task = None if placement.parent else prompt.task
        # A request that only quotes a conversation, as a judge's does, neither takes it over nor loses any of it.
        is_quoting = (
            placement.linked_by == "call_id" and not any(one.results for one in news.messages) and not news.echo
        )
        opening = PendingRequest(
            api=api,
            placement=placement,
            parent=parent,
            rules=rules,
            options=replace(prompt, messages=(), by_piece={}, hidden_tools=may_know_more_tools(prompt)),
            setup=setup,
            trace=replace(trace, turns=()),
            task=task and task.strip()[:_LONGEST_TASK],
            goes_on=not is_quoting,
            intact=news.intact,
            size=text_bytes(prompt, setup),
            last=echoes.last_message(prompt, trace),
            prior=linker.prior_of(prompt, trace),
            first=parent.opening if parent else linker.opening_of(prompt, setup),
            handoff=clues.handoff_key(prompt.messages) if clues.hands_off(tool.name for tool in prompt.tools) else None,
            asked=asked,
        )
        with losing_only_findings(exchange.id):
            return replace(opening, facts=self._facts(api, prompt, opening, news))
        return opening

    def _facts(self, api: Api | None, prompt: Prompt, opening: PendingRequest, news: echoes.NewContent) -> StepFacts:
        placement, parent, settings = opening.placement, opening.parent, opening.rules.findings
        heard = findable_text(prompt.messages[-1]) if prompt.messages else ""
        latest = self._endings.latest_reply(placement.run)
        facts = StepFacts(
            asked=opening.trace.attempt.hex()[:12],
            heard=label(without_counters(heard[:200]), without_counters(heard[-200:]), heard[200:-200]),
            quotes_the_last=latest is not None and echoes.quotes(squeezed(heard), latest),
            goes_on=parent is not None and bool(opening.trace.prefill or parent.calls or _URGING.search(heard[:300])),
            loop_count=settings.loop_count or LOOP_COUNT,
            advice=settings.advice or (),
        )
        if failed := self._endings.get(placement.retry_of):  # the first try has told all the rest
            is_shorter = opening.trace.attempt not in failed.keys
            lost = self._lost(failed, api, prompt, 1) if is_shorter else ()
            return replace(facts, notes=tuple(replace(note, class_="advice") for note in lost))  # it had no choice
        if placement.retry_of or not prompt.messages:
            return facts
        results, skipped = results_in(prompt, news, parent.calls if parent else (), opening.rules)
        is_rewritten = opening.goes_on and not news.intact and placement.linked_by not in ("handoff", "compaction")
        notes = self._lost(parent, api, prompt, len(news.echo + news.messages)) if is_rewritten and parent else ()
        if parent and prose.is_out_of_steps(prompt.messages[-1].text):
            notes += (
                StepFinding(
                    "limit", "strategy", "the agent ran out of steps, and asked the model for a last answer", ""
                ),
            )
        return replace(
            facts,
            new=_pieces_of(news.messages if placement.parent else prompt.messages, prompt),
            results=results,
            skipped=skipped,
            spoken_to=any(message.results for message in news.messages) and bool(prompt.messages[-1].text.strip()),
            complaint=complaint_in(news) if parent and not results else None,
            notes=notes,
        )

    def _lost(self, earlier: LinkRecord, api: Api | None, prompt: Prompt, news: int) -> tuple[StepFinding, ...]:
        before = self.prompt_of(earlier.placement.run, earlier.step)
        note = before and dropped_note(before.messages, prompt.messages, news, earlier.api in (api, None))
        return (note,) if note else ()


def _pieces_of(messages: Sequence[Message], prompt: Prompt) -> tuple[tuple[str, str], ...]:
    """A piece that holds several messages, such as results and then a user's words, has the role of its first."""
    wanted, pieces = set(map(id, messages)), dict[int, bytes]()
    for hash, items in reversed(prompt.by_piece.items()):
        if len(pieces) == len(wanted):
            break
        if items and id(items[0]) in wanted:
            pieces[id(items[0])] = hash
    return tuple((one.role, pieces[id(one)][:8].hex()) for one in messages if id(one) in pieces)


def _asked(exchange: Exchange, body: SplitBody, rules: Rules) -> PendingWireCall:
    with losing_only_findings(exchange.id):
        return read_asked(exchange.upstream, with_request_body(exchange, body.join()).request, rules)
    return PendingWireCall()
