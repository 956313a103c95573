"""Addresses a request to another model. In its body, every byte but the name's and a lowered limit's stays."""

import re
from collections.abc import Callable, Mapping
from urllib.parse import quote, urlsplit

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.pieces import field_spans
from playhead.wire.apis import ENDINGS
from playhead.wire.options import LIMITS
from playhead.wire.values import count

_ON_VERTEX = re.compile(r"(?::|%3A)(?:streamR|r)awPredict/?(?:\?|$)", re.IGNORECASE)
_GOOGLE_MODEL = re.compile(r"/(?:models|tunedModels|endpoints)/.+(?::|%3[Aa])(\w+)/?$")
_DEPLOYMENT = re.compile(r"(?<=/deployments/)[^/]+(?=/)")
_VERSION = re.compile(r"/v\d\w*(?=/)")


def is_vertex_form(path: str) -> bool:
    """Anthropic's API as Vertex AI takes it, with a body that no other host does."""
    return bool(_ON_VERTEX.search(path))


def is_editable(body: bytes) -> bool:
    return field_spans(body) is not None or isinstance(jsontext.loads_or_none(body), dict)


def path_for(api: Api, path: str, model: str, other_base: str | None) -> str:
    """`other_base` is the base URL of an upstream that the caller did not name, where its prefixes mean nothing."""
    place, mark, query = path.partition("?")
    name, google = quote(model.removeprefix("models/"), safe="/@"), _GOOGLE_MODEL.search(place)
    name = name.replace("/", "%2F") if ".." in name.split("/") else name  # it must not lead out of its place
    ending = f"/models/{name}:{google[1]}" if google else ""
    if other_base is None:
        place = place[: google.start()] + ending if google else _DEPLOYMENT.sub(quote(model, safe=""), place)
        return place + mark + query
    base = urlsplit(other_base).path.rstrip("/")
    version = found[0] if (found := _VERSION.match(place)) else ""
    if api == "gemini":
        is_complete = re.search(r"/v\d\w*$|/publishers/google$", base)
        place = ending if is_complete else ("/v1beta" if "/projects/" in place else version or "/v1beta") + ending
    else:
        place = ("" if base or api == "anthropic" else version) + ENDINGS[api][0]
    kept = "&".join(pair for pair in query.split("&") if pair and not pair.startswith("api-version="))
    return place + "?" * bool(kept) + kept


def body_for(body: bytes, model: str, output_limit: int | None, must_name: bool) -> bytes:
    """Unless `must_name`, a body that has no model gets none, since its path names it."""

    def lowered(value: bytes) -> bytes:
        is_over = output_limit is not None and (count(jsontext.loads_or_none(value)) or 0) > output_limit
        return b"%d" % (output_limit or 0) if is_over else value

    def lowered_within(value: bytes) -> bytes:
        return _edited(value, dict.fromkeys(("maxOutputTokens", "max_output_tokens"), lowered))

    def renamed(value: bytes) -> bytes:
        return value if jsontext.loads_or_none(value) == model else jsontext.dumps(model)

    edits: dict[str, Callable[[bytes], bytes]] = {"model": renamed}
    if output_limit is not None:
        edits |= dict.fromkeys(LIMITS, lowered)
        edits |= dict.fromkeys(("generationConfig", "generation_config"), lowered_within)
    body = _edited(body, edits)
    if must_name and "model" not in (spans := field_spans(body) or {}):
        return body.replace(b"{", b'{"model":%b%b' % (jsontext.dumps(model), b"," * bool(spans)), 1)
    return body


def _edited(body: bytes, edits: Mapping[str, Callable[[bytes], bytes]]) -> bytes:
    if (spans := field_spans(body)) is None:
        # Which of two models an upstream would take is anyone's guess, so such a body is written anew.
        if not isinstance(value := jsontext.loads_or_none(body), dict):
            return body
        spans = field_spans(body := jsontext.dumps(value)) or {}
    parts, at = [], 0
    for name, (start, end) in spans.items():
        if name in edits:
            parts += [body[at:start], edits[name](body[start:end])]
            at = end
    return b"".join([*parts, body[at:]])
