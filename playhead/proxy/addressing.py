"""Works out where a call goes: which upstream the client means, and what is sent to it.

A caller's key goes only to the upstream that the caller named. Any other upstream gets only its own configured key, if
it has a key, and no cookie or account header.
"""

import re
from collections.abc import Collection
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from playhead.journal import credentials
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import UpstreamRequest
from playhead.schemas.callers import OWNER, Caller
from playhead.schemas.exchange import Headers, Labels, Request, find_run_id_problem, get_header
from playhead.schemas.keys import Key
from playhead.schemas.messages import Api
from playhead.schemas.projects import DEFAULT_PROJECT, run_id_in
from playhead.schemas.routing import Candidate
from playhead.schemas.settings import Upstream
from playhead.schemas.urls import without_userinfo
from playhead.wire.options import retarget_body
from playhead.wire.providers.registry import get_provider

OWN_PATH_SEGMENT = "_playhead"
"""The first part of the paths that the proxy answers itself."""

BODY_HEADERS = ("content-encoding", "content-md5", "content-digest", "digest")
"""The headers that are no longer true once a body has been rewritten."""

_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "x-goog-user-project", "chatgpt-account-id")
_ESSENTIAL_HEADER_PREFIXES = ("content-", "accept", "anthropic-version")
_MIN_SECRET_LENGTH = 6
_VERSION_SUFFIX = re.compile(r"/v\d+(?:alpha|beta)?\d*$")
_PARENT_SEGMENT = re.compile(r"(?:^|/|%2f|\\)(?:\.|%2e){2}(?:$|/|%2f|\\)", re.IGNORECASE)


class BadTargetError(Exception):
    """The path or a label cannot be used. The message tells the caller why."""


class RequestTarget(Struct, frozen=True):
    """What a request to the proxy asks for."""

    upstream: str
    path: str
    """What follows the upstream's name, with the query."""
    labels: Labels
    key: Key | None = None
    """The Playhead key that the request came with."""
    has_secret_as_api_key: bool = False
    """Whether the SDK's API key is a Playhead key, so that the upstream's own key must replace it."""

    @property
    def caller(self) -> Caller:
        if self.key:
            return self.key.caller
        return OWNER


def parse_target(path: str, query: str, label_headers: Headers, project: str = DEFAULT_PROJECT) -> RequestTarget:
    """Parse a path such as `/r/RUN/openai/chat/completions`, together with the `x-playhead-*` headers.

    `project` is the caller's. Whatever the run label says, it names a run of that project.
    """
    labels = _parse_labels(dict(label_headers), project)
    if path.startswith("/r/"):
        run_in_path, _, rest = path.removeprefix("/r/").partition("/")
        labels = replace(labels, run=labels.run or unquote(run_in_path))
        path = f"/{rest}"
    if labels.run is not None:
        labels = replace(labels, run=_resolve_run_label(labels.run, project))

    upstream, slash, rest = path[1:].partition("/")
    if _PARENT_SEGMENT.search(rest):
        raise BadTargetError("the path may not leave the upstream's base URL through '..'.")
    return RequestTarget(upstream, _with_query(slash + rest, query), labels)


def _resolve_run_label(label: str, project: str) -> str:
    """Return the id of the run that a label names. Raises `BadTargetError`."""
    run = run_id_in(project, label)
    problem = find_run_id_problem(run)
    if problem:
        raise BadTargetError(f"the run label cannot be used: {problem}.")
    return run


def _parse_labels(headers: dict[str, str], project: str) -> Labels:
    decode = unquote if headers.get("x-playhead-encoding") == "percent" else str

    def read_label(name: str) -> str | None:
        return decode(headers.get(name, "")) or None

    tags = {}
    for pair in headers.get("x-playhead-tags", "").split(","):
        key, _, value = pair.partition("=")
        if key.strip():
            tags[decode(key.strip())] = decode(value.strip())
    return Labels(
        run=read_label("x-playhead-run"),
        module=read_label("x-playhead-module"),
        tags=tags,
        reason=read_label("x-playhead-reason"),
        user=read_label("x-playhead-user"),
        session=read_label("x-playhead-session"),
        project=project,
    )


def join_url(base_url: str, path: str) -> str:
    """Join an upstream's base URL and a request's path.

    A version such as `/v1` that both have is written once. The user and password are left out, since they are sent
    as a header.
    """
    base, _, base_query = base_url.partition("#")[0].partition("?")
    path, _, query = path.partition("?")
    base = without_userinfo(base)
    if path:
        base = base.rstrip("/")
        version = _VERSION_SUFFIX.search(base)
        if version and f"{path}/".startswith(f"{version[0]}/"):
            path = path.removeprefix(version[0])
    if base_query:
        query = "&".join(filter(None, (base_query, query.removeprefix("&"))))
    return _with_query(base + path, query)


def add_missing_version(upstream: str, base_url: str, request: Request) -> Request:
    """Add `/v1` to a path that the Vercel AI SDK sends to Anthropic.

    That SDK expects `ANTHROPIC_BASE_URL` to end in `/v1`, and Anthropic's own SDKs expect it not to.
    """
    if upstream != "anthropic" or not request.path.startswith("/messages"):
        return request
    has_path = base_url.rstrip("/").count("/") != 2
    if has_path:
        return request
    return replace(request, path=f"/v1{request.path}")


def build_direct_request(settings: Settings, name: str, api: Api | None, request: Request) -> UpstreamRequest:
    """Build the request for the upstream that the caller named. Only that upstream's own settings change it."""
    upstream = settings.config.upstreams[name]
    request = add_missing_version(name, upstream.url, request)
    key = settings.keys.get(name)
    if key:
        key_header = _key_header(upstream, api, _callers_key_header(request.headers))
        headers = with_key(without_headers(request.headers, credentials.KEY_HEADERS), key_header, key)
        request = replace(request, path=without_secrets(request.path), headers=headers)
    return _ask_for_usage(UpstreamRequest(name, upstream.url, request), upstream, api)


def build_candidate_request(
    settings: Settings, named_upstream: str, api: Api, original: Request, plain_body: bytes, candidate: Candidate
) -> UpstreamRequest:
    """Build the request for a model that a route or a replay has chosen.

    `named_upstream` is the upstream that the caller named, and `plain_body` is the body without its content-encoding.
    Only the model's name and the limit on output change in the body.
    """
    upstream = settings.config.upstreams[candidate.upstream]
    is_other_upstream = candidate.upstream != named_upstream
    provider = get_provider(api)
    other_url = upstream.url if is_other_upstream else None
    request = replace(original, path=provider.retarget_path(original.path, candidate.model, other_url))
    must_name_model = is_other_upstream and provider.has_model_in_body
    body = retarget_body(plain_body, candidate.model, candidate.output_limit, must_name=must_name_model)
    if body != plain_body:
        request = replace(request, headers=without_headers(request.headers, BODY_HEADERS), body=body)
    if not is_other_upstream:
        return build_direct_request(settings, named_upstream, api, request)

    request = _without_credentials(request, original)
    key = settings.keys.get(candidate.upstream)
    if key:
        request = replace(request, headers=with_key(request.headers, _key_header(upstream, api), key))
    return _ask_for_usage(UpstreamRequest(candidate.upstream, upstream.url, request), upstream, api)


def _without_credentials(request: Request, original: Request) -> Request:
    """Remove the caller's credentials and account headers, and any header or parameter that repeats a credential."""
    found = [*credentials.secrets_in_headers(original.headers), *credentials.secrets_in_url(original.path)]
    secrets = [secret for secret in found if len(secret) >= _MIN_SECRET_LENGTH]
    headers = []
    for name, value in without_headers(request.headers, _ACCOUNT_HEADERS):
        if not credentials.is_secret_name(name) and not _repeats_a_secret(name, value, secrets):
            headers.append((name, value))
    return replace(request, path=without_secrets(request.path, secrets), headers=tuple(headers))


def _repeats_a_secret(name: str, value: str, secrets: list[str]) -> bool:
    # A local server's key may be a word such as `openai`. Headers that every call needs may hold that word too.
    if name.startswith(_ESSENTIAL_HEADER_PREFIXES):
        return False
    return any(secret in value for secret in secrets)


def _ask_for_usage(outgoing: UpstreamRequest, upstream: Upstream, api: Api | None) -> UpstreamRequest:
    """Ask a stream for its usage, if the upstream has `stream_usage` set and the client has not asked already."""
    request = outgoing.request
    if not upstream.stream_usage or get_header(request.headers, "content-encoding") is not None:
        return outgoing
    body = get_provider(api).request_stream_usage(request.body)
    if not body:
        return outgoing
    # The usage chunk can be hidden from the client only if the stream is not compressed.
    headers = (*without_headers(request.headers, ["accept-encoding"]), ("accept-encoding", "identity"))
    return replace(outgoing, request=replace(request, headers=headers, body=body), usage_added=True)


def _callers_key_header(headers: Headers) -> str | None:
    for name in credentials.KEY_HEADERS:
        if get_header(headers, name):
            return name
    return None


def _key_header(upstream: Upstream, api: Api | None, callers_header: str | None = None) -> str:
    """Choose the header for an upstream's key: the configured header, else the caller's, else the API's default."""
    usual = get_provider(api or next(iter(upstream.apis), None)).key_header
    return (upstream.api_key_header or callers_header or usual).lower()


def with_key(headers: Headers, name: str, key: str) -> Headers:
    value = f"Bearer {key}" if name == "authorization" else key
    return (*without_headers(headers, [name]), (name, value))


def without_headers(headers: Headers, names: Collection[str]) -> Headers:
    return tuple([(name, value) for name, value in headers if name not in names])


def without_secrets(path: str, secrets: Collection[str] = ()) -> str:
    """Remove the query parameters that are named like a credential, or whose value is one of `secrets`."""
    path, _, query = path.partition("?")
    kept = []
    for parameter in filter(None, query.split("&")):
        name, _, value = parameter.partition("=")
        if not credentials.is_secret_name(unquote(name)) and unquote(value) not in secrets:
            kept.append(parameter)
    return _with_query(path, "&".join(kept))


def _with_query(path: str, query: str) -> str:
    if not query:
        return path
    return f"{path}?{query}"
