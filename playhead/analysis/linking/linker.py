"""Chooses each request's run and parent. Together they are its *placement*.

Every finished step is in the `LinkIndex` under keys that are made from its history and its response. A new request
computes keys from its own history and looks them up, always within its own project.

A run label, a session header or a known trace id decides the run, and the search is then limited to that run. Otherwise
the request joins the run of the step that it follows, or opens a new run. `Placement.linked_by` names the rule that
found an earlier step, or else the header that chose the run (`label`, `session` or `trace`).

- `retry`: it repeats the history and system prompt of a call that failed in the last two minutes, and has the same
  caller. After an error that says the request was too long, a shorter request with the same last message is enough.
- `state`: it names a response or conversation that the provider stores, or asks for a late result.
- `handoff` (an agent transfer): it has another prompt or other tools, no tool calls, and all the user messages of a
  step that called `transfer_to_...` in the last 30 seconds.
- `history`: it starts with a step's history and response. The response may have lost or gained text, or have been
  appended to the last message.
- `call_id`: it holds a call id or a thought signature that exactly one earlier response had, in a field or in text.
- `compaction`: it starts from the provider's summary of the history. Its parent is the turn before the summary.
- `reply`: its history was cut or rewritten, its last turn is a step's response, and a second clue, such as the run or
  the system prompt, confirms the match.
- `argument`: its first message is an argument of a tool call that is still open. It is a sub-agent, so it has no
  parent, and `spawned_by` names the tool step.
- `call` and `server`: it is a tool's traffic with no label. See `tool_traffic`.

The latest turn that matches wins, and a failed call is never a parent. Unless the run is known, only `state` links
calls that name different users or sessions, since two people may well say the same things.
"""

import functools
import hashlib
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from playhead.analysis.digests import hash_bytes, hash_strings
from playhead.analysis.identity import identify
from playhead.analysis.linking import clues
from playhead.analysis.linking.history import HistoryDigest, HistoryTurn, is_distinctive, turn_key, turn_messages
from playhead.analysis.linking.index import (
    STREAM_CLOSE_DELAY,
    TOOL_CALL_WINDOW,
    CallerClues,
    LinkIndex,
    LinkRecord,
    OpenCall,
    last_message_key,
    request_history_key,
)
from playhead.analysis.linking.tool_traffic import find_requested_call, mcp_server_run_id
from playhead.analysis.versions import PromptVersion
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import remove_whitespace
from playhead.schemas.projects import run_id_in
from playhead.schemas.readings import WireFacts, tool_step_id
from playhead.schemas.steps import Placement
from playhead.wire.late_results import Handle
from playhead.wire.neutral import Prompt

_RETRY_WINDOW = timedelta(minutes=2)  # the longest that the SDKs wait for a retry-after header
_CLOCK_SLACK = timedelta(milliseconds=50)
_APPEND_WINDOW = timedelta(hours=1)
_TRANSFER_WINDOW = timedelta(seconds=30)
_MAX_APPEND_CANDIDATES = 64  # all conversations of one message share a key, and checking each hashes the text
_DELEGATING_TOOL = re.compile(r"(?i)agent|delegat|spawn|worker|^task$")


class ParsedRequest(NamedTuple):
    """A request with everything that linking compares."""

    exchange: Exchange
    prompt: Prompt
    digest: HistoryDigest
    version: PromptVersion


def place_request(index: LinkIndex, request: ParsedRequest, run: str | None) -> Placement:
    """Choose a request's run and parent. `run` is given when it is already known, as on a tape."""
    run = run or run_from_headers(index, request.exchange)
    return (
        _earlier_placement(index, request.exchange, run)
        or ParentSearch(index, request, run).find_placement()
        or _unlinked_placement(request.exchange, run)
    )


def place_tool_traffic(
    index: LinkIndex,
    exchange: Exchange,
    run: str | None,
    *,
    wire: WireFacts | None,
    is_mcp: bool,
    handle: Handle | None,
) -> Placement | None:
    """Choose the run of a request that is not a model call, or return None to leave it to `place_request`.

    No parent is chosen here, because an agent may start a tool before the response that asks for it has ended.
    """
    run = run or run_from_headers(index, exchange)
    if earlier := _earlier_placement(index, exchange, run):
        return earlier
    if handle:  # it asks for the result of an earlier call
        records = index.find(hash_strings(*handle), exchange.labels.project, run)
        if records:
            return Placement(records[-1].placement.run, linked_by="state")
    if wire and not run:
        tool_step = find_tool_step(index, exchange, wire)
        if tool_step:
            return Placement(index.note_traffic(tool_step), linked_by="call")
    if is_mcp and not run:
        return Placement(mcp_server_run_id(exchange), linked_by="server")
    if is_mcp or (wire and wire.seen == "hook"):
        return _unlinked_placement(exchange, run)
    return None


def find_tool_step(index: LinkIndex, exchange: Exchange, wire: WireFacts) -> str | None:
    caller = identify_caller(exchange, Prompt())
    return find_requested_call(index, wire, caller, exchange.labels.project, exchange.started_at)


def run_from_headers(index: LinkIndex, exchange: Exchange) -> str | None:
    headers = exchange.request.headers
    labels = exchange.labels
    if labels.run:
        return labels.run
    if session_run := clues.session_run_id(headers):
        return run_id_in(labels.project, session_run)
    # Ignore an unknown trace id, because an agent with no span of its own starts a new trace on every call.
    trace = clues.trace_key(headers)
    return index.run_of_trace(trace, labels.project) if trace else None


def _earlier_placement(index: LinkIndex, exchange: Exchange, run: str | None) -> Placement | None:
    """Return the placement of an exchange that is being read again, as after the journal's position was lost."""
    record = index.get(exchange.id)
    if record and run in (None, record.placement.run):
        return record.placement
    return None


def _unlinked_placement(exchange: Exchange, run: str | None) -> Placement:
    """Place a request that follows no step. If no run is known, the request opens a new run."""
    trace = clues.trace_key(exchange.request.headers)
    if not run:
        digest = trace or hashlib.sha256(exchange.id.encode()).digest()
        run = run_id_in(exchange.labels.project, digest.hex()[:16])
    if exchange.labels.run:
        return Placement(run, linked_by="label")
    if clues.session_run_id(exchange.request.headers):
        return Placement(run, linked_by="session")
    if trace:
        return Placement(run, linked_by="trace")
    return Placement(run)


def identify_caller(exchange: Exchange, prompt: Prompt) -> CallerClues:
    """Tell who made a call. The user is the one that the call names, or else its `user` tag."""
    user, session = identify(exchange.labels, prompt)
    user = user or exchange.labels.tags.get("user")
    return CallerClues(
        upstream=exchange.upstream,
        key_checksum=exchange.request.key_checksum,
        user=hash_strings("user", user) if user else b"",
        has_run_label=exchange.labels.run is not None,
        session=hash_strings("session", session) if session else b"",
    )


def conversation_start(prompt: Prompt, version: PromptVersion) -> tuple[bytes, ...]:
    """Return digests of a request's prompt version and of its first user message."""
    return hash_bytes(version.system_digest, version.tools_digest), hash_bytes(remove_whitespace(prompt.task or ""))


def shortened_retry_key(digest: HistoryDigest, version: PromptVersion) -> bytes:
    """Return a key shared by a request that was too long and by its retry with a shorter history."""
    return hash_bytes(b"shorter", version.system_digest, version.tools_digest, digest.last_input)


class _Match(NamedTuple):
    """A parent, and the rule that found it."""

    record: LinkRecord
    rule: str


class _SubAgentCaller(NamedTuple):
    """A tool call that may have started a sub-agent. The best candidate sorts first."""

    has_sub_agent: bool
    asked_at: datetime
    tool_step: str
    run: str


class ParentSearch:
    """Applies the rules in this module's docstring to one request."""

    def __init__(self, index: LinkIndex, request: ParsedRequest, run: str | None) -> None:
        self._index = index
        self._now = request.exchange.started_at
        self._prompt = request.prompt
        self._digest = request.digest
        self._version = request.version
        self._run = run
        self._project = request.exchange.labels.project
        self._caller = identify_caller(request.exchange, request.prompt)
        # How the parent was found, for `find_missing_parent`.
        self.skipped_latest_turn = False
        self.found_appended_text = False

    def find_placement(self) -> Placement | None:
        """Return the request's placement, or None if the request follows no known step."""
        if failed := self._find_failed_call(self._digest.attempt_key):
            return _retry_placement(failed)
        match = self._find_parent()
        if failed := self._find_too_long_call(match):
            return _retry_placement(failed)
        if not match:
            return self._place_sub_agent()
        parent = match.record
        if parent.is_compaction:
            return Placement(parent.placement.run, parent.placement.parent, linked_by="compaction")
        return Placement(parent.placement.run, parent.step, linked_by=match.rule)

    def _find_failed_call(self, key: bytes) -> LinkRecord | None:
        failures = [
            record
            for record in self._find_unfollowed(key)
            if self._has_same_caller(record) and -_CLOCK_SLACK <= self._now - record.ended_at <= _RETRY_WINDOW
        ]
        return min(failures, key=lambda record: record.setup != self._digest.setup, default=None)

    def _has_same_caller(self, failed: LinkRecord) -> bool:
        if self._caller.user != failed.caller.user:
            return False
        # Unrelated callers may send the same first message, so keep them out of labelled runs and refused runs.
        was_refused_at_start = failed.was_refused and not failed.placement.parent
        if not self._run and (failed.caller.has_run_label or was_refused_at_start):
            return False
        # Within a known run, an agent that falls back to another upstream uses a different API key there.
        is_fallback = self._run is not None and self._caller.upstream != failed.caller.upstream
        return is_fallback or self._caller.key_checksum == failed.caller.key_checksum

    def _find_too_long_call(self, match: _Match | None) -> LinkRecord | None:
        """Find the call in this conversation that failed as too long, if this request is a shortened retry of that
        call.
        """
        failed = self._find_failed_call(shortened_retry_key(self._digest, self._version))
        if not failed or self._digest.size >= failed.request_size:
            return None
        if match:
            is_same_conversation = self._index.is_descendant(failed, match.record)
        elif self._digest.turns:
            is_same_conversation = failed.previous_turn == turn_key(self._prompt, self._digest)
        else:  # all of the history was dropped, so only the run can tell
            is_same_conversation = bool(self._run and failed.placement.parent)
        return failed if is_same_conversation else None

    def _find_parent(self) -> _Match | None:
        for key in self._digest.state_keys:
            if records := self._index.find(key, self._project, self._run):
                return _Match(records[-1], "state")
        if record := self._find_by_appended_text():
            self.found_appended_text = True
            return _Match(record, "history")

        turns = self._digest.turns
        match = None
        if turns:
            match = self._match_turn(turns[0]) or self._match_reworded_turn(turns[0])
        if match and not self._index.is_followed(match.record, self._now):
            return match
        # A transfer that strips the calls from a history makes it look like a second branch from an older step.
        return self._match_transfer(_run_of(match)) or match or self._match_rewritten_history()

    def _match_rewritten_history(self) -> _Match | None:
        """Find a parent for a request whose latest turn matches no step's history."""
        turns = self._digest.turns
        older = next(filter(None, map(self._match_turn, turns[1:])), None) or self._match_id_in_text()
        if not turns:
            return older
        if record := self._find_by_response(turns[0], _run_of(older)):
            return _Match(record, "reply")
        self.skipped_latest_turn = older is not None
        return older

    def _match_turn(self, turn: HistoryTurn) -> _Match | None:
        """Find the step that produced a turn: by the history up to it, unless its ids point to another step."""
        messages = turn_messages(self._prompt, turn)
        id_keys = clues.find_id_keys(messages)
        by_history = self._break_tie(self._find(turn.history_after), id_keys)
        if by_history and (not id_keys or id_keys.intersection(by_history.unique_keys)):
            return _Match(by_history, "history")
        if by_id := self._find_by_id(id_keys):
            unique_keys = set(by_id.unique_keys)
            if any(unique_keys.intersection(clues.compaction_keys(message)) for message in messages):
                return _Match(by_id, "compaction")
            return _Match(by_id, "call_id")
        return _Match(by_history, "history") if by_history else None

    def _match_reworded_turn(self, turn: HistoryTurn) -> _Match | None:
        """Find a step that was sent the history before a turn, and whose response the turn resembles."""
        key = request_history_key(turn.history_before)
        records = self._find(key)
        if not records:
            return None
        messages = turn_messages(self._prompt, turn)
        id_keys = clues.find_id_keys(messages, search_text=True)
        words = b"".join(message.digest.words for message in messages)
        for message in messages:
            words += b"".join(remove_whitespace(call.name) for call in message.calls)
        similar = [record for record in self._find_open(key) if clues.resembles_response(words, record)]
        with_same_id = [record for record in records if id_keys.intersection(record.unique_keys)]
        best = self._break_tie(similar + with_same_id, id_keys)
        return _Match(best, "history") if best else None

    def _match_transfer(self, likely_run: str | None) -> _Match | None:
        messages = self._prompt.messages
        if not messages or any(message.calls or message.results for message in messages):
            return None
        version = (self._version.system_digest, self._version.tools_digest)
        other_agents = [
            record
            for record in self._find_open(clues.transfer_key(messages), _TRANSFER_WINDOW)
            if (record.system, record.tools) != version and record.conversation_start != self._conversation_start
        ]
        best = min(other_agents, key=lambda record: record.placement.run != likely_run, default=None)
        return _Match(best, "handoff") if best else None

    def _match_id_in_text(self) -> _Match | None:
        for message in reversed(self._prompt.messages):
            if record := self._find_by_id(clues.find_id_keys([message], search_text=True)):
                return _Match(record, "call_id")
        return None

    def _find_by_id(self, id_keys: set[bytes]) -> LinkRecord | None:
        """Find the latest step that issued one of these ids. An id that two responses had proves nothing."""
        issuers = [records[0] for records in map(self._find, id_keys) if len(records) == 1]
        return max(issuers, key=lambda record: (record.ended_at, record.step), default=None)

    def _find_by_appended_text(self) -> LinkRecord | None:
        """Find the step whose last message this request extends. If it extends several, the longest is the latest."""
        if not clues.may_have_appended_text(self._prompt):
            return None
        records = self._find_open(last_message_key(self._digest.before_last_message), _APPEND_WINDOW)
        same_agent = [record for record in records if record.system == self._version.system_digest]
        by_length: dict[int, list[LinkRecord]] = {}
        for record in same_agent[-_MAX_APPEND_CANDIDATES:]:
            if record.last_message and clues.find_appended_text(self._prompt, self._digest, record):
                by_length.setdefault(record.last_message.length, []).append(record)
        return self._break_tie(by_length[max(by_length)], set()) if by_length else None

    def _find_by_response(self, turn: HistoryTurn, likely_run: str | None) -> LinkRecord | None:
        """Find the step whose response is the latest turn, although the history before that turn has changed.

        A second clue must confirm the match. Either the step is in the same run, or the step has the same system prompt
        and also a long response, the same first message or the same previous turn.
        """
        records = self._find_open(turn_key(self._prompt, self._digest))
        run = self._run or likely_run
        if in_run := [record for record in records if record.placement.run == run]:
            return in_run[-1]
        records = [record for record in records if record.system == self._version.system_digest]
        if not is_distinctive([message.digest for message in turn_messages(self._prompt, turn)]):
            turn_before = turn_key(self._prompt, self._digest, turns_back=1)
            records = [
                record
                for record in records
                if record.conversation_start == self._conversation_start
                or (turn_before and record.previous_turn == turn_before)
            ]
        return self._break_tie(records, set())

    def _break_tie(self, records: list[LinkRecord], id_keys: set[bytes]) -> LinkRecord | None:
        """Choose the best of several possible parents. In a tie, the oldest wins."""

        def penalties(record: LinkRecord) -> tuple[bool, ...]:
            lacks_id = id_keys.isdisjoint((*record.unique_keys, *(call.id_key for call in record.calls)))
            ended_too_late = record.ended_at > self._now + STREAM_CLOSE_DELAY
            is_followed = self._index.is_followed(record, self._now)
            has_other_setup = record.setup != self._digest.setup
            has_other_caller = (record.caller.user, record.caller.session) != (self._caller.user, self._caller.session)
            return lacks_id, ended_too_late, is_followed, has_other_caller, has_other_setup

        return min(records, key=penalties, default=None)

    def _place_sub_agent(self) -> Placement | None:
        if self._digest.state_keys:
            return None
        messages = self._prompt.messages
        if self._digest.turns:  # the task comes after any examples or inherited history
            messages = messages[self._digest.turns[0].end :]
        for key in clues.task_keys(message for message in messages if message.role == "user"):
            if caller := min(self._find_sub_agent_callers(key), default=None):
                return Placement(caller.run, linked_by="argument", spawned_by=caller.tool_step)
        return None

    def _find_sub_agent_callers(self, key: bytes) -> Iterator[_SubAgentCaller]:
        for record in self._find_open(key, TOOL_CALL_WINDOW):
            for position, call in enumerate(record.calls):
                if key in call.argument_keys and self._could_be_sub_agent(record, call):
                    step = tool_step_id(record.step, position)
                    has_sub_agent = self._index.has_sub_agent(record, step)
                    yield _SubAgentCaller(has_sub_agent, record.ended_at, step, record.placement.run)

    def _could_be_sub_agent(self, record: LinkRecord, call: OpenCall) -> bool:
        """Whether this request could be a sub-agent of `call`, rather than another user's conversation. A model often
        passes its user's words to a search, and another user may send the same words.
        """
        if record.conversation_start == self._conversation_start:
            return False
        if self._run:
            return True
        has_same_tools = self._prompt.tools and record.tools == self._version.tools_digest
        has_same_prompt = record.system == self._version.system_digest
        has_same_task = record.conversation_start[1:] == self._conversation_start[1:]
        if has_same_tools and (has_same_prompt or has_same_task):  # this looks like the same agent
            return bool(_DELEGATING_TOOL.search(call.name))
        return True

    @functools.cached_property
    def _conversation_start(self) -> tuple[bytes, ...]:
        return conversation_start(self._prompt, self._version)

    def _find(self, key: bytes) -> list[LinkRecord]:
        records = self._index.find(key, self._project, self._run)
        if self._run or not (self._caller.user or self._caller.session):
            return records
        return [record for record in records if not self._caller.is_someone_else(record.caller)]

    def _find_unfollowed(self, key: bytes) -> list[LinkRecord]:
        return [record for record in self._find(key) if not self._index.is_followed(record, self._now)]

    def _find_open(self, key: bytes, max_age: timedelta = timedelta.max) -> list[LinkRecord]:
        """Find the unfollowed steps that had ended when this request came. `max_age` is ignored if the run is known."""
        if self._run:
            max_age = timedelta.max
        records = self._find_unfollowed(key)
        return [record for record in records if -STREAM_CLOSE_DELAY <= self._now - record.ended_at <= max_age]


def _retry_placement(failed: LinkRecord) -> Placement:
    first = failed.placement
    return Placement(first.run, first.parent, retry_of=failed.step, linked_by="retry", spawned_by=first.spawned_by)


def _run_of(match: _Match | None) -> str | None:
    return match.record.placement.run if match else None
