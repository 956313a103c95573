"""Makes the call that goes out. A caller's key goes only to the upstream that the caller named."""

from urllib.parse import unquote

from msgspec.structs import replace

from playhead.journal import credentials
from playhead.proxy.settings import Settings
from playhead.proxy.source import UpstreamRequest
from playhead.proxy.targets import with_missing_version
from playhead.schemas.apis import Api
from playhead.schemas.config import Upstream
from playhead.schemas.exchange import Headers, Request, header
from playhead.schemas.routing import Candidate
from playhead.wire.retarget import body_for, path_for
from playhead.wire.stream_usage import asking_for_usage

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
