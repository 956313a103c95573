"""Finds the recorded call that a request repeats.

Requests match by their content and never by their order of arrival, so parallel calls may come in any order. Equal
requests get their recorded responses in turn: first the 429, then the 200.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.formats.pieces import split_body
from playhead.formats.recording import Recording
from playhead.journal.credentials import ambiguous_secrets_in_url
from playhead.journal.environment import looks_random
from playhead.replay.matching.calls import RecordedCall, RecordedCalls
from playhead.replay.matching.equivalence import HookComparison, differences_in_meaning
from playhead.replay.matching.ignores import Ignores, blank_ignored
from playhead.replay.matching.misses import Difference, Miss, common_affixes, differences, values_match
from playhead.replay.matching.normal_form import NormalForm, compile_ignores, normal_form
from playhead.replay.matching.remedies import Remedy, propose_remedy
from playhead.replay.matching.renaming import find_unsafe_name
from playhead.replay.matching.volatile import VolatileValues
from playhead.schemas import headers as own_headers
from playhead.schemas.events import Started
from playhead.schemas.exchange import HOOK, Request, get_header
from playhead.schemas.marks import REDACTED
from playhead.session.environment import SDKS, VIA_PREFIX
from playhead.wire import mcp
from playhead.wire.providers.registry import detect_api

_SHORTLIST_SIZE = 16
_MAX_OTHER_PATHS = 20
_MAX_LISTED_ENDPOINTS = 5
_MAX_MEASURED_DIFFERENCES = 50


class _IncomingRequest(NamedTuple):
    """A request that the agent sent during the replay."""

    upstream: str
    request: Request
    """The request without its secrets. A miss quotes only this one."""
    unscrubbed: Request
    form: NormalForm


class Matcher:
    """Matches requests against one recording, and marks each recorded call that it hands out as used."""

    def __init__(self, recording: Recording, ignores: Ignores) -> None:
        self.volatile_values = VolatileValues(recording)
        self._users_ignores = ignores
        self.ignores = [*self.volatile_values.build_ignores(), *ignores]
        """The rules in force. They grow when a coding agent shows a new name for its folder or a sub-agent."""
        self.tape = RecordedCalls(recording, self.ignores)
        self.calls = self.tape.all
        self._is_from_engine = is_from_engine(recording)
        self._index_calls()

    def _index_calls(self) -> None:
        self._calls_by_key: defaultdict[bytes, list[RecordedCall]] = defaultdict(list)
        self._redacted_calls: list[RecordedCall] = []
        for call in filter(_is_playable, self.calls):
            self._calls_by_key[call.key].append(call)
            if call.exchange.redacted or REDACTED in call.endpoint:
                self._redacted_calls.append(call)

    def match(self, upstream: str, request: Request, unscrubbed: Request | None = None) -> RecordedCall | Miss:
        """Return the recorded call that the request repeats, or else a miss.

        `request` has had its secrets removed. `unscrubbed` may match too, since a text that is a secret on this
        machine may not have been one where the tape was recorded.
        """
        self._learn_names(request)
        incoming = _IncomingRequest(upstream, request, unscrubbed or request, normal_form(request, self.ignores))
        equal_calls = self._find_equal(incoming)
        unused = _unused(equal_calls)
        if unused:
            return self._use_best(unused, incoming)
        equivalent = self._find_equivalent(incoming)
        if equivalent:
            return self._use_best([equivalent], incoming)
        if equal_calls and equal_calls[-1].is_setup:
            return equal_calls[-1]

        miss = _already_used(equal_calls) if equal_calls else self._explain_no_match(incoming)
        return replace(miss, tool=incoming.form.tool)

    def rewind(self) -> None:
        """Mark every call as unused, for the next replay."""
        for call in self.calls:
            call.rewind()

    def is_repeated(self, call: RecordedCall) -> bool:
        """Return whether the tape has the same request again, still unused."""
        return bool(_unused(self._calls_by_key[call.key]))

    def is_retried_by_sdk(self, call: RecordedCall) -> bool:
        """Return whether the next equal request on the tape is an SDK's automatic retry."""
        repeats = _unused(self._calls_by_key[call.key])
        if not repeats:
            return False
        return get_header(repeats[0].exchange.request.headers, "x-stainless-retry-count") not in (None, "0")

    def _learn_names(self, request: Request) -> None:
        """Hide the request's new names from now on, also where the tape happens to have them."""
        names = [name.encode(errors="replace") for name in self.volatile_values.learn_names(request)]
        if not names:
            return
        self.ignores = [*self.volatile_values.build_ignores(), *self._users_ignores]
        for call in self.calls:
            recorded = call.request
            if any(name in recorded.body for name in names):
                call.key = normal_form(recorded, self.ignores).key()
        self._index_calls()

    def _find_equal(self, incoming: _IncomingRequest) -> list[RecordedCall]:
        """Return the calls with the request's normal form, whether they are used or not."""
        equal_calls = self._calls_with_form(incoming.form, incoming.upstream)
        if _unused(equal_calls) or incoming.unscrubbed.body == incoming.request.body:
            return equal_calls
        unscrubbed_form = normal_form(incoming.unscrubbed, self.ignores)
        return self._calls_with_form(unscrubbed_form, incoming.upstream) or equal_calls

    def _calls_with_form(self, form: NormalForm, upstream: str) -> list[RecordedCall]:
        return [call for call in self._calls_by_key.get(form.key(), []) if _can_answer_for(call, upstream)]

    def _find_equivalent(self, incoming: _IncomingRequest) -> RecordedCall | None:
        """Return an unused call that is not equal to the request, but differs only in a way that does not count."""
        call = _first_unused(self._redacted_calls, incoming, self._matches_redacted_call)
        if call:
            return call
        if REDACTED.encode() in incoming.unscrubbed.body:
            call = _first_unused(self.calls, incoming, self._matches_with_passed_on_marker)
            if call:
                return call
        if self._is_from_engine or incoming.request.method == HOOK:
            return _first_unused(self.calls, incoming, self._matches_in_meaning)
        return None

    def _matches_redacted_call(self, call: RecordedCall, incoming: _IncomingRequest) -> bool:
        """Return whether the two match, if the tape's redaction markers may stand for any value in the request."""
        return (
            _can_answer_for(call, incoming.upstream)
            and values_match(call.endpoint, incoming.form.endpoint)
            and values_match(self._content_of(call), incoming.form.content)
        )

    def _matches_with_passed_on_marker(self, call: RecordedCall, incoming: _IncomingRequest) -> bool:
        """Return whether the two match, if the request's redaction markers may stand for any value on the tape. This
        happens when the agent got a marker in a response from the tape, and sends the marker back.
        """
        return (
            call.endpoint == incoming.form.endpoint
            and _can_answer_for(call, incoming.upstream)
            and values_match(incoming.form.content, self._content_of(call))
        )

    def _matches_in_meaning(self, call: RecordedCall, incoming: _IncomingRequest) -> bool:
        return call.endpoint == incoming.form.endpoint and not self._differences(call, incoming, self.ignores)

    def _use_best(self, calls: Sequence[RecordedCall], incoming: _IncomingRequest) -> RecordedCall | Miss:
        """Use one of several unused calls whose text matches the request, and note what could not be compared."""

        def drawbacks(call: RecordedCall) -> tuple[bool, ...]:
            return self._has_other_url(call, incoming), call.is_spared, call.exchange.upstream != incoming.upstream

        call = min(calls, key=drawbacks)
        if self._has_other_url(call, incoming):
            # A random-looking value may be a key that has been rotated. Any other value is a real change.
            if not all(looks_random(value) for value in ambiguous_secrets_in_url(incoming.unscrubbed.path)):
                return Miss(
                    kind="differs",
                    step=call.n,
                    path="url",
                    recorded=call.exchange.request.path,
                    received="the same URL, with another value where one was removed from the tape",
                )
            call.doubt = "its URL has another key or id than the one that was removed from the tape"
        elif incoming.request.method == HOOK:
            call.doubt = HookComparison(incoming.request, incoming.form.content, call, self._content_of(call)).doubt()

        new_names = self.volatile_values.find_new_names(call, incoming.unscrubbed)
        unsafe_name = find_unsafe_name(call.exchange.response.body, new_names) if call.exchange.response else None
        if unsafe_name:
            old, new = unsafe_name
            received = f"{new}, which a recorded command could misread. Use a name without spaces or quotes"
            return Miss(kind="differs", step=call.n, path="folder", recorded=old, received=received)
        call.new_names = new_names
        call.used = True
        call.replayed_thread = get_header(incoming.request.headers, own_headers.THREAD)
        return call

    def _has_other_url(self, call: RecordedCall, incoming: _IncomingRequest) -> bool:
        """Return whether the checksums show that the two URLs differed before their secrets were removed."""
        recorded = call.exchange.request.url_checksum
        received = incoming.request.url_checksum
        if not recorded or not received or recorded == received:
            return False
        return bool(blank_ignored(incoming.unscrubbed.path, self.ignores) == incoming.unscrubbed.path)

    def _explain_no_match(self, incoming: _IncomingRequest) -> Miss:
        """Describe how the request differs from the nearest recorded call."""
        similar_calls = self._find_similar(incoming.form.endpoint)
        if not similar_calls:
            return self._nothing_like(incoming.form, incoming.upstream)

        shortlist = _shortlist(similar_calls, incoming.request)
        compared = {call: self._differences(call, incoming, self.ignores) for call in shortlist}
        nearest = min(compared, key=lambda call: (len(compared[call]), call.used, _text_distance(compared[call])))
        found = compared[nearest]
        if not found:  # it matches through a redaction marker, but was played already
            return _already_used([nearest])

        recorded, received = found[0].excerpts()
        remedy = self._find_remedy(nearest, incoming, found)
        follows_last_call = nearest is similar_calls[-1] and nearest.used
        return Miss(
            kind="differs",
            step=nearest.n,
            path=found[0].path,
            recorded=recorded,
            received=received,
            other_paths=tuple(difference.path for difference in found[1 : 1 + _MAX_OTHER_PATHS]),
            ignore=remedy.pattern,
            ignore_paths=remedy.paths,
            past_the_end=follows_last_call and all(difference.is_appended for difference in found),
        )

    def _find_remedy(self, call: RecordedCall, incoming: _IncomingRequest, found: Sequence[Difference]) -> Remedy:
        """Return the options that would make the request match this call, after trying them. It may be empty."""
        remedy = None if call.used else propose_remedy(found)
        if not remedy:
            return Remedy()
        patterns = [remedy.pattern] if remedy.pattern else []
        ignores = [*self.ignores, *compile_ignores(patterns, remedy.paths)]
        retried = incoming._replace(form=normal_form(incoming.request, ignores))
        if self._differences(call, retried, ignores):
            return Remedy()
        return remedy

    def _find_similar(self, endpoint: str) -> list[RecordedCall]:
        """Return the calls to this endpoint, or else those with the same API, HTTP method or tool."""
        same_endpoint = [call for call in self.calls if call.endpoint == endpoint and _is_playable(call)]
        if same_endpoint:
            return same_endpoint
        first_word = endpoint.split()[0]
        return [call for call in self.calls if call.endpoint != endpoint and call.endpoint.split()[0] == first_word]

    def _nothing_like(self, form: NormalForm, upstream: str) -> Miss:
        """Build a miss that lists the tape's endpoints. Tools come first for a tool call, and last for other calls."""
        calls = [call for call in self.calls if call.is_work]
        calls.sort(key=lambda call: call.endpoint.startswith("tool:") != bool(form.tool))
        endpoints = list(dict.fromkeys(call.endpoint for call in calls))
        recorded = ", ".join(endpoints[:_MAX_LISTED_ENDPOINTS])
        miss = Miss(kind="nothing_like_it", path="endpoint", recorded=recorded, received=form.endpoint)
        if form.tool or any(call.exchange.upstream == upstream for call in self.calls):
            return miss
        return replace(miss, new_upstream=upstream)

    def _differences(self, call: RecordedCall, incoming: _IncomingRequest, ignores: Ignores) -> list[Difference]:
        recorded = normal_form(call.request, ignores)
        if recorded.endpoint == incoming.form.endpoint:
            api = detect_api(incoming.request)
            if self._is_from_engine and api:
                return differences_in_meaning(api, call.request, incoming.request, ignores)
            if incoming.request.method == HOOK:
                return HookComparison(incoming.request, incoming.form.content, call, recorded.content).differences()

        found = []
        if not _can_answer_for(call, incoming.upstream):
            found.append(Difference("upstream", call.exchange.upstream, incoming.upstream))
        found += differences(recorded.endpoint, incoming.form.endpoint, "endpoint")
        found += differences(recorded.content, incoming.form.content)
        return found

    def _content_of(self, call: RecordedCall) -> object:
        return normal_form(call.request, self.ignores).content


def is_from_engine(recording: Recording) -> bool:
    """Return whether the recording is a replay that had no command."""
    started = Started.find_latest(recording.events)
    return started is not None and bool(started.replay_of) and not started.command


def _unused(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    return [call for call in calls if not call.used]


def _first_unused(
    calls: Iterable[RecordedCall],
    incoming: _IncomingRequest,
    matches: Callable[[RecordedCall, _IncomingRequest], bool],
) -> RecordedCall | None:
    return next((call for call in calls if not call.used and matches(call, incoming)), None)


def _already_used(calls: Sequence[RecordedCall]) -> Miss:
    recorded = "asked once" if len(calls) == 1 else f"asked {len(calls)} times"
    return Miss(kind="already_used", step=calls[-1].n, path="", recorded=recorded, received="asked again")


def _is_playable(call: RecordedCall) -> bool:
    """Return whether a request can be matched against this call."""
    if mcp.resumed_after(call.exchange.request):  # a resumed stream is found through the call that it continues
        return False
    if call.exchange.response or not call.rpc:
        return True
    # If a stream or a probe has no response, its client closed it when it no longer needed it.
    return call.rpc.kind is not mcp.RpcKind.LISTEN and call.rpc.method != mcp.DISCOVER


def _can_answer_for(call: RecordedCall, upstream: str) -> bool:
    """Return whether a recorded call can answer a request to this upstream."""
    recorded_upstream = call.exchange.upstream
    if recorded_upstream == upstream:
        return True
    if detect_api(call.exchange.request):  # a model is the same behind any upstream
        return True
    # A replay points each SDK at its default upstream, whichever it used in the recording.
    is_other_service = recorded_upstream.startswith(VIA_PREFIX) or call.rpc is not None
    return upstream in SDKS and not is_other_service


def _shortlist(calls: Sequence[RecordedCall], request: Request) -> list[RecordedCall]:
    """Return the next few unused calls, and the few that share most pieces with the request.

    Comparing the request with every call of a long tape would be slow.
    """
    request_pieces = Counter(split_body(request.body).hashes)

    def count_unshared_pieces(call: RecordedCall) -> int:
        call_pieces = Counter(call.body.hashes)
        return (request_pieces - call_pieces).total() + (call_pieces - request_pieces).total()

    next_unused = _unused(calls)[:_SHORTLIST_SIZE]
    most_similar = sorted(calls, key=count_unshared_pieces)[:_SHORTLIST_SIZE]
    return list(dict.fromkeys(next_unused + most_similar))


def _text_distance(found: Sequence[Difference]) -> int:
    """Return roughly how many characters differ."""
    distance = 0
    for difference in found[:_MAX_MEASURED_DIFFERENCES]:
        recorded, received = difference.excerpts()
        distance += max(len(recorded), len(received)) - sum(common_affixes(recorded, received))
    return distance
