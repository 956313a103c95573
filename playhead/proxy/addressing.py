"""Makes the call that goes out. A caller's key goes only to the upstream that the caller named.

From the path and headers that a client sent, to its labels and the URL that it means.
"""

import re
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from playhead.journal import credentials
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import UpstreamRequest
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Headers, Labels, Request, header, run_id_problem
from playhead.schemas.routing import Candidate
from playhead.schemas.settings import Upstream, without_userinfo
from playhead.wire.requests import body_for, path_for
from playhead.wire.responses import asking_for_usage

OWN_ROUTES = "_playhead"

_VERSION = re.compile(r"/v\d+(?:alpha|beta)?\d*$")
_UPWARDS = re.compile(r"(?:^|/|%2f|\\)(?:\.|%2e){2}(?:$|/|%2f|\\)", re.IGNORECASE)


class BadTargetError(Exception):
    """The path or a label cannot be used. Its text tells the caller why."""


class RequestTarget(Struct, frozen=True):
    upstream: str
    path: str  # with the query
    labels: Labels


def parse_target(path: str, query: str, own_headers: Headers) -> RequestTarget:
    """`own_headers` are the x-playhead-* ones."""
    labelled = dict(own_headers)
    spelled = unquote if labelled.get("x-playhead-encoding") == "percent" else str
    run = spelled(labelled.get("x-playhead-run", "")) or None
    if path.startswith("/r/"):
        named, _, rest = path[3:].partition("/")
        run, path = run or unquote(named), f"/{rest}"
    if run is not None and (problem := run_id_problem(run)):
        raise BadTargetError(f"the run label cannot be used: {problem}.")
    upstream, slash, rest = path[1:].partition("/")
    if _UPWARDS.search(rest):
        raise BadTargetError("the path may not leave the upstream's base URL through '..'.")
    tags = {spelled(key): spelled(value) for key, value in parse_tags(labelled.get("x-playhead-tags", "")).items()}
    module, reason = (spelled(labelled.get(f"x-playhead-{name}", "")) or None for name in ("module", "reason"))
    labels = Labels(run, module, tags, reason)
    return RequestTarget(upstream, slash + rest + (f"?{query}" if query else ""), labels)


def parse_tags(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(","))
    return {key.strip(): value.strip() for key, _, value in pairs if key.strip()}


def upstream_url(base: str, path: str) -> str:
    """Without the base's userinfo, which travels as a header."""
    base, _, base_query = base.partition("#")[0].partition("?")
    path, _, query = path.partition("?")
    base = without_userinfo(base)
    if path:
        base = base.rstrip("/")
        version = _VERSION.search(base)
        if version and (path + "/").startswith(version[0] + "/"):
            path = path[len(version[0]) :]
    both = "&".join(filter(None, (base_query, query.removeprefix("&") if base_query else query)))
    return base + path + (f"?{both}" if both else "")


def with_missing_version(upstream: str, base: str, path: str) -> str:
    """The Vercel AI SDK takes ANTHROPIC_BASE_URL to end in /v1, and Anthropic's own SDKs take it not to."""
    bare_host = base.rstrip("/").count("/") == 2
    return f"/v1{path}" if upstream == "anthropic" and bare_host and path.startswith("/messages") else path


_KEY_HEADER_OF = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_OF_AN_ACCOUNT = ("openai-organization", "openai-project", "x-goog-user-project", "chatgpt-account-id")
_OF_THE_BODY = ("content-encoding", "content-md5", "content-digest", "digest")
_SHORTEST_SOUGHT = 6


def as_named(settings: Settings, name: str, api: Api | None, request: Request) -> UpstreamRequest:
    """For the upstream that the caller named, with only what its own settings ask for."""
    upstream = settings.config.upstreams[name]
    request = replace(request, path=with_missing_version(name, upstream.url, request.path))
    if key := settings.keys.get(name):
        used = next((one for one in credentials.KEY_HEADERS if header(request.headers, one)), None)
        headers = _with_key(_without(request.headers, *credentials.KEY_HEADERS), upstream, api, key, used)
        request = replace(request, path=without_secrets(request.path), headers=headers)
    return _finished(name, upstream, api, request)


def for_candidate(
    settings: Settings, named: str, api: Api, sent: Request, plain: bytes, candidate: Candidate
) -> UpstreamRequest:
    """`plain` is the body without its content-encoding."""
    upstream, is_elsewhere = settings.config.upstreams[candidate.upstream], candidate.upstream != named
    body = body_for(plain, candidate.model, candidate.output_limit, must_name=is_elsewhere and api != "gemini")
    request = replace(sent, path=path_for(api, sent.path, candidate.model, upstream.url if is_elsewhere else None))
    if body != plain:
        request = replace(request, headers=_without(sent.headers, *_OF_THE_BODY), body=body)
    if not is_elsewhere:
        return as_named(settings, named, api, request)
    secrets = [*credentials.in_headers(sent.headers), *credentials.in_url(sent.path)]
    secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SOUGHT]
    headers = tuple(
        (name, value)
        for name, value in _without(request.headers, *_OF_AN_ACCOUNT)
        if not credentials.names_a_secret(name) and not _holds(name, value, secrets)
    )
    if key := settings.keys.get(candidate.upstream):
        headers = _with_key(headers, upstream, api, key)
    request = replace(request, path=without_secrets(request.path, secrets), headers=headers)
    return _finished(candidate.upstream, upstream, api, request)


def _holds(name: str, value: str, secrets: list[str]) -> bool:
    """A local server's key may be a word such as `openai`, which the headers that every call needs may hold too."""
    return not name.startswith(("content-", "accept", "anthropic-version")) and any(one in value for one in secrets)


def _finished(name: str, upstream: Upstream, api: Api | None, request: Request) -> UpstreamRequest:
    may_ask = upstream.stream_usage and api == "openai-chat" and header(request.headers, "content-encoding") is None
    if not (may_ask and (asking := asking_for_usage(request.body))):
        return UpstreamRequest(name, upstream.url, request)
    # A chunk can be hidden only in a stream that is not compressed.
    headers = (*_without(request.headers, "accept-encoding"), ("accept-encoding", "identity"))
    return UpstreamRequest(name, upstream.url, replace(request, headers=headers, body=asking), usage_added=True)


def _with_key(headers: Headers, upstream: Upstream, api: Api | None, key: str, used: str | None = None) -> Headers:
    """`used` is the header in which the caller had put its own."""
    usual = _KEY_HEADER_OF.get(api or (upstream.speaks or ("",))[0], "authorization")
    name = (upstream.api_key_header or used or usual).lower()
    return (*_without(headers, name), (name, f"Bearer {key}" if name == "authorization" else key))


def _without(headers: Headers, *names: str) -> Headers:
    return tuple(pair for pair in headers if pair[0] not in names)


def without_secrets(path: str, secrets: list[str] | None = None) -> str:
    place, _, query = path.partition("?")
    pairs = ((pair, *map(unquote, pair.partition("=")[::2])) for pair in query.split("&") if pair)
    kept = [
        pair for pair, name, value in pairs if not credentials.names_a_secret(name) and value not in (secrets or ())
    ]
    return place + "?" * bool(kept) + "&".join(kept)
