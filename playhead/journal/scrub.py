"""Keeps credentials out of everything that Playhead records.

`credentials.py` finds a value in a place that holds credentials, such as a header. The scrubber removes it there,
remembers it, and replaces it wherever it recurs: in bodies, labels and other headers, and even when a model streams it
back in fragments. Then the redactor, if there is one, replaces whatever its patterns match.

A recurring value is replaced if it has 12 characters or more, or 6 in errors and stderr. Shorter values stay, because
local servers accept any word as a key, and replacing that word in a prompt would damage the recording.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.journal import credentials
from playhead.journal.credentials import MIN_SECRET_LENGTH, is_secret_name
from playhead.journal.redaction import MARK, Edit, Redactor, apply_edits, spread_edits
from playhead.journal.redaction_presets import has_key_form
from playhead.schemas.exchange import Event, Exchange, Fault, Headers, Labels, Request, Response
from playhead.schemas.headers import HOOK_AGE, THREAD, WITHIN
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.marks import PLACEHOLDER_KEY, REDACTED
from playhead.schemas.projects import project_of, run_id_in, without_project
from playhead.schemas.routing import Attempt, AttemptError
from playhead.schemas.runs import JUDGED_RUN_TAG
from playhead.schemas.urls import without_userinfo
from playhead.wire import frames
from playhead.wire.mcp import parse_rpc
from playhead.wire.providers.registry import detect_api
from playhead.wire.responses import contains_error
from playhead.wire.streams import SseSplitter, is_stream

_MIN_SECRET_LENGTH_IN_ERRORS = 6
_DUMMY_KEYS = frozenset({"ollama", "lm-studio", "not-needed", "placeholder", "anything", "unused"})
_MAX_LEARNED_SECRETS = 100  # Signed requests bring a new credential each time.

_MAX_URL_SEARCH_LENGTH = 100_000
_MAX_ERROR_BODY_LENGTH = 4000
_MAX_REASON_LENGTH = 1000
_MAX_EVENT_DEPTH = 200

_ID_FIELDS = ("id", "step", "run", "replay_of")
_PROTOCOL_HEADERS = ("content-length", "content-encoding", "anthropic-version", WITHIN, THREAD, HOOK_AGE)

_URL_ORIGIN = re.compile(r"\w+://[^/?]*")
_URL_IN_TEXT = re.compile(r"(?<![\w/])(?:\w++:/)?/[^\s'\"<>()]++")
_URL_IN_SCRIPT = re.compile(r"\b\w++://[^\s'\"]+")
_URL_IN_ARGUMENT = re.compile(r"\b\w++://\S+")
_GENERATED_RUN_ID = re.compile("[0-9a-f]{16}")
_RUN_ID_HASH = re.compile("-[0-9a-f]{12}$")
_JWT_CLAIMS = re.compile(rb"eyJ[\w-]+\.eyJ[\w-]+\.")
_WORD_START = rb"(?:(?<![\w-])|(?<=\\[nrt]))"  # also after an escaped line break or tab
_WORD_END = rb"(?![\w-]|\"\s*:)"  # but not the end of a JSON key
_DELTA = re.compile(
    rb"""
    " (?P<field> content | text | delta | arguments | partial_json | thinking | reasoning | reasoning_content
                | response | input ) "
    \s* : \s*
    " (?P<text> (?: [^"\\]++ | \\. )++ ) "
    """,
    re.VERBOSE,
)


class Scrubber:
    """Learns credentials from the places that hold them, and removes them wherever they recur.

    `secrets` are values that are known to be credentials, such as those from the environment. Threads may share a
    scrubber.
    """

    def __init__(self, secrets: Iterable[str] = (), redactor: Redactor | None = None) -> None:
        self.redactor = redactor
        self.on_issued: Callable[[str], object] = lambda token: None
        """Called with each token that a response issues."""
        # The `keys` preset alone never redacts short text.
        self._redacts_short_text = redactor is not None and redactor.is_slow
        self._mutex = threading.Lock()
        self._given = set(secrets)
        self._given_spellings = {secret: _spellings_of(secret) for secret in self._given if _is_distinctive(secret)}
        self._learned_spellings: dict[str, set[bytes]] = {}  # least recently seen first
        self._spellings = self._sort_spellings()
        self._model_has_seen_secret = False

    @property
    def learned(self) -> list[str]:
        """The credentials that the scrubber has found in traffic."""
        return list(self._learned_spellings)

    def learn(self, secrets: Iterable[str]) -> None:
        """Remove these values from now on."""
        for secret in secrets:
            if _is_distinctive(secret) and secret not in self._given_spellings:
                with self._mutex:
                    self._remember(secret)

    def learn_from_urls(self, text: str) -> None:
        """Learn the credentials in the URLs that an error's text quotes, with or without their host."""
        for url in _URL_IN_TEXT.findall(text[:_MAX_URL_SEARCH_LENGTH]):
            self.learn(credentials.secrets_in_url(url.rstrip(".,;")))

    def scrub_exchange(self, exchange: Exchange) -> Exchange:
        """Scrub every part of an exchange, and mark it as `redacted` if a body changed."""
        self.learn(credentials.secrets_in_url(exchange.url))
        request = self.scrub_request(exchange.request)
        is_changed = request.body != exchange.request.body
        if is_changed:
            self._model_has_seen_secret = True
        response = None
        if exchange.response:
            response = self.scrub_response(exchange.response, is_plain_http(exchange.request))
            is_changed |= response.body != exchange.response.body
        return replace(
            exchange,
            url=self.scrub_url(exchange.url),
            request=request,
            response=response,
            labels=self._scrub_labels(exchange.labels),
            sent_to=_scrub_if_set(exchange.sent_to, self.scrub_url),
            attempts=tuple(map(self.scrub_attempt, exchange.attempts)),
            fault=self.scrub_fault(exchange.fault),
            redacted=exchange.redacted or is_changed,
        )

    def scrub_request(self, request: Request) -> Request:
        self.learn(credentials.secrets_in_headers(request.headers))
        self.learn(credentials.secrets_in_body(request))
        path = self.scrub_url(request.path)
        body = self.replace_secrets(request.body)
        if self.redactor:
            if credentials.is_form(request):
                body = self._scrub_url_encoded(body.decode("latin-1"), "&=").encode("latin-1")
            elif not request.encoded:
                body = self.redactor.redact_body(body, is_plain_http(request))
        return replace(self._add_checksums(request), path=path, headers=self._scrub_headers(request.headers), body=body)

    def scrub_response(self, response: Response, is_plain_http: bool = False) -> Response:
        """Scrub a response. `is_plain_http` says that it comes from neither a model nor an MCP server."""
        self.learn(credentials.secrets_in_headers(response.headers))
        body = response.body
        if is_plain_http:
            body = self._remove_issued_tokens(body)
        if response.status >= 400:
            body = self.replace_secrets(body, is_error=True)
        elif frames.is_framed(body):
            body = frames.edit_as_sse(body, self._replace_secrets_in_success)
        else:
            body = self._replace_secrets_in_success(body)
        if self.redactor and not response.encoded:
            body = self.redactor.redact_body(body, is_plain_http)
        return replace(response, headers=self._scrub_headers(response.headers), body=body)

    def scrub_attempt(self, attempt: Attempt) -> Attempt:
        """Scrub an attempt's error. Its body is shortened only afterwards, so that no key is cut in two and missed."""
        if attempt.changes:  # They quote the names of the request's tools and fields.
            changes = tuple(replace(change, what=self.scrub_text(change.what)) for change in attempt.changes)
            attempt = replace(attempt, changes=changes)
        error = attempt.error
        if not error:
            return attempt
        body = error.body
        if body:
            body = self.scrub_text(body, is_error=True)[:_MAX_ERROR_BODY_LENGTH]
        return replace(attempt, error=AttemptError(error.kind, self.scrub_text(error.message, is_error=True), body))

    def scrub_fault(self, fault: Fault | None) -> Fault | None:
        if fault is None:
            return None
        return replace(fault, message=self.scrub_text(fault.message, is_error=True))

    def scrub_event(self, event: Event) -> Event:
        run = _scrub_if_set(event.run, self.scrub_run_id)
        return replace(event, run=run, data=self._scrub_json(event.data, _MAX_EVENT_DEPTH))

    def scrub_run_id(self, run: str) -> str:
        """Scrub the label in a run's id. The run stays in its project, even if a pattern matches that name."""
        label = without_project(run)
        scrubbed = self.scrub_name(label)
        if scrubbed == label:
            return run
        return run_id_in(project_of(run), scrubbed)

    def scrub_name(self, name: str) -> str:
        """Scrub the name of a run, a user or a session. A redacted name gets a hash, because otherwise names that are
        redacted to the same text would become one.
        """
        if _GENERATED_RUN_ID.fullmatch(name):  # An id that Playhead made says nothing about anyone.
            return name
        without_hash = name
        was_scrubbed_before = REDACTED[:5] in name and _RUN_ID_HASH.search(name)  # Shortening may have cut the mark.
        if was_scrubbed_before:
            without_hash = name[:-13]
        if self.scrub_text(without_hash) == without_hash:
            return name
        scrubbed = self.scrub_text(name)
        if self.redactor and scrubbed != name:
            return f"{scrubbed[:150]}-{short_hash(name)}"
        return scrubbed

    def scrub_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        scrubbed = {self.scrub_text(key): self.scrub_text(value) for key, value in tags.items()}
        for key, run in tags.items():
            if key.startswith(JUDGED_RUN_TAG):  # Deleting the judged run finds the judge's run by this id.
                scrubbed[key] = self.scrub_run_id(run)
        return scrubbed

    def scrub_url(self, url: str) -> str:
        """Scrub a URL, or a path with its query."""
        self.learn(credentials.secrets_in_url(url))
        path, question_mark, query = url.partition("?")
        query = "&".join(map(_scrub_query_pair, query.split("&")))
        url = without_userinfo(path) + question_mark + query
        url = self.replace_secrets(replace_surrogates(url).encode()).decode()
        if not self.redactor:
            return url
        origin = _URL_ORIGIN.match(url)
        path_start = origin.end() if origin else 0
        return url[:path_start] + self._scrub_url_encoded(url[path_start:], "/?&=")

    def scrub_command(self, arguments: Sequence[str]) -> list[str]:
        """Remove the credentials from a command line's flags, assignments, headers and URLs."""
        previous_arguments = ["", *arguments]
        scrubbed = list(map(self._scrub_argument, previous_arguments, arguments))
        # A second pass, because an argument may repeat a credential that only a later one reveals.
        return [self.scrub_text(argument) for argument in scrubbed]

    def scrub_text(self, text: str, is_error: bool = False) -> str:
        """Scrub free text. In an error, shorter credentials are replaced too."""
        data = self.replace_secrets(replace_surrogates(text).encode(), is_error)
        if self.redactor:
            data = self.redactor.redact_text(data)
        return data.decode("utf-8", "replace")

    def replace_secrets(self, data: bytes, is_error: bool = False) -> bytes:
        """Replace the known credentials, without applying the redactor. A short credential is replaced only in an
        error, and only as a whole word.
        """
        for spelling in self._spellings:
            if len(spelling) >= MIN_SECRET_LENGTH:
                data = data.replace(spelling, MARK)
            elif is_error and spelling in data:
                data = re.sub(_WORD_START + re.escape(spelling) + _WORD_END, MARK, data)
        return data

    def _remember(self, secret: str) -> None:
        learned = self._learned_spellings
        if secret in learned:
            learned[secret] = learned.pop(secret)  # This makes it the most recent.
            return
        learned[secret] = _spellings_of(secret)
        if len(learned) > _MAX_LEARNED_SECRETS:
            del learned[next(iter(learned))]
        self._spellings = self._sort_spellings()

    def _sort_spellings(self) -> list[bytes]:
        """List the spellings of all credentials, longest first, because one credential may contain another."""
        spellings = set[bytes]().union(*self._given_spellings.values(), *self._learned_spellings.values())
        return sorted(spellings, key=len, reverse=True)

    def _add_checksums(self, request: Request) -> Request:
        """Add a 20-bit checksum of the values that are removed, to tell whether two calls had the same value.

        For a model call, the checksum covers its API key, so that two callers are not confused. For any other call, the
        checksum covers the values in the URL that may not be credentials at all, so that a replay notices when they
        change.
        """
        if detect_api(request):
            key = credentials.find_api_key(request)
            if not key or key == REDACTED:
                return request
            return replace(request, key_checksum=credentials.checksum([key]))
        ambiguous = credentials.ambiguous_secrets_in_url(request.path)
        values = [value for value in ambiguous if not self._is_surely_a_key(value)]
        if not values:
            return request
        return replace(request, url_checksum=credentials.checksum(values))

    def _is_surely_a_key(self, value: str) -> bool:
        if value in self._given or value == PLACEHOLDER_KEY or REDACTED in value:
            return True
        return has_key_form(replace_surrogates(value).encode())

    def _remove_issued_tokens(self, body: bytes) -> bytes:
        edits = []
        for start, end in credentials.issued_token_spans(body):
            token = body[start:end].decode("utf-8", "replace").replace("\\/", "/").replace("\\u003d", "=")
            self.learn([token])
            self.on_issued(token)
            # A JSON Web Token loses only its signature. Clients read its claims, which grant no access by themselves.
            if claims := _JWT_CLAIMS.match(body, start, end):
                edits.append(Edit(claims.end(), end))
            else:
                edits.append(Edit(start, end))
        return apply_edits(body, edits)

    def _replace_secrets_in_success(self, body: bytes) -> bytes:
        """Replace the credentials in a successful response. Short credentials are replaced only in errors inside the
        body, because what the model said must replay unchanged.
        """
        body = self.replace_secrets(body)
        long_spellings = [spelling for spelling in self._spellings if len(spelling) >= MIN_SECRET_LENGTH]
        if self._model_has_seen_secret and long_spellings and is_stream(body):
            body = _replace_across_deltas(body, long_spellings)

        has_short_secret = any(len(spelling) < MIN_SECRET_LENGTH and spelling in body for spelling in self._spellings)
        if not has_short_secret:
            return body
        if not is_stream(body):
            return self._replace_secrets_if_error(body)
        splitter = SseSplitter()
        events = [*splitter.feed(body), splitter.rest()]
        return b"".join(map(self._replace_secrets_if_error, events))

    def _replace_secrets_if_error(self, part: bytes) -> bytes:
        if contains_error(part):
            return self.replace_secrets(part, is_error=True)
        return part

    def _scrub_url_encoded(self, text: str, separators: str) -> str:
        """Scrub each part between the separators in decoded form. A part that does not change keeps its spelling."""

        def scrub_part(part: re.Match[str]) -> str:
            decoded = unquote_plus(part[0])
            scrubbed = self.scrub_text(decoded)
            if scrubbed == decoded:
                return part[0]
            return quote(scrubbed, safe="[]:")

        return re.sub(f"[^{separators}]+", scrub_part, text)

    def _scrub_argument(self, previous: str, argument: str) -> str:
        spans = list(credentials.secret_spans_in_argument(previous, argument))
        for start, end in reversed(spans):
            self.learn([argument[start:end]])
            argument = argument[:start] + REDACTED + argument[end:]
        url_pattern = _URL_IN_SCRIPT if credentials.is_script_flag(previous) else _URL_IN_ARGUMENT
        return url_pattern.sub(lambda url: self.scrub_url(url[0]), argument)

    def _scrub_labels(self, labels: Labels) -> Labels:
        reason = labels.reason
        if reason:
            reason = self.scrub_text(reason)[:_MAX_REASON_LENGTH]
        return Labels(
            run=_scrub_if_set(labels.run, self.scrub_run_id),
            module=_scrub_if_set(labels.module, self.scrub_text),
            tags=self.scrub_tags(labels.tags),
            reason=reason,
            # Like a run's label, a redacted id keeps a hash, so that different users stay apart.
            user=_scrub_if_set(labels.user, self.scrub_name),
            session=_scrub_if_set(labels.session, self.scrub_name),
            project=labels.project,
            key=labels.key,
        )

    def _scrub_json(self, value: Any, depth_left: int) -> Any:
        """Scrub the strings and keys of an event's data. Ids stay, because other records refer to them."""
        if isinstance(value, str):
            return self.scrub_text(value)
        if depth_left == 0:
            return value
        if isinstance(value, list | tuple):
            return [self._scrub_json(item, depth_left - 1) for item in value]
        if not isinstance(value, dict):
            return value
        scrubbed = {}
        for key, item in value.items():
            if key not in _ID_FIELDS:
                item = self._scrub_json(item, depth_left - 1)
            scrubbed[self.scrub_text(key)] = item
        return scrubbed

    def _scrub_headers(self, headers: Headers) -> Headers:
        return tuple((self._scrub_header_name(name), self._scrub_header_value(name, value)) for name, value in headers)

    def _scrub_header_name(self, name: str) -> str:
        if self._redacts_short_text and name not in _PROTOCOL_HEADERS and self.scrub_text(name) != name:
            return "x-redacted"
        return name

    def _scrub_header_value(self, name: str, value: str) -> str:
        if is_secret_name(name):
            return REDACTED
        if name in ("location", "referer"):
            return self.scrub_url(value)
        is_too_short_to_match = len(value) < MIN_SECRET_LENGTH and not self._redacts_short_text
        if is_too_short_to_match or name in _PROTOCOL_HEADERS:
            return value
        return self.scrub_text(value)


def is_plain_http(request: Request) -> bool:
    """Whether a call is neither to a model nor MCP, so that all its fields are the user's own data."""
    return not detect_api(request) and not parse_rpc(request)


def _scrub_if_set(text: str | None, scrub: Callable[[str], str]) -> str | None:
    if not text:
        return text
    return scrub(text)


def _scrub_query_pair(pair: str) -> str:
    name, _, value = pair.partition("=")
    if value and is_secret_name(unquote(name)):
        return f"{name}={REDACTED}"
    return pair


def _is_distinctive(secret: str) -> bool:
    """Whether a credential is unusual enough to search for."""
    return len(secret) >= _MIN_SECRET_LENGTH_IN_ERRORS and secret not in _DUMMY_KEYS and secret not in REDACTED


def _spellings_of(secret: str) -> set[bytes]:
    """Return the ways in which a value can be written: plainly, in a URL, and by various JSON encoders."""
    plain = replace_surrogates(secret)
    in_json = plain.replace("\\", "\\\\").replace('"', '\\"')
    spellings = (plain, quote(plain, safe=""), in_json, in_json.replace("/", "\\/"), in_json.replace("=", "\\u003d"))
    return {spelling.encode() for spelling in spellings}


def _replace_across_deltas(stream: bytes, secrets: Sequence[bytes]) -> bytes:
    """Replace the credentials that a model echoes a few characters at a time, in the deltas of a stream."""
    deltas_by_field: defaultdict[bytes, list[re.Match[bytes]]] = defaultdict(list)
    for delta in _DELTA.finditer(stream):
        deltas_by_field[delta["field"]].append(delta)

    any_secret = re.compile(b"|".join(map(re.escape, secrets)))
    stream_edits = []
    for deltas in deltas_by_field.values():
        fragments = [delta["text"] for delta in deltas]
        joined_edits = [Edit(*match.span()) for match in any_secret.finditer(b"".join(fragments))]
        for index, edited in spread_edits(fragments, joined_edits).items():
            start, end = deltas[index].span("text")
            stream_edits.append(Edit(start, end, edited))
    return apply_edits(stream, stream_edits)
