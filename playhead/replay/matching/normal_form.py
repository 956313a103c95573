"""Reduces a request to its normal form: the parts that count when it is matched against a tape.

These count:

- every JSON value;
- for a model call, the API and a model that the path names;
- for an MCP or hooked tool, the name and the arguments, and the data of a method's `self`;
- for any other call, the method, path, query and body.

These do not:

- headers, and a model call's host and path prefix;
- the order of keys, spacing, escapes, and `1.0` against `1`;
- MCP's ids and `_meta`;
- the order of the query, credentials in it, and a multipart boundary;
- what a client adds to identify itself, such as Claude Code's attribution block;
- text that `--ignore` finds, and the values that `--ignore-path` names.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

from playhead.journal.credentials import is_secret_name
from playhead.replay.matching.ignores import IgnoreRule, Ignores, blank_ignored
from playhead.replay.matching.json_paths import JsonPath
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import HOOK, STDIO, Request, get_header
from playhead.wire import mcp
from playhead.wire.paths import streams_by_path
from playhead.wire.providers.registry import detect_api, get_provider
from playhead.wire.values import Json, as_dict

_MAX_DEPTH = 200  # deeper JSON is compared as text, since walking it could overflow the stack
_VERSION_PREFIX = re.compile(r"^(?:/v1)+(?=/)")
_MULTIPART_BOUNDARY = re.compile(r'boundary="?([^";]+)')
_FRAMING_PARAMETERS = ("alt", "$alt")


class NormalForm(Struct, frozen=True):
    """The parts of a request that count. Two requests match if their normal forms are equal."""

    endpoint: str
    """What was called, in words that a miss can show. The first word is the API, HTTP method or tool."""
    content: Any
    """The parsed JSON, or else the body as text."""
    tool: str | None = None
    """The tool's name, for a hooked call or MCP's `tools/call`."""

    def key(self) -> bytes:
        """Return a hash that is equal for equal forms."""
        text = json.dumps([self.endpoint, self.content], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).digest()


def normal_form(request: Request, ignores: Ignores = ()) -> NormalForm:
    """Reduce a request, whose body must be decompressed already."""
    content = _parse_body(request)
    if request.method == HOOK:
        call = mcp.parse_tool_call(request, None)
        if call:
            return NormalForm(f"tool:{call.name} (hooked)", blank_ignored(_hook_content(content), ignores), call.name)

    endpoint = _describe_endpoint(request, content)
    rpc = None if detect_api(request) else mcp.parse_rpc(request)
    if rpc:
        return _mcp_form(request, rpc, endpoint, content, ignores)
    return NormalForm(blank_ignored(endpoint, ignores), blank_ignored(content, ignores))


def compile_ignores(patterns: Sequence[str], paths: Sequence[str] = ()) -> list[IgnoreRule]:
    """Compile the patterns of `--ignore` and the paths of `--ignore-path`. Raise PlayheadError for an invalid one."""
    compiled = [IgnoreRule(path=JsonPath.parse(path)) for path in paths]
    for pattern in patterns:
        try:
            compiled.append(IgnoreRule(re.compile(pattern)))
        except (re.error, OverflowError, RecursionError) as error:
            raise PlayheadError(f"cannot ignore '{pattern}', which is not a regular expression: {error}.") from None
    return compiled


def _hook_content(content: Any) -> Any:
    """Keep only the arguments of a hooked call, and the data of the objects among them."""
    if not isinstance(content, dict):
        return content
    compared = {"arguments": content.get("arguments") or {}}
    if content.get("objects"):
        compared["objects"] = content["objects"]
    return compared


def _mcp_form(request: Request, rpc: mcp.Rpc, http_endpoint: str, content: Any, ignores: Ignores) -> NormalForm:
    call = mcp.parse_tool_call(request, rpc)
    tool = call.name if call else None
    subject = rpc.method if tool is None else f"tool:{tool}"
    address = "stdio" if request.method == STDIO else http_endpoint.partition(" ")[2]
    endpoint = f"{subject} (MCP, {blank_ignored(address, ignores)})"

    payloads = [_mcp_payload(message) for message in rpc.messages]
    if not jsontext.is_shallow(payloads, _MAX_DEPTH):
        return NormalForm(endpoint, content)
    if len(payloads) == 1:
        return NormalForm(endpoint, blank_ignored(payloads[0], ignores), tool)
    return NormalForm(endpoint, blank_ignored(payloads, ignores), tool)


def _mcp_payload(message: Json) -> Json:
    """Return the parameters or the result of an MCP message, without `_meta` and without nulls."""
    method = message.get("method")
    if method in (mcp.INITIALIZE, mcp.DISCOVER):
        return {}  # whatever a client says about itself in a handshake, it gets the recorded server
    part = "result" if mcp.is_response(message) else "params"
    payload = {key: value for key, value in as_dict(message.get(part)).items() if key != "_meta" and value is not None}
    if method == mcp.CALL:
        return {"arguments": {}} | payload
    return payload


def _describe_endpoint(request: Request, content: Any) -> str:
    """Name a model call by its API, so that it replays behind any host and prefix. Name other calls by their URL."""
    path, _, query = request.path.partition("?")
    parameters = sorted(pair for pair in parse_qsl(query, keep_blank_values=True) if not is_secret_name(pair[0]))

    # The path alone proves nothing, since any service may have one that ends in /responses.
    api = detect_api(request)
    path_model = get_provider(api).model_in_path(request)
    if api and (path_model or "model" in as_dict(content)):
        words = [api, path_model]
        if streams_by_path(request):
            words.append("stream")
        words += [value for name, value in parameters if name in _FRAMING_PARAMETERS]
        return " ".join(word for word in words if word)

    url = _VERSION_PREFIX.sub("", unquote(path)) or "/"
    if parameters:
        url += "?" + "&".join(f"{name}={value}" for name, value in parameters)
    return f"{request.method} {url}"


def _parse_body(request: Request) -> Any:
    try:
        value = jsontext.loads(request.body, "surrogateescape")
    except ValueError:
        return _body_as_text(request)
    # Counting brackets is fast, and rules out deep nesting in most bodies.
    bracket_count = request.body.count(b"[") + request.body.count(b"{")
    if bracket_count > _MAX_DEPTH and not jsontext.is_shallow(value, _MAX_DEPTH):
        return _body_as_text(request)
    if isinstance(value, dict):
        return get_provider(detect_api(request)).without_volatile_fields(value)
    return value


def _body_as_text(request: Request) -> str:
    text = request.body.decode("utf-8", "surrogateescape")
    boundary = _MULTIPART_BOUNDARY.search(get_header(request.headers, "content-type") or "")
    if boundary:  # it is random in every upload
        return text.replace(f"--{boundary[1]}", "--boundary")
    return text
