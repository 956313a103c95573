"""Chooses each step's run and parent, by the rules that docs/runs.md lists in the same order.

Chooses the run of a tool's traffic that has no label: that of the model which has just asked for such a call.
"""

import functools
import hashlib
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from playhead.analysis.digests import hashed, named
from playhead.analysis.linking import clues
from playhead.analysis.linking import clues as echoes
from playhead.analysis.linking import clues as likeness
from playhead.analysis.linking.history import HistoryDigest, HistoryTurn, echo_of, is_telling, reply_key
from playhead.analysis.linking.index import (
    CLOSING,
    TOOL_PATIENCE,
    Caller,
    LinkIndex,
    LinkRecord,
    OpenCall,
    asked_key,
    grown_key,
    value_key,
)
from playhead.analysis.versions import PromptVersion
from playhead.schemas.exchange import STDIO, Exchange, header
from playhead.schemas.messages import squeezed
from playhead.schemas.readings import WireFacts, tool_step_id
from playhead.schemas.runs import Placement
from playhead.wire.late_results import Handle
from playhead.wire.mcp import SESSION_HEADER
from playhead.wire.providers.base import Prompt

_PROMPT = timedelta(seconds=5)  # an asker that has waited longer may have died, so it goes behind those that have not


def run_that_asked(endings: LinkIndex, wire: WireFacts, now: datetime) -> str | None:
    """Several users may wait for the same call, and each gets one."""
    return endings.serve(step) if (step := asker_of(endings, wire, now)) else None


def asker_of(endings: LinkIndex, wire: WireFacts, now: datetime) -> str | None:
    """The tool step that this is likeliest to be."""
    sent, found = {*wire.values, likeness.NO_VALUES}, []
    for value in sent:
        for ending in endings.under(value_key(value), None):
            if endings.is_followed(ending, now) or not -CLOSING <= (age := now - ending.at) <= TOOL_PATIENCE:
                continue
            for index, call in enumerate(ending.calls):
                if call.values[:1] == (value,) and _may_be(call.name, value, wire):
                    step = tool_step_id(ending.step, index)
                    lacking, is_served = len(set(call.values) - sent), endings.is_served(ending, step)
                    found.append((lacking, is_served, age > _PROMPT, age if age > _PROMPT else -age, step))
    return min(found)[-1] if found else None


def _may_be(name: str, value: str, wire: WireFacts) -> bool:
    if wire.seen == "http":
        return value != likeness.NO_VALUES
    return bool(likeness.name_fit(likeness.words_of(name), wire.words))


def run_of_server(exchange: Exchange) -> str:
    """For what no model asked of an MCP server. Over HTTP a connection may have no id, and its first call never has."""
    session = header(exchange.request.headers, SESSION_HEADER) if exchange.request.method == STDIO else None
    return named("mcp", exchange.upstream, session or str(exchange.started_at.timestamp() // 3600)).hex()[:16]


_RETRY_WINDOW = timedelta(minutes=2)  # as long as the SDKs wait on a retry-after
_CLOCK_SLACK = timedelta(milliseconds=50)
_GROWTH_WINDOW = timedelta(hours=1)
_HANDOFF_WINDOW = timedelta(seconds=30)
_DELEGATES = re.compile(r"(?i)agent|delegat|spawn|worker|^task$")
_MOST_GROWN = 64  # every conversation of one message has the same stem, and each try hashes the text


class MissingParent(NamedTuple):
    """It follows a `turn` that is not known; or its parent is in `doubt`; or it is new, but may have an `origin`."""

    kind: Literal["turn", "doubt", "origin"]
    after: bytes | None = None  # the cue of the request that it follows; None if it could be any
    cue: bytes | None = None  # its own: the last thing said in it


def opening_of(prompt: Prompt, setup: PromptVersion) -> tuple[bytes, ...]:
    return hashed(setup.system_digest, setup.tools_digest), hashed(squeezed(prompt.task or ""))


def shorter_key(trace: HistoryDigest, setup: PromptVersion) -> bytes:
    """The same for a request that was too long and for its retry with less history."""
    return hashed(b"shorter", setup.system_digest, setup.tools_digest, trace.cue)


def caller_of(exchange: Exchange, prompt: Prompt) -> Caller:
    user = prompt.user or exchange.labels.tags.get("user")
    digest = named("user", user) if user else b""
    return Caller(exchange.upstream, exchange.request.key_checksum, digest, exchange.labels.run is not None)


def prior_of(prompt: Prompt, trace: HistoryDigest, back: int = 0) -> bytes:
    """The reply key of the request's last assistant turn, or of one further back."""
    if len(trace.turns) <= back:
        return b""
    return reply_key(trace.turns[back].cue, [message.gist for message in echo_of(prompt, trace.turns[back])])


def place(
    endings: LinkIndex,
    exchange: Exchange,
    prompt: Prompt,
    trace: HistoryDigest,
    setup: PromptVersion,
    run: str | None = None,
) -> Placement:
    """`run` is given when it is already known, as on a tape."""
    run, own = _by_headers(endings, exchange, run)
    found = _known(endings, exchange, run) or _Search(endings, exchange, prompt, trace, setup, run).placement()
    return found or own


def place_call(
    endings: LinkIndex, exchange: Exchange, wire: WireFacts | None, is_mcp: bool, handle: Handle | None, run: str | None
) -> Placement | None:
    """The run of what may be a tool's traffic, within which its parent is found later. None leaves it to `place`."""
    run, own = _by_headers(endings, exchange, run)
    if known := _known(endings, exchange, run):
        return known
    if handle and (first := endings.under(named(*handle), run)):
        return Placement(first[-1].placement.run, linked_by="state")
    if not run and wire and (asking := run_that_asked(endings, wire, exchange.started_at)):
        return Placement(asking, linked_by="call")
    if is_mcp and not run:
        return Placement(run_of_server(exchange), linked_by="server")
    return own if is_mcp or (wire and wire.seen == "hook") else None


def lack_of(
    endings: LinkIndex, exchange: Exchange, prompt: Prompt, trace: HistoryDigest, setup: PromptVersion
) -> MissingParent | None:
    """For a store that several recorders share, where the step before this one may still be on its way."""
    search = _Search(endings, exchange, prompt, trace, setup, _by_headers(endings, exchange, None)[0])
    found = search.placement()
    if endings.get(exchange.id) or (found and found.retry_of):
        return None
    if (header(exchange.request.headers, "x-stainless-retry-count") or "0") != "0":
        return MissingParent("turn", trace.cue, trace.cue)
    replies = trace.turns[bool(trace.prefill) :]
    cues = None if trace.states or search.has_grown or not replies else replies[0].cue, trace.cue
    if search.has_a_gap:
        return MissingParent("turn", *cues)
    if found and (parent := endings.get(found.parent)):
        proofs = clues.proofs_in(echo_of(prompt, trace.turns[0])) if trace.turns else set()
        if not proofs.isdisjoint(parent.proofs):
            return None
        is_weak = found.linked_by in ("reply", "handoff") or search.has_grown or trace.conversation
        is_anothers = (proofs and parent.proofs) or endings.is_followed(parent, exchange.started_at)
        return MissingParent("doubt", *cues) if is_weak or is_anothers else None
    if prompt.continues or replies:
        return MissingParent("turn", *cues)
    return None if found or not prompt.messages else MissingParent("origin", *cues)


def lack_of_call(endings: LinkIndex, exchange: Exchange, wire: WireFacts | None) -> MissingParent | None:
    is_placed = not wire or _by_headers(endings, exchange, None)[0] or asker_of(endings, wire, exchange.started_at)
    return None if is_placed else MissingParent("origin")


def _by_headers(endings: LinkIndex, exchange: Exchange, run: str | None) -> tuple[str | None, Placement]:
    """Its run, if that is settled, and its placement if it follows from no step."""
    headers = exchange.request.headers
    session, trace_id = clues.session_of(headers), clues.trace_id_of(headers)
    rule = "label" if exchange.labels.run else "session" if session else "trace" if trace_id else None
    # An agent with no span of its own starts a new trace on every call, so a new trace rules nothing out.
    run = run or exchange.labels.run or session or (endings.run_of_trace(trace_id) if trace_id else None)
    own = trace_id.hex()[:16] if trace_id else hashlib.sha256(exchange.id.encode()).hexdigest()[:16]
    return run, Placement(run or own, linked_by=rule)


def _known(endings: LinkIndex, exchange: Exchange, run: str | None) -> Placement | None:
    """If it is read again, as after the journal's position was lost."""
    known = endings.get(exchange.id)
    return known.placement if known and run in (None, known.placement.run) else None


class _Search:
    def __init__(
        self,
        endings: LinkIndex,
        exchange: Exchange,
        prompt: Prompt,
        trace: HistoryDigest,
        setup: PromptVersion,
        run: str | None,
    ) -> None:
        self._endings = endings
        self._now = exchange.started_at
        self._prompt = prompt
        self._trace = trace
        self._setup = setup
        self._run = run
        self._caller = caller_of(exchange, prompt)
        self.has_a_gap = self.has_grown = False

    def placement(self) -> Placement | None:
        failed = self._retried(self._trace.attempt)
        found = None if failed else self._continued()
        failed = failed or self._shortened(found[0] if found else None)
        if failed:
            earlier = failed.placement
            return Placement(earlier.run, earlier.parent, failed.step, "retry", earlier.spawned_by)
        if found and found[0].is_compaction:
            return Placement(found[0].placement.run, found[0].placement.parent, linked_by="compaction")
        if found:
            return Placement(found[0].placement.run, found[0].step, linked_by=found[1])
        return self._spawned()

    def _under(self, key: bytes) -> list[LinkRecord]:
        return self._endings.under(key, self._run)

    def _unfollowed(self, endings: Iterable[LinkRecord]) -> list[LinkRecord]:
        return [ending for ending in endings if not self._endings.is_followed(ending, self._now)]

    def _open(self, key: bytes, patience: timedelta = timedelta.max) -> list[LinkRecord]:
        """Those that had ended when this request came, and that nothing follows yet. In one run, any age will do."""
        oldest = timedelta.max if self._run else patience
        return [one for one in self._unfollowed(self._under(key)) if -CLOSING <= self._now - one.at <= oldest]

    @functools.cached_property
    def _opening(self) -> tuple[bytes, ...]:
        return opening_of(self._prompt, self._setup)

    def _retried(self, key: bytes) -> LinkRecord | None:
        failures = filter(self._has_the_same_caller, self._unfollowed(self._under(key)))
        recent = (ending for ending in failures if -_CLOCK_SLACK <= self._now - ending.at <= _RETRY_WINDOW)
        return min(recent, key=lambda ending: ending.setup != self._trace.setup, default=None)

    def _has_the_same_caller(self, ending: LinkRecord) -> bool:
        ours, theirs = self._caller, ending.caller
        if ours.user != theirs.user:
            return False
        # Anyone may open with the same words, and must not be drawn into a labelled run or into one that is refused.
        is_a_refused_opening = ending.was_refused and not ending.placement.parent
        if not self._run and (theirs.has_a_label or is_a_refused_opening):
            return False
        # An agent that falls back to another provider has another key for it.
        is_a_fallback = self._run is not None and ours.upstream != theirs.upstream
        return ours.key == theirs.key or is_a_fallback

    def _shortened(self, parent: LinkRecord | None) -> LinkRecord | None:
        """A call that was too long, of which this is a shorter form. `parent` is what the history alone points to."""
        failed = self._retried(shorter_key(self._trace, self._setup))
        if not failed or self._trace.size >= failed.size:
            return None
        if parent:
            return failed if self._endings.descends(failed, parent) else None
        shares_a_turn = failed.prior and failed.prior == prior_of(self._prompt, self._trace)
        return failed if shares_a_turn or (self._run and failed.placement.parent and not self._trace.turns) else None

    def _continued(self) -> tuple[LinkRecord, str] | None:
        for key in self._trace.states:
            if candidates := self._under(key):
                return candidates[-1], "state"
        if grown := self._grown():
            self.has_grown = True
            return grown, "history"
        latest, earlier = next(iter(self._trace.turns), None), self._trace.turns[1:]
        found = (self._at(latest) or self._reworded(latest)) if latest else None
        is_taken = not found or self._endings.is_followed(found[0], self._now)
        if is_taken and (caller := self._handed_off(found[0].placement.run if found else None)):
            return caller, "handoff"
        if found:
            return found
        further_back = next(filter(None, map(self._at, earlier)), None) or self._named_in_prose()
        if latest and (cut_off := self._same_reply(latest, further_back and further_back[0].placement.run)):
            return cut_off, "reply"
        self.has_a_gap = bool(further_back and latest)
        return further_back

    def _best(self, candidates: list[LinkRecord], proofs: set[bytes]) -> LinkRecord | None:
        def distance(ending: LinkRecord) -> tuple[bool, ...]:
            is_proven = not proofs.isdisjoint((*ending.proofs, *(call.id for call in ending.calls)))
            return (
                not is_proven,
                ending.at > self._now + CLOSING,
                self._endings.is_followed(ending, self._now),
                ending.setup != self._trace.setup,
            )

        return min(candidates, key=distance, default=None)  # of equals, the oldest

    def _grown(self) -> LinkRecord | None:
        if not echoes.may_have_grown(self._prompt):
            return None
        system = self._setup.system_digest
        same_agent = (one for one in self._open(grown_key(self._trace.stem), _GROWTH_WINDOW) if one.system == system)
        candidates = list(same_agent)[-_MOST_GROWN:]
        grown = [ending for ending in candidates if echoes.added_text(self._prompt, self._trace, ending)]
        longest = max((ending.last.length for ending in grown if ending.last), default=0)
        return self._best([ending for ending in grown if ending.last and ending.last.length == longest], set())

    def _handed_off(self, likely_run: str | None) -> LinkRecord | None:
        messages, setup = self._prompt.messages, (self._setup.system_digest, self._setup.tools_digest)
        if not messages or any(message.calls or message.results for message in messages):
            return None
        callers = self._open(clues.handoff_key(messages), _HANDOFF_WINDOW)
        others = (one for one in callers if (one.system, one.tools) != setup and one.opening != self._opening)
        return min(others, key=lambda one: one.placement.run != likely_run, default=None)

    def _at(self, turn: HistoryTurn) -> tuple[LinkRecord, str] | None:
        """The step that gave this turn: by the history up to it, or else by its calls' ids."""
        proofs = clues.proofs_in(echo_of(self._prompt, turn))
        by_history = self._best(self._under(turn.after), proofs)
        if by_history and (not proofs or not proofs.isdisjoint(by_history.proofs)):
            return by_history, "history"
        compactions = {key for message in echo_of(self._prompt, turn) for key in clues.compaction_keys(message)}
        if by_id := self._proven_by(proofs):
            return by_id, "call_id" if compactions.isdisjoint(by_id.proofs) else "compaction"
        return (by_history, "history") if by_history else None

    def _proven_by(self, proofs: set[bytes]) -> LinkRecord | None:
        """An id that two replies had proves nothing."""
        issuers = (found[0] for proof in proofs if len(found := self._under(proof)) == 1)
        return max(issuers, key=lambda ending: (ending.at, ending.step), default=None)

    def _reworded(self, turn: HistoryTurn) -> tuple[LinkRecord, str] | None:
        """The history is a step's, and the turn after it is not quite that step's reply."""
        if not (asked := self._under(asked_key(turn.before))):
            return None
        said = echo_of(self._prompt, turn)
        proofs = clues.proofs_in(said, in_prose=True)
        words = b"".join([*(one.gist.words for one in said), *(squeezed(c.name) for one in said for c in one.calls)])
        alike = [ending for ending in self._open(asked_key(turn.before)) if echoes.resembles(words, ending)]
        found = self._best(alike + [ending for ending in asked if not proofs.isdisjoint(ending.proofs)], proofs)
        return (found, "history") if found else None

    def _named_in_prose(self) -> tuple[LinkRecord, str] | None:
        for message in reversed(self._prompt.messages):
            if found := self._proven_by(clues.proofs_in([message], in_prose=True)):
                return found, "call_id"
        return None

    def _same_reply(self, turn: HistoryTurn, likely_run: str | None) -> LinkRecord | None:
        """The history was cut or rewritten, and its last turn is a step's reply. That takes one more sign."""
        prompt, trace = self._prompt, self._trace
        candidates = self._open(prior_of(prompt, trace))
        if in_run := [ending for ending in candidates if ending.placement.run == (self._run or likely_run)]:
            return in_run[-1]
        telling = is_telling([message.gist for message in echo_of(prompt, turn)])
        before = prior_of(prompt, trace, back=1)
        signed = [
            ending
            for ending in candidates
            if ending.system == self._setup.system_digest
            and (telling or ending.opening == self._opening or (before and ending.prior == before))
        ]
        return self._best(signed, set())

    def _spawned(self) -> Placement | None:
        if self._trace.states:
            return None
        first = self._prompt.messages[self._trace.turns[0].end if self._trace.turns else 0 :]
        for key in clues.opening_keys(message for message in first if message.role == "user"):
            calls = [
                (self._endings.is_claimed(ending, step), ending.at, step, ending.placement.run)
                for ending in self._open(key, TOOL_PATIENCE)
                for index, call in enumerate(ending.calls)
                if key in call.arguments
                and self._may_start(ending, call)
                and (step := tool_step_id(ending.step, index))
            ]
            if calls:
                _, _, step, run = min(calls)
                return Placement(run, linked_by="argument", spawned_by=step)
        return None

    def _may_start(self, caller: LinkRecord, call: OpenCall) -> bool:
        """A model often passes its user's words on to a search. Another user who says them is not its sub-agent."""
        if caller.opening == self._opening:
            return False
        users = {caller.caller.user, self._caller.user} - {b""}
        if len(users) > 1 and not self._run:
            return False
        if self._run or not self._prompt.tools or caller.tools != self._setup.tools_digest:
            return True
        # The caller's own tools: this may be the same agent, with a prompt that names its user.
        is_the_same = caller.system == self._setup.system_digest or caller.opening[1:] == self._opening[1:]
        return not is_the_same or bool(_DELEGATES.search(call.name))
