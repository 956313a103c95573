"""Finds credentials by the place that they stand in. The preset `keys` finds others by their look."""

import base64
import binascii
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_plus, urlsplit

from playhead.journal.environment import looks_random, password_in
from playhead.schemas.exchange import HOOK, STDIO, Headers, Request, get_header
from playhead.schemas.jsontext import loads_or_none, replace_surrogates
from playhead.wire.providers.registry import api_of
from playhead.wire.values import obj, objects

SHORTEST_CERTAIN = 12  # a shorter value may be an ordinary word
KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key", "authorization")

# A header's name arrives in lower case, so the parts of X-AuthToken are one word.
_SECRET_WORD = re.compile(
    r"(?:x|api|app|access|auth|secret|private|client|session|refresh|security|subscription)*"
    r"(?:key|token|secret|password|passwd)|auth|authorization|credentials?|cookie|signature|sig|jwt|appid"
)
_HARMLESS_WORDS = frozenset(
    {"idempotency", "page", "next", "continuation", "cursor", "cache", "sort", "max", "count", "word", "words"}
)
_SECRET_FIELD = re.compile(r"(?:api|app|access|auth|client|refresh)[_-]?(?:key|token|secret)|password", re.IGNORECASE)
# A model call is parsed only if it has its API's sign, since this runs on the relay's path.
_SIGNS = {"anthropic": b'"mcp_servers"', "openai-responses": b'"mcp"', "openai-chat": b'"data_sources"'}
_LONGEST_FORM = 2**16
_SECRET_ENDING = re.compile(rf"(?:{_SECRET_FIELD.pattern}|(?:secret|private)[_-]?key|passwd|secret)$", re.IGNORECASE)
_TOKEN = re.compile(r"(?:^_*|(?:session|bearer|bot|(?<![a-z])id)[_-]?)token$|^authorization$")  # not booking_token
_WORDS = re.compile(r"[A-Z]?[a-z_]+|[A-Z_]+")
_LONGEST_SECRET = 10_000
_CERTAIN_WORD = re.compile(
    r"(?:api|subscription|secret|private)[_-]?key|(?:api|access|auth|session|refresh|security)[_-]?token|secret$"
    r"|passw|credential|cookie|signature|authorization|jwt|^(?:sig|auth)$",
    re.IGNORECASE,
)
_TOKEN_IN_PATH = re.compile(
    r"/bot(\d+(?::|%3[Aa])[\w-]{20,})"  # Telegram
    r"|/(?:services|workflows|triggers)/T[A-Z0-9]+(?:/[A-Z0-9]+){1,2}/([A-Za-z0-9]{20,})"  # Slack
    r"|/webhooks/\d{10,}/([\w-]{40,})"  # Discord
)
_SECRET_SEGMENT = re.compile(r"(?<!/)/(?:[\w-]*hook\w*|(?:api[_-]?)?key|token|secret|mcp/s)/", re.IGNORECASE)
_SHORTEST_IN_PATH = 16
_ISSUED = re.compile(
    rb'"(?:access|refresh|id)_?[Tt]oken"\s*:\s*"((?:[^"\\\s]|\\/|\\u003d){1,10000})"'
    rb"|(?:^|&)(?:access|refresh|id)_token=([^&\s]{1,10000})"
)

_NAMED_IN_TEXT = re.compile(r"(?<![\w-])(?:(--?[\w-]++)\s+(?!-)|([\w-]++)=|([\w-]++):\s*)")
_VALUE_IN_TEXT = re.compile(r"""["']?(?:(?:Bearer|Basic|Token) +)?([^\s"'&;]+)""")


@functools.lru_cache(1024)
def names_a_secret(name: str) -> bool:
    """Whether a header, query parameter or flag of this name holds a credential."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower()))
    return any(map(_SECRET_WORD.fullmatch, words)) and words.isdisjoint(_HARMLESS_WORDS)


def in_headers(headers: Headers) -> Iterator[str]:
    for name, value in headers:
        if name in ("cookie", "set-cookie"):
            for cookie in value.split(";")[: 1 if name == "set-cookie" else None]:
                if len(content := cookie.partition("=")[2].strip(' "')) >= SHORTEST_CERTAIN:
                    yield content
        elif names_a_secret(name):
            scheme, _, rest = value.partition(" ")
            yield rest.strip() or value
            if scheme.lower() == "basic":
                yield from _in_basic(rest)


def _in_basic(encoded: str) -> Iterator[str]:
    try:
        user, _, password = base64.b64decode(encoded).decode().partition(":")
    except (binascii.Error, ValueError):
        return
    yield password or user


def key_in(request: Request) -> str | None:
    """The key with which a call is made."""
    given = [(name, value) for name in KEY_HEADERS if (value := get_header(request.headers, name))]
    return next(in_headers(tuple(given)), None) or next(in_url(request.path), None)


def checksum(values: Iterable[str]) -> str:
    """Enough to tell two values apart, and at 20 bits too little to find one from."""
    return hashlib.sha256(json.dumps(["playhead", *values]).encode()).hexdigest()[:5]


def doubtful_in_url(url: str) -> list[str]:
    """Those of `in_url` that may as well say what is asked for, as in ?key=alice or /webhooks/ID."""
    place, _, query = url.partition("?")
    named = sorted((name, value) for name, value in parse_qsl(query) if _is_doubtful(name))
    return [*_after_a_secret_word(place), *(value for _, value in named)]


def _is_doubtful(parameter: str) -> bool:
    return names_a_secret(parameter) and not _CERTAIN_WORD.search(parameter)


def _after_a_secret_word(place: str) -> list[str]:
    """The random segments of a path that follow one such as /hooks/ or /key/."""
    if not (word := _SECRET_SEGMENT.search(place)):
        return []
    segments = _TOKEN_IN_PATH.sub("", place[word.start() :]).split("/")
    return [unquote(one) for one in segments if len(one) >= _SHORTEST_IN_PATH and looks_random(one)]


def issued_in(reply: bytes) -> Iterator[re.Match[bytes]]:
    """The tokens that a service issues, as JSON or as a form. Each is the last group of its match."""
    if b"oken" in reply:
        yield from _ISSUED.finditer(reply)


def in_url(url: str) -> Iterator[str]:
    place = url.partition("?")[0]
    for found in _TOKEN_IN_PATH.finditer(place):
        yield unquote(found[found.lastindex or 0])
    yield from _after_a_secret_word(place)
    for pair in url.partition("?")[2].split("&"):
        name, _, value = pair.partition("=")
        if value and names_a_secret(unquote(name)):
            yield from (unquote(value), unquote_plus(value))
    if "@" in url and not url.startswith("/"):
        try:
            parts = urlsplit(url)
        except ValueError:
            return
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        if user or password:
            yield from (password or user, base64.b64encode(replace_surrogates(f"{user}:{password}").encode()).decode())


def in_body(request: Request) -> Iterator[str]:
    """Those that a provider is to use on the caller's behalf, and those of services that take theirs as a field."""
    api = api_of(request)
    if request.method in (HOOK, STDIO) or (
        api is None and b"tools/call" in request.body and b'"jsonrpc"' in request.body
    ):
        fields = obj(loads_or_none(request.body))
        yield from in_values((obj(fields.get("params")) or fields).get("arguments"))
    elif api is None and len(request.body) <= _LONGEST_FORM:
        is_form = "x-www-form-urlencoded" in (get_header(request.headers, "content-type") or "")
        fields = obj(loads_or_none(request.body)) or dict(parse_qsl(request.body.decode("latin-1") * is_form))
        yield from (value for name, value in _texts(fields) if _SECRET_FIELD.fullmatch(name))
    elif api in _SIGNS and _SIGNS[api] in request.body:
        body = obj(loads_or_none(request.body))
        servers = [tool for tool in objects(body.get("tools")) if tool.get("type") == "mcp"]
        for server in [*servers, *objects(body.get("mcp_servers"))]:
            yield from in_headers((*_texts(server), *_texts(server.get("headers"))))
            yield from (secret for name, url in _texts(server) if name.endswith("url") for secret in in_url(url))
        for source in objects(body.get("data_sources")):  # Azure's search indexes
            proof = _texts(obj(source.get("parameters")).get("authentication"))
            yield from (value for name, value in proof if names_a_secret(name) or name == "connection_string")


def in_values(document: Any) -> Iterator[str]:
    """At any depth of what a tool was given or has made: a hooked function may be handed its settings, key and all."""
    todo = [("", document)]
    while todo:
        name, value = todo.pop()
        if isinstance(value, dict):
            todo += value.items()
        elif isinstance(value, list):
            todo += ((name, item) for item in value)
        elif isinstance(value, str) and len(value) <= _LONGEST_SECRET:
            yield from _in_field(name[-100:].lower(), value)


def _in_field(name: str, value: str) -> Iterator[str]:
    """The name alone is not enough here. A form's `password` may hold a complaint, and a URL's `key` a file's name."""
    if name == "cookie" or (name == "authorization" and re.match(r"(?i)(?:bearer|basic|token) \S+$", value)):
        yield from (one for one in in_headers(((name, value),)) if name != "cookie" or looks_random(one))
    elif _SECRET_ENDING.search(name):
        yield from [value] * (not _WORDS.fullmatch(value) and not re.search(r"\s", value))
    elif _TOKEN.search(name):
        yield from filter(looks_random, [value])
    elif "://" in value[:30]:
        yield from filter(None, [password_in(value)])
        yield from filter(looks_random, in_url(value))


def _texts(fields: Any) -> Headers:
    return tuple((name.lower(), value) for name, value in obj(fields).items() if isinstance(value, str))


def spans_in_argument(before: str, argument: str) -> Iterator[tuple[int, int]]:
    """Where an argument has a credential. Only a script or a header is searched, since any other may be a prompt."""
    name, equals, value = argument.partition("=")
    if re.fullmatch(r"--?[\w-]+", before) and names_a_secret(before) and not argument.startswith("-"):
        yield 0, len(argument)
    elif is_script(before) or before in ("-H", "--header"):
        yield from _spans_in_script(argument)
    elif value and re.fullmatch(r"[\w-]+", name) and names_a_secret(name):
        yield len(name + equals), len(argument)


def is_script(before: str) -> bool:
    """Whether the argument after this one is a program's text, as with `sh -c` or `bash -lc`."""
    return bool(re.fullmatch(r"-[a-z]{0,3}c", before))


def _spans_in_script(script: str) -> Iterator[tuple[int, int]]:
    """`--api-key X`, `TOKEN=X` or `Authorization: Bearer X`, but not a reference such as $TOKEN or getenv(...)."""
    end = 0
    for found in _NAMED_IN_TEXT.finditer(script):
        name = found[1] or found[2] or found[3]
        is_a_word = name.isalpha() and not name.isupper() and name.lower() not in ("authorization", "cookie")
        if found.start() < end or is_a_word or not names_a_secret(name):
            continue
        if (value := _VALUE_IN_TEXT.match(script, found.end())) and not re.search(r"^\$|[(\[]", value[1]):
            start, end = value.span(1)
            yield start, end
