"""Finds credentials by their location: in a header, a URL, a field or a flag whose name marks them as secret.

    where                      what
    headers, both ways         `authorization`, cookies, and any name with a word such as key, token, secret or auth
    URLs                       the userinfo; query parameters with such names; in the path, the tokens of Telegram,
                               Slack and Discord, and a random segment after /hooks/, /key/, /token/ or the like
    a plain HTTP response      the `access_token`, `refresh_token` or `id_token` that it issues
    a model call's body        the credentials of remote MCP servers and of Azure's `data_sources`
    a plain HTTP call's body   a top-level `api_key`, `client_secret`, `password` or the like
    a tool's arguments and a   at any depth: fields whose names end like those, unless they hold plain words;
      hook's result            `authorization`; a URL's password; and a `token` or a URL's key that looks random
    a command line             `--api-key X`, `TOKEN=X`, `Authorization: X` and the like

`environment.py` covers variables, and `redaction_presets.py` finds other keys by their form. `scrub.py` removes what
is found. All of this runs on the request path.
"""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_plus, urlsplit

from playhead.journal.environment import find_url_password, looks_random
from playhead.schemas.exchange import HOOK, STDIO, Headers, Request, get_header
from playhead.schemas.jsontext import loads_or_none, replace_surrogates
from playhead.wire.providers.registry import detect_api, get_provider
from playhead.wire.sigv4 import parse_signature
from playhead.wire.values import as_dict, as_dicts, wrap_in_list

MIN_SECRET_LENGTH = 12  # A shorter value may be an ordinary word.
KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key", "authorization")

_MAX_SECRET_LENGTH = 10_000
_MAX_FORM_BYTES = 2**16
_MIN_PATH_SECRET_LENGTH = 16

# Names of headers, query parameters and flags.

_SECRET_WORD = re.compile(
    r"""
    # A header's name arrives in lower case, so the parts of X-AuthToken run together as one word.
    (?: x | api | app | access | auth | secret | private | client | session | refresh | security | subscription )*
    (?: key | token | secret | password | passwd )
    | auth | authorization | credentials? | cookie | signature | sig | jwt | appid
    """,
    re.VERBOSE,
)
_HARMLESS_WORDS = frozenset(
    {"idempotency", "page", "next", "continuation", "cursor", "cache", "sort", "max", "count", "word", "words"}
)
_UNMISTAKABLE_NAME = re.compile(
    r"""
    (?: api | subscription | secret | private ) [_-]? key
    | (?: api | access | auth | session | refresh | security ) [_-]? token
    | secret $ | passw | credential | cookie | signature | authorization | jwt
    | ^ (?: sig | auth ) $
    """,
    re.IGNORECASE | re.VERBOSE,
)

# Names of fields in a body.

_SECRET_FIELD = re.compile(r"(?:api|app|access|auth|client|refresh)[_-]?(?:key|token|secret)|password", re.IGNORECASE)
_SECRET_FIELD_ENDING = re.compile(
    rf"(?:{_SECRET_FIELD.pattern}|(?:secret|private)[_-]?key|passwd|secret)$", re.IGNORECASE
)
_TOKEN_FIELD = re.compile(
    r"""
    (?: ^ _* | (?: session | bearer | bot | (?<![a-z]) id ) [_-]? ) token $  # but not booking_token
    | ^ authorization $
    """,
    re.VERBOSE,
)
_PLAIN_WORDS = re.compile(r"[A-Z]?[a-z_]+|[A-Z_]+")
_AUTHORIZATION_VALUE = re.compile(r"(?:bearer|basic|token) \S+$", re.IGNORECASE)
_ISSUED_TOKEN = re.compile(
    rb"""
    " (?: access | refresh | id ) _? [Tt]oken " \s* : \s* " ( (?: [^"\\\s] | \\/ | \\u003d ){1,10000} ) "  # in JSON
    | (?: ^ | & ) (?: access | refresh | id ) _token= ( [^&\s]{1,10000} )                                  # in a form
    """,
    re.VERBOSE,
)

# Paths of URLs.

_TOKEN_IN_PATH = re.compile(
    r"""
    /bot ( \d+ (?: : | %3[Aa] ) [\w-]{20,} )                                                            # Telegram
    | / (?: services | workflows | triggers ) /T[A-Z0-9]+ (?: /[A-Z0-9]+ ){1,2} / ( [A-Za-z0-9]{20,} )  # Slack
    | /webhooks/ \d{10,} / ( [\w-]{40,} )                                                               # Discord
    """,
    re.VERBOSE,
)
_SEGMENT_BEFORE_SECRET = re.compile(r"(?<!/)/(?:[\w-]*hook\w*|(?:api[_-]?)?key|token|secret|mcp/s)/", re.IGNORECASE)

# Command lines.

_NAME_IN_SCRIPT = re.compile(
    r"""
    (?<![\w-])
    (?: ( --?[\w-]++ ) \s+ (?!-)  # --flag VALUE
      | ( [\w-]++ ) =             # NAME=VALUE
      | ( [\w-]++ ) : \s*         # Header: VALUE
    )
    """,
    re.VERBOSE,
)
_VALUE_IN_SCRIPT = re.compile(r"""["']?(?:(?:Bearer|Basic|Token) +)?([^\s"'&;]+)""")
_REFERENCE = re.compile(r"^\$|[(\[]")  # such as $TOKEN, getenv(...) or environ[...]


@functools.lru_cache(1024)
def is_secret_name(name: str) -> bool:
    """Whether a header, query parameter or flag with this name holds a credential."""
    without_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower()
    words = set(re.split(r"[^a-z0-9]+", without_camel_case))
    return any(map(_SECRET_WORD.fullmatch, words)) and words.isdisjoint(_HARMLESS_WORDS)


def find_api_key(request: Request) -> str | None:
    """Return the key with which a call is made."""
    headers = tuple((name, value) for name in KEY_HEADERS if (value := get_header(request.headers, name)))
    return next(secrets_in_headers(headers), None) or next(secrets_in_url(request.path), None)


def checksum(values: Iterable[str]) -> str:
    """Return 20 bits of a hash. That is enough to tell two values apart, and too little to recover either value."""
    return hashlib.sha256(json.dumps(["playhead", *values]).encode()).hexdigest()[:5]


def secrets_in_headers(headers: Headers) -> Iterator[str]:
    for name, value in headers:
        if name == "cookie":
            yield from _long_cookie_values(value.split(";"))
        elif name == "set-cookie":  # What follows the cookie itself is its attributes.
            yield from _long_cookie_values([value.partition(";")[0]])
        elif name == "authorization" and (signature := parse_signature(value)):
            yield signature.access_key  # It comes first, since it tells one caller from another.
            yield signature.value
        elif is_secret_name(name):
            scheme, _, credential = value.partition(" ")
            yield credential.strip() or value
            if scheme.lower() == "basic":
                yield from _secrets_in_basic_auth(credential)


def _long_cookie_values(cookies: list[str]) -> Iterator[str]:
    for cookie in cookies:
        value = cookie.partition("=")[2].strip(' "')
        if len(value) >= MIN_SECRET_LENGTH:
            yield value


def _secrets_in_basic_auth(encoded: str) -> Iterator[str]:
    try:
        user, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        return
    yield password or user


def secrets_in_url(url: str) -> Iterator[str]:
    """Yield the credentials in a URL, or in a path with its query."""
    path, _, query = url.partition("?")
    for match in _TOKEN_IN_PATH.finditer(path):
        yield unquote(match[match.lastindex or 0])
    yield from _random_path_segments(path)
    for pair in query.split("&"):
        name, _, value = pair.partition("=")
        if value and is_secret_name(unquote(name)):
            yield unquote(value)
            yield unquote_plus(value)  # A "+" may or may not stand for a space.
    if "@" in url and not url.startswith("/"):
        yield from _secrets_in_userinfo(url)


def ambiguous_secrets_in_url(url: str) -> list[str]:
    """List the values that are removed from a URL as credentials but may be ordinary parameters, as in `?key=alice`."""
    path, _, query = url.partition("?")
    values = _random_path_segments(path)
    for name, value in sorted(parse_qsl(query)):
        if is_secret_name(name) and not _UNMISTAKABLE_NAME.search(name):
            values.append(value)
    return values


def _random_path_segments(path: str) -> list[str]:
    """List the random segments that follow a segment such as `/hooks/` or `/key/`."""
    marker = _SEGMENT_BEFORE_SECRET.search(path)
    if not marker:
        return []
    segments = _TOKEN_IN_PATH.sub("", path[marker.start() :]).split("/")
    long_segments = [segment for segment in segments if len(segment) >= _MIN_PATH_SECRET_LENGTH]
    return [unquote(segment) for segment in long_segments if looks_random(segment)]


def _secrets_in_userinfo(url: str) -> Iterator[str]:
    """Yield the password, and the Basic auth value that a client makes from it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return
    user = unquote(parts.username or "")
    password = unquote(parts.password or "")
    if user or password:
        yield password or user
        yield base64.b64encode(replace_surrogates(f"{user}:{password}").encode()).decode()


def issued_token_spans(body: bytes) -> Iterator[tuple[int, int]]:
    """Yield the spans of the tokens that a service issues in a JSON or form-encoded response."""
    if b"oken" not in body:  # This is much faster than the pattern.
        return
    for match in _ISSUED_TOKEN.finditer(body):
        yield match.span(match.lastindex or 0)


def secrets_in_body(request: Request) -> Iterator[str]:
    api = detect_api(request)
    if request.method in (HOOK, STDIO):
        yield from _secrets_in_tool_call(request.body)
    elif api is not None:
        marker = get_provider(api).credential_marker  # Most calls lack the marker, and are never parsed.
        if marker and marker in request.body:
            yield from _secrets_for_remote_services(as_dict(loads_or_none(request.body)))
    elif b"tools/call" in request.body and b'"jsonrpc"' in request.body:
        yield from _secrets_in_tool_call(request.body)
    elif len(request.body) <= _MAX_FORM_BYTES:
        yield from _secrets_in_top_level_fields(request)


def is_form(request: Request) -> bool:
    return "x-www-form-urlencoded" in (get_header(request.headers, "content-type") or "")


def _secrets_in_tool_call(body: bytes) -> Iterator[str]:
    """Yield the credentials in a tool call's arguments. MCP puts the arguments under `params`, and a hook puts them at
    the top level.
    """
    message = as_dict(loads_or_none(body))
    call = as_dict(message.get("params")) or message
    return secrets_in_values(call.get("arguments"))


def _secrets_for_remote_services(body: dict[str, Any]) -> Iterator[str]:
    """Yield the credentials that a model's provider is to use on the caller's behalf."""
    mcp_tools = [tool for tool in as_dicts(body.get("tools")) if tool.get("type") in ("mcp", "mcp_server")]
    for server in [*mcp_tools, *as_dicts(body.get("mcp_servers"))]:
        fields = _string_fields(server)
        yield from secrets_in_headers(fields + _string_fields(server.get("headers")))
        for name, value in fields:
            if name.endswith("url"):
                yield from secrets_in_url(value)
    for source in as_dicts(body.get("data_sources")):  # Azure's search indexes
        for name, value in _string_fields(as_dict(source.get("parameters")).get("authentication")):
            if is_secret_name(name) or name == "connection_string":
                yield value
    for tool in as_dicts(body.get("tools")):
        if tool.get("type") == "retrieval":  # Gemini's search through Exa or Parallel
            yield from secrets_in_values(tool)
    yield from _secrets_in_sandbox(as_dict(body.get("environment")))


def _secrets_in_sandbox(environment: dict[str, Any]) -> Iterator[str]:
    """Yield the credentials that one of Gemini's agents is given for its sandbox."""
    yield from secrets_in_values(environment)
    for entry in as_dicts(as_dict(environment.get("network")).get("allowlist")):
        for headers in wrap_in_list(entry.get("transform")):
            yield from secrets_in_headers(_string_fields(headers))


def _secrets_in_top_level_fields(request: Request) -> Iterator[str]:
    fields = as_dict(loads_or_none(request.body))
    if not fields and is_form(request):
        fields = dict(parse_qsl(request.body.decode("latin-1")))
    for name, value in _string_fields(fields):
        if _SECRET_FIELD.fullmatch(name):
            yield value


def _string_fields(document: Any) -> Headers:
    """Return an object's fields that are strings, with their names in lower case like those of headers."""
    return tuple((name.lower(), value) for name, value in as_dict(document).items() if isinstance(value, str))


def secrets_in_values(document: Any) -> Iterator[str]:
    """Search a tool's arguments or result at any depth. A hooked function may be given its settings, key included."""
    stack = [("", document)]
    while stack:
        name, value = stack.pop()
        if isinstance(value, dict):
            stack.extend(value.items())
        elif isinstance(value, list):
            stack.extend([(name, item) for item in value])
        elif isinstance(value, str) and len(value) <= _MAX_SECRET_LENGTH:
            yield from _secrets_in_field(name[-100:].lower(), value)


def _secrets_in_field(name: str, value: str) -> Iterator[str]:
    """Yield the credentials in a field, judging by both its name and its value. A form's `password` field may hold an
    error message, and a `key` field may hold a file name.
    """
    if name == "cookie":
        yield from filter(looks_random, secrets_in_headers(((name, value),)))
    elif name == "authorization" and _AUTHORIZATION_VALUE.match(value):
        yield from secrets_in_headers(((name, value),))
    elif _SECRET_FIELD_ENDING.search(name):
        if not _PLAIN_WORDS.fullmatch(value) and not re.search(r"\s", value):
            yield value
    elif _TOKEN_FIELD.search(name):
        if looks_random(value):
            yield value
    elif "://" in value[:30]:
        if password := find_url_password(value):
            yield password
        yield from filter(looks_random, secrets_in_url(value))


def secret_spans_in_argument(previous: str, argument: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the credentials in a command's argument, given the previous argument.

    Only a script or a header is searched inside, because any other argument may be a prompt.
    """
    name, equals, value = argument.partition("=")
    follows_secret_flag = re.fullmatch(r"--?[\w-]+", previous) and is_secret_name(previous)
    if follows_secret_flag and not argument.startswith("-"):
        yield 0, len(argument)
    elif is_script_flag(previous) or previous in ("-H", "--header"):
        yield from _secret_spans_in_script(argument)
    elif value and re.fullmatch(r"[\w-]+", name) and is_secret_name(name):
        yield len(name + equals), len(argument)


def is_script_flag(argument: str) -> bool:
    """Whether the next argument is a program's text, as after `sh -c` or `bash -lc`."""
    return bool(re.fullmatch(r"-[a-z]{0,3}c", argument))


def _secret_spans_in_script(script: str) -> Iterator[tuple[int, int]]:
    searched_to = 0
    for named in _NAME_IN_SCRIPT.finditer(script):
        name = named[named.lastindex or 0]
        if named.start() < searched_to or _is_prose(name) or not is_secret_name(name):
            continue
        value = _VALUE_IN_SCRIPT.match(script, named.end())
        if value and not _REFERENCE.search(value[1]):
            searched_to = value.end(1)
            yield value.span(1)


def _is_prose(name: str) -> bool:
    """Whether a name is an ordinary word, as in "Find the key: ..." or `sorted(rows, key=...)`."""
    return name.isalpha() and not name.isupper() and name.lower() not in ("authorization", "cookie")
