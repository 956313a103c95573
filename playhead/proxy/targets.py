"""From the path and headers that a client sent, to its labels and the URL that it means."""

import re
from urllib.parse import unquote

from msgspec import Struct

from playhead.schemas.config import without_userinfo
from playhead.schemas.exchange import Headers, Labels, run_id_problem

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
