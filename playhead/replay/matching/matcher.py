"""Finds the recorded call that a request repeats: by its content, never by the order of arrival.

Holds a request against one that the engine composed.

No agent would spell a history just as the engine does, so there its messages count by what they say.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from playhead.formats.pieces import cut
from playhead.formats.recording import Recording
from playhead.journal.credentials import doubtful_in_url
from playhead.journal.environment import looks_random
from playhead.replay.matching.calls import HookedRequest, RecordedCall, RecordedCalls
from playhead.replay.matching.misses import Difference, Miss, differences, shared_ends, suggest_ignore
from playhead.replay.matching.normal_form import NormalForm, blanked, normal_form
from playhead.schemas import headers as own_headers
from playhead.schemas.apis import Api
from playhead.schemas.events import Started
from playhead.schemas.exchange import HOOK, REDACTED, Request, header
from playhead.schemas.messages import MediaPart, Message, ToolCallPart, ToolResultPart
from playhead.session.environment import SDKS, VIA
from playhead.wire import mcp
from playhead.wire.providers.registry import api_of
from playhead.wire.requests import PromptReader
from playhead.wire.values import Json, obj

_READ_AS_MESSAGES = frozenset(
    {"messages", "input", "contents", "system", "instructions", "systemInstruction", "system_instruction"}
    | {"previous_response_id", "conversation"}
)


def is_composed(recording: Recording) -> bool:
    started = Started.among(recording.events)
    return bool(started and started.replay_of and not started.command)


def unlike(api: Api, composed: Request, received: Request, ignores: Sequence[re.Pattern[str]]) -> list[Difference]:
    (ours, _), (theirs, is_partial) = (_meaning(api, one, ignores) for one in (composed, received))
    if is_partial:  # the engine sends whole what the agent leaves with the provider
        turns = [at for at, said in enumerate(ours["history"]) if "assistant" in said or "call" in said]
        ours["history"] = ours["history"][max(turns, default=-1) + 1 :]
    return list(differences(ours, theirs))


def _meaning(api: Api, request: Request, ignores: Sequence[re.Pattern[str]]) -> tuple[Json, bool]:
    prompt = PromptReader(is_bounded=False).read(api, request, cut(request.body))
    rest = {key: one for key, one in obj(normal_form(request, ignores).content).items() if key not in _READ_AS_MESSAGES}
    system = "\n\n".join(one.text for one in prompt.messages if one.role == "system")
    history = [said for one in prompt.messages if one.role != "system" for said in _said_in(one)]
    return rest | blanked({"system": system, "history": history}, ignores), bool(
        prompt.continues or prompt.conversation
    )


def _said_in(message: Message) -> Iterator[dict[str, Any]]:
    if text := message.text.strip():
        yield {message.role: text}
    for part in message.actions:
        if isinstance(part, ToolCallPart):
            yield {"call": part.name, "arguments": part.arguments}
        elif isinstance(part, ToolResultPart):
            yield {"result": part.text}
        elif isinstance(part, MediaPart):
            yield {"attachment": part.data or part.url}


_SHORTLIST = 16
_OTHER = "the same, with another value in the place of the one that was removed"


class Matcher:
    def __init__(self, recording: Recording, ignores: Sequence[re.Pattern[str]]) -> None:
        self._ignores = ignores
        self._is_composed = is_composed(recording)
        self.tape = RecordedCalls(recording, ignores)
        self.takes = self.tape.all
        self._by_key: defaultdict[bytes, list[RecordedCall]] = defaultdict(list)
        self._redacted: list[RecordedCall] = []
        for take in filter(_can_be_played, self.takes):
            self._by_key[take.key].append(take)
            if take.exchange.redacted or REDACTED in take.endpoint:
                self._redacted.append(take)

    def match(self, upstream: str, request: Request, unscrubbed: Request | None = None) -> RecordedCall | Miss:
        """Equal requests get their recordings in turn. Among them, those of the same upstream come first.

        A miss quotes only `request`. `unscrubbed` may match too: a secret here may have been none when recorded.
        """
        form = normal_form(request, self._ignores)
        equal = self._equal(upstream, form)
        if unscrubbed and unscrubbed.body != request.body and all(take.used for take in equal):
            equal = self._equal(upstream, normal_form(unscrubbed, self._ignores)) or equal
        if all(take.used for take in equal):
            unused = (take for take in self._redacted if not take.used and _serves(take, upstream))
            equal = next(([take] for take in unused if self._fits(take, form)), equal)
        if all(take.used for take in equal) and REDACTED.encode() in (unscrubbed or request).body:
            # The agent passes on a mark that it got from the tape, in a request that was recorded with the value.
            unused = (take for take in self.takes if not take.used and take.endpoint == form.endpoint)
            equal = next(([take] for take in unused if _serves(take, upstream) and self._stands_for(form, take)), equal)
        if all(take.used for take in equal) and (self._is_composed or request.method == HOOK):
            unused = (take for take in self.takes if not take.used and take.endpoint == form.endpoint)
            equal = next(([take] for take in unused if not self._differences(take, upstream, request, form)), equal)
        if unused_takes := [take for take in equal if not take.used]:
            return self._use(unused_takes, upstream, request, unscrubbed or request, form)
        if equal and equal[-1].rpc and equal[-1].rpc.role is mcp.RpcKind.SETUP:
            return equal[-1]
        return replace(self._miss(upstream, request, form, equal), tool=form.tool)

    def _use(
        self, takes: list[RecordedCall], upstream: str, request: Request, sent: Request, form: NormalForm
    ) -> RecordedCall | Miss:
        """Picks one of the unused recordings that are equal as far as their text shows. `sent` is not scrubbed."""
        is_ignored = any(ignore.search(sent.path) for ignore in self._ignores)

        def has_another_url(take: RecordedCall) -> bool:
            checksums = take.exchange.request.url_checksum, request.url_checksum
            return all(checksums) and checksums[0] != checksums[1] and not is_ignored

        take = min(takes, key=lambda take: (has_another_url(take), take.is_spared, take.exchange.upstream != upstream))
        if has_another_url(take):
            if not all(map(looks_random, doubtful_in_url(sent.path))):
                return Miss(
                    kind="differs", step=take.n, path="url", recorded=take.exchange.request.path, received=_OTHER
                )
            take.doubt = "its URL has another key or id than the one that was removed from the tape"
        elif request.method == HOOK:
            take.doubt = HookedRequest.of(request, form.content).doubt_about(take, self._content_of(take))
        take.used = True
        take.replayed_thread = header(request.headers, own_headers.THREAD)
        return take

    def rewind(self) -> None:
        for take in self.takes:
            take.used = take.ran = False
            take.doubt = take.replayed_thread = None

    def is_repeated(self, take: RecordedCall) -> bool:
        """Whether the same request is still to come."""
        return any(not other.used for other in self._by_key[take.key])

    def is_retried_by_sdk(self, take: RecordedCall) -> bool:
        following = next((other for other in self._by_key[take.key] if not other.used), None)
        count = following and header(following.exchange.request.headers, "x-stainless-retry-count")
        return count not in (None, "0")

    def _equal(self, upstream: str, form: NormalForm) -> list[RecordedCall]:
        return [take for take in self._by_key.get(form.key(), []) if _serves(take, upstream)]

    def _content_of(self, take: RecordedCall) -> object:
        return normal_form(take.request, self._ignores).content

    def _fits(self, take: RecordedCall, form: NormalForm) -> bool:
        if any(differences(take.endpoint, form.endpoint)):
            return False
        return not any(differences(self._content_of(take), form.content))

    def _stands_for(self, form: NormalForm, take: RecordedCall) -> bool:
        return not any(differences(form.content, self._content_of(take)))

    def _miss(self, upstream: str, request: Request, form: NormalForm, equal: list[RecordedCall]) -> Miss:
        if equal:
            times = len(equal)
            recorded = "asked once" if times == 1 else f"asked {times} times"
            return Miss(kind="already_used", step=equal[-1].n, path="", recorded=recorded, received="asked again")
        kind = form.endpoint.split()[0]
        alike = [take for take in self.takes if take.endpoint == form.endpoint and _can_be_played(take)]
        others = [take for take in self.takes if take.endpoint != form.endpoint and take.endpoint.split()[0] == kind]
        if not (alike := alike or others):
            work = [take for take in self.takes if take.is_work]
            work.sort(key=lambda take: take.endpoint.startswith("tool:") != bool(form.tool))
            endpoints = list(dict.fromkeys(take.endpoint for take in work))
            return Miss(
                kind="nothing_like_it", path="endpoint", recorded=", ".join(endpoints[:5]), received=form.endpoint
            )
        compared = [(take, self._differences(take, upstream, request, form)) for take in _shortlist(alike, request)]
        take, found = min(compared, key=lambda pair: (len(pair[1]), pair[0].used, _distance(pair[1])))
        if not found:  # a redacted recording that was played already
            return self._miss(upstream, request, form, [take])
        recorded, received = found[0].excerpts()
        return Miss(
            kind="differs",
            step=take.n,
            path=found[0].path,
            recorded=recorded,
            received=received,
            other_paths=tuple(difference.path for difference in found[1:21]),
            ignore=suggest_ignore(found),
            past_the_end=take is alike[-1] and take.used and all(one.is_appended for one in found),
        )

    def _differences(self, take: RecordedCall, upstream: str, request: Request, form: NormalForm) -> list[Difference]:
        if self._is_composed and take.endpoint == form.endpoint and (api := api_of(request)):
            return unlike(api, take.request, request, self._ignores)
        content = self._content_of(take)
        if request.method == HOOK and take.endpoint == form.endpoint:
            return HookedRequest.of(request, form.content).differences_from(take, content)
        elsewhere = [] if _serves(take, upstream) else [Difference("upstream", take.exchange.upstream, upstream)]
        return [*elsewhere, *differences(take.endpoint, form.endpoint, "endpoint"), *differences(content, form.content)]


def _can_be_played(take: RecordedCall) -> bool:
    """A stream or a probe that got no reply was left when the client had no more need of it."""
    rpc = take.rpc
    if mcp.resumed_after(take.exchange.request):  # it is found through the call that it goes on with
        return False
    return not rpc or bool(take.exchange.response) or not (rpc.role is mcp.RpcKind.LISTEN or rpc.method == mcp.DISCOVER)


def _serves(take: RecordedCall, upstream: str) -> bool:
    """A model is the same behind any upstream, and an SDK is pointed at its default one. Other services are not."""
    recorded = take.exchange.upstream
    return (
        recorded == upstream
        or bool(api_of(take.exchange.request))
        or (upstream in SDKS and not recorded.startswith(VIA) and not take.rpc)
    )


def _shortlist(takes: list[RecordedCall], request: Request) -> list[RecordedCall]:
    """The next few that are due, and the few that share most pieces: on a long tape, all would be slow."""
    pieces = Counter(cut(request.body).hashes)

    def unshared(take: RecordedCall) -> int:
        theirs = Counter(take.body.hashes)
        return (pieces - theirs).total() + (theirs - pieces).total()

    due = [take for take in takes if not take.used][:_SHORTLIST]
    return list(dict.fromkeys([*due, *sorted(takes, key=unshared)[:_SHORTLIST]]))


def _distance(found: list[Difference]) -> int:
    """Roughly, how many characters differ."""
    sides = (difference.excerpts() for difference in found[:50])
    return sum(max(len(one), len(other)) - sum(shared_ends(one, other)) for one, other in sides)
