"""Reads a request when it arrives: where its step belongs, and what it reports about the step before."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.boilerplate import own_words
from playhead.analysis.coding_agents import (
    CodingAgent,
    find_prompt_owner,
    is_side_call_of_coding_agent,
    list_flagging_tools,
)
from playhead.analysis.digests import mask_counters, short_hash
from playhead.analysis.linking import clues, linker, missing_parents
from playhead.analysis.linking.clues import NewContent
from playhead.analysis.linking.history import HistoryDigest, HistoryHasher, turn_key
from playhead.analysis.linking.index import LastMessage, LinkIndex, LinkRecord
from playhead.analysis.linking.linker import ParsedRequest
from playhead.analysis.linking.missing_parents import MissingParent
from playhead.analysis.reading.prompt_findings import check_dropped_history, measure_text_bytes
from playhead.analysis.reading.tool_calls import PendingWireCall, may_have_unlisted_tools, read_wire_request
from playhead.analysis.reading.tool_results import (
    ResultRules,
    find_parse_error,
    is_out_of_steps,
    is_text_result,
    read_results,
)
from playhead.analysis.shell.notices import find_ended_jobs
from playhead.analysis.user_text import is_small_talk
from playhead.analysis.versions import PromptVersion, VersionCache
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import with_request_body
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Api, Message, remove_whitespace, searchable_text
from playhead.schemas.readings import DEFAULT_LOOP_COUNT, StepFacts, StepFinding
from playhead.schemas.settings import Rules
from playhead.schemas.steps import Placement
from playhead.wire.billed_calls import is_compaction
from playhead.wire.neutral import Prompt
from playhead.wire.providers.registry import RESPONSES_API, detect_api
from playhead.wire.requests import PromptReader

log = logging.getLogger(__name__)

LoadRequest = Callable[[str, str], tuple[Exchange, SplitBody] | None]
"""Loads an earlier step's exchange and request body, given the ids of its run and of the step."""

_MAX_TASK_CHARS = 500
_PROMPT_CACHE_BYTES = 48 * 2**20  # each prompt counts as its whole body, although prompts share most of their messages
_PROMPT_OVERHEAD = 3000
# `LoadRequest` raises these errors. The call is not at fault, so they are re-raised and the call is read again later.
_TRANSIENT_ERRORS = (PlayheadError, OSError, MemoryError)
_ASKS_TO_CONTINUE = re.compile(
    r"(?i)\b(?:continue|go on|keep going|carry on|resume|cut off|truncated|token limit)\b|继续|繼續|接着"
)
_OUT_OF_STEPS = StepFinding(
    "limit", "strategy", "the agent ran out of steps, and asked the model for a last answer", evidence=""
)


class PendingRequest(Struct, frozen=True, kw_only=True):
    """What is kept of a request until its response comes. It holds no messages, so it stays small."""

    api: Api | None
    placement: Placement
    parent: LinkRecord | None
    rules: Rules
    coding_agent: CodingAgent | None  # the client that wrote the prompt and the tools, if the user did not
    options: Prompt  # the request without its messages
    version: PromptVersion
    digest: HistoryDigest  # without its turns
    task: str | None  # the first user message, if the request opens a conversation
    facts: StepFacts = StepFacts()
    only_quotes_parent: bool  # as a judge's request does; this is neither an agent transfer nor lost history
    is_history_intact: bool  # it starts with exactly its parent's history
    text_bytes: int | None  # None if its input is more than text
    wire_call: PendingWireCall | None = None  # set unless it is a model call
    # These go into the step's `LinkRecord`.
    last_message: LastMessage | None
    previous_turn: bytes
    conversation_start: tuple[bytes, ...]
    transfer_key: bytes | None  # set if it offers a tool that transfers to another agent


class _CachedPrompt(NamedTuple):
    prompt: Prompt
    size: int


class RequestReader:
    """Parses requests, links them to earlier steps, and compares each with its parent."""

    def __init__(self, index: LinkIndex, rules: Rules | None, load_request: LoadRequest) -> None:
        self._index = index
        self._rules = rules or Rules()
        self._load_request = load_request
        self._prompt_reader = PromptReader()
        self._versions = VersionCache()
        self._hasher = HistoryHasher()
        self._prompts: LRUCache[str, _CachedPrompt] = LRUCache(_PROMPT_CACHE_BYTES, lambda cached: cached.size)

    def open(
        self, exchange: Exchange, body: SplitBody, run: str | None, placement: Placement | None
    ) -> tuple[PendingRequest, Prompt]:
        """Read a request. `run`, or the whole `placement`, is given when it was chosen earlier."""
        api = _detect_api(exchange, body)
        try:
            prompt = self._parse(exchange, body, api)
            request = self._read(exchange, body, api, prompt, run, placement)
        except _TRANSIENT_ERRORS:
            raise
        except Exception:  # a bug that one request triggers must not hold up the requests behind it
            log.exception("could not read the request of step %s; its bytes are kept", exchange.id)
            prompt = Prompt()
            request = self._read(exchange, body, api, prompt, run, placement)
        self._index.note_placement(request.placement)
        size = sum(map(len, body.pieces)) + _PROMPT_OVERHEAD
        if api and size <= _PROMPT_CACHE_BYTES:
            self._prompts[exchange.id] = _CachedPrompt(replace(prompt, by_piece={}), size)
        return request, prompt

    def reopen(self, record: LinkRecord) -> tuple[PendingRequest, Exchange] | None:
        """Load a stored call and read its request again, keeping its placement."""
        with contextlib.suppress(NotFoundError):
            if stored := self._load_request(record.placement.run, record.step):
                exchange, body = stored
                request, _ = self.open(exchange, body, None, record.placement)
                return request, exchange
        return None

    def missing_parent(self, exchange: Exchange, body: SplitBody) -> MissingParent | None:
        """Tell whether a step that this reader has not seen yet could change a request's placement, without placing the
        request.
        """
        with ignore_analysis_errors(exchange.id):
            api = _detect_api(exchange, body)
            if not api:
                return missing_parents.find_missing_call(
                    self._index, exchange, _read_wire_call(exchange, body, self._rules).wire
                )
            prompt = self._prompt_reader.read(api, exchange.request, body)
            digest = self._hasher.digest(exchange.request, prompt, body)
            parsed = ParsedRequest(exchange, prompt, digest, self._versions.get(prompt))
            return missing_parents.find_missing_parent(self._index, parsed)
        return None

    def load_prompt(self, run: str, step: str) -> Prompt | None:
        """Return an earlier step's prompt. This may query the store, so call it only once digests show a change."""
        if cached := self._prompts.get(step):
            return cached.prompt
        stored = self._load_request(run, step)
        if not stored:
            return None
        exchange, body = stored
        api = _detect_api(exchange, body)
        return self._prompt_reader.read(api, exchange.request, body) if api else None

    def _parse(self, exchange: Exchange, body: SplitBody, api: Api | None) -> Prompt:
        if is_compaction(exchange.request):  # a compaction is not a model step, but it has a history
            api = RESPONSES_API
        return self._prompt_reader.read(api, exchange.request, body) if api else Prompt()

    def _read(
        self,
        exchange: Exchange,
        body: SplitBody,
        api: Api | None,
        prompt: Prompt,
        run: str | None,
        placement: Placement | None,
    ) -> PendingRequest:
        digest = self._hasher.digest(exchange.request, prompt, body)
        version = self._versions.get(prompt if api else Prompt())
        rules = exchange.rules.with_defaults(self._rules) if exchange.rules else self._rules
        wire_call = None if api else _read_wire_call(exchange, body, rules)
        placement = placement or self._place(ParsedRequest(exchange, prompt, digest, version), wire_call, run)
        parent = self._index.get(placement.parent)
        new = clues.find_new_content(prompt, digest, parent)

        task = None
        if not placement.parent and prompt.task:
            task = next(filter(None, map(_own_words, prompt.messages)), prompt.task.strip()[:_MAX_TASK_CHARS])
        transfer_key = None
        if clues.has_transfer_tool(tool.name for tool in prompt.tools):
            transfer_key = clues.transfer_key(prompt.messages)
        request = PendingRequest(
            api=api,
            placement=placement,
            parent=parent,
            rules=rules,
            coding_agent=find_prompt_owner(exchange.request.headers, prompt.messages),
            options=replace(prompt, messages=(), by_piece={}, hidden_tools=may_have_unlisted_tools(prompt)),
            version=version,
            digest=replace(digest, turns=()),
            task=task,
            only_quotes_parent=placement.linked_by == "call_id" and not new.echo and not _has_results(new),
            is_history_intact=new.is_history_intact,
            text_bytes=measure_text_bytes(prompt, version),
            wire_call=wire_call,
            last_message=clues.digest_last_message(prompt, digest),
            previous_turn=turn_key(prompt, digest),
            conversation_start=parent.conversation_start if parent else linker.conversation_start(prompt, version),
            transfer_key=transfer_key,
        )
        facts = StepFacts()
        with ignore_analysis_errors(exchange.id):
            facts = self._read_facts(request, prompt, new)
        labels = exchange.labels
        facts = replace(facts, is_side_call=is_side_call_of_coding_agent(exchange.request.headers, prompt))
        facts = replace(facts, user_labelled=bool(labels.user), session_labelled=bool(labels.session))
        facts = replace(facts, key=labels.key, is_budgeted=exchange.budgeted)
        return replace(request, facts=facts)

    def _place(self, request: ParsedRequest, call: PendingWireCall | None, run: str | None) -> Placement:
        placement = None
        if call:
            placement = linker.place_tool_traffic(
                self._index, request.exchange, run, wire=call.wire, is_mcp=call.rpc is not None, handle=call.handle
            )
        return placement or linker.place_request(self._index, request, run)

    def _read_facts(self, request: PendingRequest, prompt: Prompt, new: NewContent) -> StepFacts:
        placement = request.placement
        facts = self._read_basic_facts(request, prompt)
        if placement.retry_of:  # the first try has already reported the results
            return replace(facts, notes=self._check_shortened_retry(request, prompt))
        if not prompt.messages:
            return facts

        parent = request.parent
        last_text = prompt.messages[-1].text
        rules = ResultRules(request.rules, list_flagging_tools(request.api))
        results, skipped = read_results(prompt, new, parent.calls if parent else (), rules)
        notes: tuple[StepFinding, ...] = ()
        complaint = None
        if parent:
            expects_same_history = not request.only_quotes_parent and placement.linked_by not in (
                "handoff",
                "compaction",
            )
            if expects_same_history and not new.is_history_intact:
                notes += self._check_history(parent, request, prompt, new_count=len(new.echo) + len(new.messages))
            if is_out_of_steps(last_text):
                notes += (_OUT_OF_STEPS,)
            if not results:
                complaint = find_parse_error(new)
        topic = _find_new_topic(request, prompt, new)
        return replace(
            facts,
            topic=topic,
            opening=_digest_long_opening(prompt) if topic or request.task else "",
            new=_locate_messages(new.messages if placement.parent else prompt.messages, prompt),
            results=results,
            ended_jobs=find_ended_jobs(new.messages) if request.coding_agent else {},
            skipped=skipped,
            spoken_to=_has_results(new) and bool(last_text.strip()),
            complaint=complaint,
            notes=notes,
        )

    def _read_basic_facts(self, request: PendingRequest, prompt: Prompt) -> StepFacts:
        """Read the facts that every request has, including a retry."""
        text = searchable_text(prompt.messages[-1]) if prompt.messages else ""
        latest = self._index.latest_text_response(request.placement.run)
        asks_to_continue = False
        if request.parent:
            asks_to_continue = bool(
                request.digest.prefill or request.parent.calls or _ASKS_TO_CONTINUE.search(text[:300])
            )
        settings = request.rules.findings
        return StepFacts(
            asked=request.digest.attempt_key.hex()[:12],
            # Only the two ends are masked, to bound the work on a long message.
            heard=short_hash(mask_counters(text[:200]), mask_counters(text[-200:]), text[200:-200]),
            quotes_the_last=latest is not None and clues.quotes_response(remove_whitespace(text), latest),
            goes_on=asks_to_continue,
            loop_count=settings.loop_count or DEFAULT_LOOP_COUNT,
            advice=settings.advice or (),
        )

    def _check_shortened_retry(self, request: PendingRequest, prompt: Prompt) -> tuple[StepFinding, ...]:
        """Report what a retry dropped to fit the context. That is only advice, since the agent had no choice."""
        failed = self._index.get(request.placement.retry_of)
        if not failed or request.digest.attempt_key in failed.keys:
            return ()
        findings = self._check_history(failed, request, prompt, new_count=1)
        return tuple(replace(finding, class_="advice") for finding in findings)

    def _check_history(
        self, earlier: LinkRecord, request: PendingRequest, prompt: Prompt, new_count: int
    ) -> tuple[StepFinding, ...]:
        earlier_prompt = self.load_prompt(earlier.placement.run, earlier.step)
        if not earlier_prompt:
            return ()
        is_same_api = earlier.api in (request.api, None)
        finding = check_dropped_history(earlier_prompt.messages, prompt.messages, new_count, is_same_api)
        return (finding,) if finding else ()


@contextlib.contextmanager
def ignore_analysis_errors(step: str) -> Iterator[None]:
    """Log and swallow a bug in the enclosed analysis, so that it cannot move a step or make a good call look failed."""
    try:
        yield
    except _TRANSIENT_ERRORS:
        raise
    except Exception:
        log.exception("could not look for findings in step %s; `playhead reindex` will try again", step)


def _find_new_topic(request: PendingRequest, prompt: Prompt, new: NewContent) -> str:
    """Return the first user message with substance, unless an earlier request had it or it is the task already."""
    new_messages = new.messages if request.placement.parent else prompt.messages
    new_ids = {id(message) for message in new_messages if message.role == "user" and message.text}
    if not new_ids:
        return ""
    for message in prompt.messages:
        text = _own_words(message)
        if text and not is_small_talk(text):
            is_news = id(message) in new_ids and text != request.task and not is_text_result(text)
            return text if is_news else ""
    return ""


def _digest_long_opening(prompt: Prompt) -> str:
    """Digest the user's messages, unless they are one short text. Many requests may begin with the same template."""
    texts = [own_words(message).strip() for message in prompt.messages if message.role == "user"]
    texts = [text for text in texts if not is_small_talk(text)]
    if len(texts) == 1 and len(texts[0]) <= _MAX_TASK_CHARS:
        return ""
    return short_hash(*texts)


def _own_words(message: Message) -> str:
    """Return the start of what the user wrote in a message, if anything."""
    return own_words(message).strip()[:_MAX_TASK_CHARS]


def _has_results(new: NewContent) -> bool:
    return any(message.results for message in new.messages)


def _locate_messages(messages: Sequence[Message], prompt: Prompt) -> tuple[tuple[str, str], ...]:
    """Return the role and the hash prefix of each stored piece that begins with one of these messages.

    A piece may hold several messages, such as tool results and then a user's text. It gets the role of the first.
    """
    wanted = set(map(id, messages))
    hashes: dict[int, bytes] = {}
    for piece_hash, items in reversed(prompt.by_piece.items()):
        if len(hashes) == len(wanted):
            break
        if items and id(items[0]) in wanted:
            hashes[id(items[0])] = piece_hash
    return tuple((message.role, hashes[id(message)][:8].hex()) for message in messages if id(message) in hashes)


def _detect_api(exchange: Exchange, body: SplitBody) -> Api | None:
    """Return the API of a request that may be kept apart from its body. The body is joined only if it matters."""
    api = detect_api(exchange.request)
    if exchange.request.body:
        return api
    is_known_from_path = api == detect_api(replace(exchange.request, body=b"{}"))
    if is_known_from_path:
        return api
    return detect_api(replace(exchange.request, body=body.join()))


def _read_wire_call(exchange: Exchange, body: SplitBody, rules: Rules) -> PendingWireCall:
    with ignore_analysis_errors(exchange.id):
        return read_wire_request(exchange.upstream, with_request_body(exchange, body.join()).request, rules)
    return PendingWireCall()
