"""What of a request counts when it is matched: its content, and not its spelling, credentials or host."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

from playhead.journal.credentials import names_a_secret
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import HOOK, STDIO, Request, header
from playhead.wire import mcp
from playhead.wire.mcp import call_in
from playhead.wire.providers.anthropic import ATTRIBUTION, after_attribution
from playhead.wire.providers.registry import api_of, model_in_path, streams_by_path
from playhead.wire.values import Json, obj

BLANK = "[ignored]"

_DEEPEST = 200


class NormalForm(Struct, frozen=True):
    endpoint: str
    content: Any  # the parsed JSON, or else the body as text
    tool: str | None = None

    def key(self) -> bytes:
        text = json.dumps([self.endpoint, self.content], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).digest()


def compile_ignores(patterns: Sequence[str]) -> list[re.Pattern[str]]:
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(pattern))
        except (re.error, OverflowError, RecursionError) as error:
            raise PlayheadError(f"--ignore '{pattern}' is not a regular expression: {error}. Correct it.") from None
    return compiled


def blanked(value: Any, ignores: Sequence[re.Pattern[str]]) -> Any:
    """With ignored text blanked in every string, and 1.0 written as 1."""
    if isinstance(value, str):
        for ignore in ignores:
            value = ignore.sub(lambda found: BLANK if found[0] else "", value)
        return value
    if isinstance(value, dict):
        return {key: blanked(item, ignores) for key, item in value.items()}
    if isinstance(value, list):
        return [blanked(item, ignores) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def normal_form(request: Request, ignores: Sequence[re.Pattern[str]] = ()) -> NormalForm:
    """The request's body must be decoded already."""
    content = _content(request)
    endpoint = _endpoint(request, content)
    if request.method == HOOK and (call := call_in(request, None)):
        given = _compared_of_hook(content) if isinstance(content, dict) else content
        return NormalForm(f"tool:{call.name} (hooked)", blanked(given, ignores), call.name)
    if api_of(request) or not (rpc := mcp.rpc_of(request)):
        return NormalForm(blanked(endpoint, ignores), blanked(content, ignores))
    call, place = call_in(request, rpc), "stdio" if request.method == STDIO else endpoint.partition(" ")[2]
    endpoint = f"{f'tool:{call.name}' if call else rpc.method} (MCP, {blanked(place, ignores)})"
    meant = [_meaning(message) for message in rpc.messages]
    if not jsontext.is_shallow(meant, _DEEPEST):
        return NormalForm(endpoint, content)
    return NormalForm(endpoint, blanked(meant[0] if len(meant) == 1 else meant, ignores), call.name if call else None)


def _compared_of_hook(call: Json) -> Json:
    compared = {"arguments": call.get("arguments") or {}}
    if call.get("objects"):
        compared["objects"] = call["objects"]
    return compared


def _meaning(message: Json) -> Any:
    """Without its id and `_meta`. Whatever a client says of itself in a handshake, it gets the recorded server."""
    if message.get("method") in (mcp.INITIALIZE, mcp.DISCOVER):
        return {}
    said = obj(message.get("result" if mcp.is_response(message) else "params"))
    meant = {key: value for key, value in said.items() if key != "_meta" and value is not None}
    return {"arguments": {}} | meant if message.get("method") == mcp.CALL else meant


def _endpoint(request: Request, content: Any) -> str:
    """A model call is known by its API, so that a run recorded on any host and prefix replays on the default ones."""
    path, _, query = request.path.partition("?")
    pairs = sorted((name, value) for name, value in parse_qsl(query, True) if not names_a_secret(name))
    names_a_model = model_in_path(request) or (isinstance(content, dict) and "model" in content)
    if names_a_model and (api := api_of(request)):  # any service may have a path that ends in /responses
        framing = [value for name, value in pairs if name in ("alt", "$alt")]
        return " ".join(filter(None, [api, model_in_path(request), "stream" * streams_by_path(request), *framing]))
    place = re.sub(r"^(?:/v1)+(?=/)", "", unquote(path)) or "/"
    return f"{request.method} {place}" + "?" * bool(pairs) + "&".join(f"{name}={value}" for name, value in pairs)


def _content(request: Request) -> Any:
    try:
        value = jsontext.loads(request.body, "surrogateescape")
    except ValueError:
        return _as_text(request)
    if request.body.count(b"[") + request.body.count(b"{") > _DEEPEST and not jsontext.is_shallow(value, _DEEPEST):
        return _as_text(request)
    return _without_attribution(value) if api_of(request) == "anthropic" and isinstance(value, dict) else value


def _as_text(request: Request) -> str:
    text = request.body.decode("utf-8", "surrogateescape")
    boundary = re.search(r'boundary="?([^";]+)', header(request.headers, "content-type") or "")
    return text.replace(f"--{boundary[1]}", "--boundary") if boundary else text  # it is random in every upload


def _without_attribution(body: dict[str, Any]) -> dict[str, Any]:
    if isinstance(metadata := body.get("metadata"), dict):
        metadata.pop("user_id", None)
        if not metadata:
            del body["metadata"]
    system = body.get("system")
    if isinstance(system, str):
        body["system"] = after_attribution(system)
    elif isinstance(system, list):
        blocks = []
        for block in system:
            text = block.get("text") if isinstance(block, dict) else None
            if not isinstance(text, str) or not text.startswith(ATTRIBUTION):
                blocks.append(block)
            elif rest := after_attribution(text):
                blocks.append(block | {"text": rest})
        body["system"] = blocks
    return body
