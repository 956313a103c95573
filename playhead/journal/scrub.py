"""Keeps credentials out of everything that is written down.

A value that was seen in a credential's place is replaced wherever it recurs. The redactor replaces what looks like one.

Replaces a credential that a model says back a few characters at a time, in the deltas of a stream.
"""

import bisect
import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.journal import credentials
from playhead.journal.credentials import SHORTEST_CERTAIN, names_a_secret
from playhead.journal.redaction import Redactor
from playhead.journal.redaction_presets import has_the_form_of_a_key
from playhead.schemas.exchange import Event, Exchange, Headers, Labels, Request, Response, get_header
from playhead.schemas.headers import HOOK_AGE, THREAD, WITHIN
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.marks import PLACEHOLDER_KEY, REDACTED
from playhead.schemas.routing import Attempt, AttemptError
from playhead.schemas.settings import without_userinfo
from playhead.wire.mcp import rpc_of
from playhead.wire.providers.registry import api_of
from playhead.wire.responses import holds_an_error, is_stream
from playhead.wire.sse import Splitter

_DELTA = re.compile(
    rb'"(content|text|delta|arguments|partial_json|thinking|reasoning|reasoning_content)"\s*:\s*"((?:[^"\\]++|\\.)++)"'
)


def replace_across_deltas(stream: bytes, secrets: Sequence[bytes], mark: bytes) -> bytes:
    """The delta in which a secret starts gets the mark, and the others lose their share of it."""
    by_field: defaultdict[bytes, list[re.Match[bytes]]] = defaultdict(list)
    for delta in _DELTA.finditer(stream):
        by_field[delta[1]].append(delta)
    any_secret = re.compile(b"|".join(map(re.escape, secrets)))
    edits: list[tuple[int, int, bytes]] = []
    for deltas in by_field.values():
        starts = [0, *itertools.accumulate(len(delta[2]) for delta in deltas)]
        for found in any_secret.finditer(b"".join(delta[2] for delta in deltas)):
            first = bisect.bisect_right(starts, found.start()) - 1
            for index in range(first, bisect.bisect_left(starts, found.end())):
                shift = deltas[index].start(2) - starts[index]
                start, end = max(found.start(), starts[index]), min(found.end(), starts[index + 1])
                edits.append((start + shift, end + shift, mark if index == first else b""))
    parts, at = [], 0
    for start, end, new in sorted(edits):
        parts += [stream[at:start], new]
        at = end
    return b"".join([*parts, stream[at:]])


# Local servers take any key, so short ones are ordinary words. Replacing those in a prompt would damage it.
_SHORTEST_IN_ERRORS = 6
_STAND_INS = frozenset({"ollama", "lm-studio", "not-needed", "placeholder", "anything", "unused"})
_MOST_LEARNED = 100  # signed requests bring a new credential each time
_LONGEST_SEARCHED = 100_000
_LONGEST_ERROR_BODY, _LONGEST_REASON = 4000, 1000
_MARK = REDACTED.encode()
_JWT_CLAIMS = re.compile(rb"eyJ[\w-]+\.eyJ[\w-]+\.")  # a client reads them, and with no signature they open nothing
_IDS, _DEEPEST = ("id", "step", "run", "replay_of"), 200
_OF_THE_PROTOCOL = ("content-length", "content-encoding", "anthropic-version", WITHIN, THREAD, HOOK_AGE)


class Scrubber:
    """Learns credentials from the places that hold them, and then removes them wherever they recur."""

    def __init__(self, secrets: Iterable[str] = (), redactor: Redactor | None = None) -> None:
        self.redactor = redactor
        self._is_strict = redactor is not None and redactor.is_slow  # its patterns may match the shortest of texts
        self._mutex = threading.Lock()
        self.on_issued: Callable[[str], object] = lambda token: None  # is told of each token that a reply issues
        self._known = set(secrets)  # sure to be credentials, however short
        self._given = {secret: _spellings_of(secret) for secret in self._known if _is_distinct(secret)}
        self._learned: dict[str, set[bytes]] = {}
        self._spellings = self._all_spellings()
        self._model_knows = False  # a request's body held a credential, so a reply may say it back

    @property
    def learned(self) -> list[str]:
        return list(self._learned)

    def learn(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if _is_distinct(secret) and secret not in self._given:
                with self._mutex:
                    known = self._learned.pop(secret, None)
                    self._learned[secret] = known or _spellings_of(secret)
                    if len(self._learned) > _MOST_LEARNED:
                        del self._learned[next(iter(self._learned))]
                    if not known:
                        self._spellings = self._all_spellings()

    def learn_from_urls(self, text: str) -> None:
        """Those in an error's text, where they may lack their host."""
        for url in re.findall(r"(?<![\w/])(?:\w++:/)?/[^\s'\"<>()]++", text[:_LONGEST_SEARCHED]):
            self.learn(credentials.in_url(url.rstrip(".,;")))

    def exchange(self, exchange: Exchange) -> Exchange:
        self.learn(credentials.in_url(exchange.url))
        request = self.request(exchange.request)
        changed = request.body != exchange.request.body
        self._model_knows |= changed
        response = exchange.response and self.response(exchange.response, is_data(exchange.request))
        changed |= bool(response and exchange.response and response.body != exchange.response.body)
        return replace(
            exchange,
            url=self.url(exchange.url),
            request=request,
            response=response,
            labels=self._labels(exchange.labels),
            sent_to=exchange.sent_to and self.url(exchange.sent_to),
            attempts=tuple(map(self.attempt, exchange.attempts)),
            fault=exchange.fault and replace(exchange.fault, message=self.text(exchange.fault.message, True)),
            redacted=exchange.redacted or changed,
        )

    def attempt(self, attempt: Attempt) -> Attempt:
        """An error's body is shortened only here, so that no key is cut in two."""
        if not (error := attempt.error):
            return attempt
        body = error.body and self.text(error.body, is_error=True)[:_LONGEST_ERROR_BODY]
        return replace(attempt, error=AttemptError(error.kind, self.text(error.message, is_error=True), body))

    def request(self, request: Request) -> Request:
        self.learn(credentials.in_headers(request.headers))
        self.learn(credentials.in_body(request))
        path, body = self.url(request.path), self.body(request.body)
        if self.redactor and "x-www-form-urlencoded" in (get_header(request.headers, "content-type") or ""):
            body = self._unquoted(body.decode("latin-1"), "&=").encode("latin-1")
        elif self.redactor and not request.encoded:
            body = self.redactor.body(body, is_data(request))
        return replace(self._with_checksums(request), path=path, headers=self._headers(request.headers), body=body)

    def _with_checksums(self, request: Request) -> Request:
        """Keeps enough of what is removed to tell whether two calls had the same."""
        if api_of(request):
            key = credentials.key_in(request)
            return replace(request, key_checksum=credentials.checksum([key])) if key and key != REDACTED else request
        values = [value for value in credentials.doubtful_in_url(request.path) if not self._is_surely_a_key(value)]
        return replace(request, url_checksum=credentials.checksum(values)) if values else request

    def _is_surely_a_key(self, value: str) -> bool:
        if value in self._known or value == PLACEHOLDER_KEY or REDACTED in value:
            return True
        return has_the_form_of_a_key(replace_surrogates(value).encode())

    def response(self, response: Response, is_data: bool = False) -> Response:
        self.learn(credentials.in_headers(response.headers))
        body = self._without_issued_tokens(response.body) if is_data else response.body
        body = self.body(body, is_error=True) if response.status >= 400 else self._answer(body)
        if self.redactor and not response.encoded:
            body = self.redactor.body(body, is_data)
        return replace(response, headers=self._headers(response.headers), body=body)

    def _without_issued_tokens(self, reply: bytes) -> bytes:
        parts, at = [], 0
        for found in credentials.issued_in(reply):
            start, end = found.span(found.lastindex or 0)
            claims = _JWT_CLAIMS.match(reply, start, end)
            parts += [reply[at : claims.end() if claims else start], _MARK]
            at = end
            token = reply[start:end].decode("utf-8", "replace").replace("\\/", "/").replace("\\u003d", "=")
            self.learn([token])
            self.on_issued(token)
        return b"".join([*parts, reply[at:]])

    def body(self, data: bytes, is_error: bool = False) -> bytes:
        for spelling in self._spellings:
            if len(spelling) >= SHORTEST_CERTAIN:
                data = data.replace(spelling, _MARK)
            elif is_error and spelling in data:
                edge = rb"(?:(?<![\w-])|(?<=\\[nrt]))"
                data = re.sub(edge + re.escape(spelling) + rb"(?![\w-]|\"\s*:)", _MARK, data)
        return data

    def text(self, text: str, is_error: bool = False) -> str:
        data = self.body(replace_surrogates(text).encode(), is_error)
        return (self.redactor.text(data) if self.redactor else data).decode("utf-8", "replace")

    def run_id(self, run: str) -> str:
        """With a hash, or all runs whose labels match would be one. An id that Playhead made says nothing of anyone."""
        name = run[:-13] if REDACTED[:5] in run and re.search("-[0-9a-f]{12}$", run) else run  # it has been here before
        left = run if re.fullmatch("[0-9a-f]{16}", run) or self.text(name) == name else self.text(run)
        return f"{left[:150]}-{short_hash(run)}" if self.redactor and left != run else left

    def event(self, event: Event) -> Event:
        return replace(event, run=event.run and self.run_id(event.run), data=self._values(event.data, _DEEPEST))

    def tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        return {self.text(key): self.text(value) for key, value in tags.items()}

    def url(self, url: str) -> str:
        self.learn(credentials.in_url(url))
        place, mark, query = url.partition("?")
        pairs = (pair.partition("=") for pair in query.split("&"))
        kept = (name + sign + (value and REDACTED if _is_secret(name) else value) for name, sign, value in pairs)
        url = self.body(replace_surrogates(without_userinfo(place) + mark + "&".join(kept)).encode()).decode()
        origin = re.match(r"(?:\w+://[^/?]*)?", url)
        assert origin
        return origin[0] + self._unquoted(url[origin.end() :], "/?&=") if self.redactor else url

    def _unquoted(self, text: str, separators: str) -> str:
        """Redacts each part as its reader would see it."""

        def redacted(part: re.Match[str]) -> str:
            plain = unquote_plus(part[0])
            return part[0] if (left := self.text(plain)) == plain else quote(left, safe="[]:")

        return re.sub(f"[^{separators}]+", redacted, text)

    def command(self, arguments: Sequence[str]) -> list[str]:
        """A command line without the credentials in its flags, assignments, headers and URLs."""
        kept = []
        for before, argument in zip(["", *arguments], arguments, strict=False):
            for start, end in reversed(list(credentials.spans_in_argument(before, argument))):
                self.learn([argument[start:end]])
                argument = argument[:start] + REDACTED + argument[end:]
            url = r"\b\w++://[^\s'\"]+" if credentials.is_script(before) else r"\b\w++://\S+"
            argument = re.sub(url, lambda found: self.url(found[0]), argument)
            kept.append(argument)
        return [self.text(argument) for argument in kept]

    def _answer(self, body: bytes) -> bytes:
        """A short credential goes only from an error. What the model said must replay as it was."""
        body = self.body(body)
        certain = [spelling for spelling in self._spellings if len(spelling) >= SHORTEST_CERTAIN]
        if self._model_knows and certain and is_stream(body):
            body = replace_across_deltas(body, certain, _MARK)
        if not any(len(spelling) < SHORTEST_CERTAIN and spelling in body for spelling in self._spellings):
            return body
        splitter = Splitter()
        parts = [*splitter.feed(body), splitter.rest()] if is_stream(body) else [body]
        return b"".join(self.body(part, is_error=True) if holds_an_error(part) else part for part in parts)

    def _labels(self, labels: Labels) -> Labels:
        module, reason = (one and self.text(one) for one in (labels.module, labels.reason))
        return Labels(
            labels.run and self.run_id(labels.run), module, self.tags(labels.tags), reason and reason[:_LONGEST_REASON]
        )

    def _values(self, value: Any, depth: int) -> Any:
        if depth and isinstance(value, dict):
            return {self.text(key): one if key in _IDS else self._values(one, depth - 1) for key, one in value.items()}
        if depth and isinstance(value, list | tuple):
            return [self._values(one, depth - 1) for one in value]
        return self.text(value) if isinstance(value, str) else value

    def _headers(self, headers: Headers) -> Headers:
        return tuple((self._header_name(name), self._header_value(name, value)) for name, value in headers)

    def _header_name(self, name: str) -> str:
        is_kept = not self._is_strict or name in _OF_THE_PROTOCOL or self.text(name) == name
        return name if is_kept else "x-redacted"

    def _header_value(self, name: str, value: str) -> str:
        if names_a_secret(name):
            return REDACTED
        if name in ("location", "referer"):
            return self.url(value)
        is_plain = len(value) < SHORTEST_CERTAIN and not self._is_strict
        return value if is_plain or name in _OF_THE_PROTOCOL else self.text(value)

    def _all_spellings(self) -> list[bytes]:
        """Longest first, since one credential may hold another."""
        return sorted(set().union(*self._given.values(), *self._learned.values()), key=len, reverse=True)


def is_data(request: Request) -> bool:
    """Whether every field of a call is the user's own, with none of a model's API or of MCP."""
    return not (api_of(request) or rpc_of(request))


def _is_distinct(secret: str) -> bool:
    return len(secret) >= _SHORTEST_IN_ERRORS and secret not in _STAND_INS and secret not in REDACTED


def _spellings_of(secret: str) -> set[bytes]:
    plain = replace_surrogates(secret)
    in_json = plain.replace("\\", "\\\\").replace('"', '\\"')
    escaped = (in_json.replace("/", "\\/"), in_json.replace("=", "\\u003d"), quote(plain, safe=""))
    return {text.encode() for text in (plain, in_json, *escaped)}


def _is_secret(parameter: str) -> bool:
    return names_a_secret(unquote(parameter))
