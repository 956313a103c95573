"""One step, and its bodies.

A step's request as a curl command. Everything recorded is quoted, and the URL is always the proxy's.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Literal

from fastapi import Request, Response

from playhead.analysis.reading.replies import response_message
from playhead.analysis.transcript import Turn, find_image
from playhead.dashboard.routes.runs import step_turn
from playhead.dashboard.routing import RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import segment
from playhead.formats.recording import Recording
from playhead.proxy.addressing import without_secrets
from playhead.replay.swap import key_variables
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import HOOK, STDIO, Exchange, get_header
from playhead.schemas.readings import get_exchange_id
from playhead.schemas.runs import Step
from playhead.schemas.settings import Config
from playhead.store import read as reading
from playhead.store.database import Database
from playhead.wire.providers.registry import api_of
from playhead.wire.requests import PromptReader

_KEPT = ("content-type", "accept", "anthropic-version", "anthropic-beta", "openai-beta", "mcp-protocol-version")
_KEY_HEADERS = {"anthropic": "x-api-key: ", "gemini": "x-goog-api-key: "}
_LONGEST_INLINE = 100_000  # a command's argument may have 128 KB
_UNSAFE_TO_PASTE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")


def curl_of(exchange: Exchange, body_url: str, base_urls: Mapping[str, str], config: Config, has_token: bool) -> str:
    """A body that is long, or is not plain text, is fetched from `body_url`."""
    request, base = exchange.request, base_urls.get(exchange.upstream)
    if request.method in (HOOK, STDIO):
        raise PlayheadError("this step was no HTTP request, so it has no curl command. Its request has its arguments.")
    if not base:
        raise PlayheadError(f"this server has no upstream '{exchange.upstream}'. Add it with --upstream NAME=URL.")
    url = _UNSAFE_TO_PASTE.sub("", base + without_secrets(request.path))
    words = [f"curl -sS --globoff -X {shlex.quote(_UNSAFE_TO_PASTE.sub('', request.method))} {shlex.quote(url)}"]
    kept = (f"{name}: {value}" for name, value in request.headers if name in _KEPT and value.isprintable())
    words += [f"-H {shlex.quote(line)}" for line in kept] + _key(exchange, config)
    words += ['-H "x-playhead-token: $PLAYHEAD_TOKEN"'] * has_token
    text = request.body[: _LONGEST_INLINE + 1].decode("utf-8", "replace")
    if len(request.body) > _LONGEST_INLINE or _UNSAFE_TO_PASTE.search(text):
        bearer = '-H "authorization: Bearer $PLAYHEAD_TOKEN" ' * has_token
        return f"curl -sSf {bearer}{shlex.quote(body_url)} | " + " \\\n  ".join([*words, "--data-binary @-"])
    return " \\\n  ".join(words + [f"--data-raw {shlex.quote(text)}"] * bool(text))


def _key(exchange: Exchange, config: Config) -> list[str]:
    """No key is ever recorded. An upstream with api_key_env gets its own from the proxy."""
    api, upstream = api_of(exchange.request), config.upstreams.get(exchange.upstream)
    if not api or (upstream and upstream.api_key_env):
        return []
    variable = next(iter(key_variables(exchange.upstream)), "API_KEY")
    return [f'-H "{_KEY_HEADERS.get(api, "authorization: Bearer ")}${variable}"']


def add_steps(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.get("/api/steps/{id}", "Steps")
    def step(id: str) -> Step:
        """Get a step."""
        return reading.get_step(recorder.current(), id)

    @site.get("/api/steps/{id}/transcript", "Steps")
    def turn(id: str) -> Turn:
        """Get a step with all that the model was sent."""
        return step_turn(recorder.current(), id)

    @site.private("GET", "steps/{id}/curl")
    def curl(request: Request, id: str) -> Response:
        """A curl command that sends a step's request through the proxy again."""
        [exchange] = _call_of(recorder.current(), id).exchanges()
        body_url = f"{request.base_url}api/steps/{segment(id)}/request"
        base_urls, has_token = services.proxy.base_urls_for(request), bool(services.access.token)
        command = curl_of(exchange, body_url, base_urls, recorder.config, has_token)
        return Response(command.encode("utf-8", "replace") + b"\n", media_type="text/plain")

    @site.private("GET", "steps/{id}/images/{key}")
    def image(id: str, key: str) -> Response:
        """An image that a line of a transcript names. Its type is read from its bytes."""
        [(exchange, body)] = _call_of(recorder.current(), id).calls()
        sent = PromptReader().read(api, exchange.request, body).messages if (api := api_of(exchange.request)) else ()
        if not (found := find_image(filter(None, [response_message(exchange), *reversed(sent)]), key)):
            raise NotFoundError(f"step {id} has no such image. Its transcript has their keys.")
        return Response(found[1], 200, {"cache-control": "private, max-age=3600"}, found[0])

    @site.get("/api/steps/{id}/{side}", "Steps")
    def body(id: str, side: Literal["request", "response"]) -> Response:
        """Get a body byte for byte, less any content-encoding, and never as HTML."""
        [exchange] = _call_of(recorder.current(), id).exchanges()
        if not (message := exchange.request if side == "request" else exchange.response):
            raise NotFoundError(f"step {id} has no response: it is in flight, or ended before one came.")
        return Response(message.body, media_type=_safe_type(get_header(message.headers, "content-type") or ""))

    @site.router.get("/steps/{id}", include_in_schema=False)
    def page(request: Request, id: str) -> Response:
        return site.templates.page(request, "step.html", f"/api/steps/{segment(id)}/transcript", view=turn(id))


def _call_of(database: Database, id: str) -> Recording:
    if (source := get_exchange_id(id)) != id:
        if not (tool := reading.get_step(database, id).tool) or not tool.exchanges:
            raise NotFoundError(
                f"step {id} is a tool call read from the history, and has no bodies. See step {source}."
            )
        id = tool.exchanges[-1]
    return reading.get_recording(database, reading.stored_step(database, id).run, id)


def _safe_type(recorded: str) -> str:
    """Never the recorded type itself, which could make a browser run the body."""
    if recorded.startswith("application/json"):
        return "application/json"
    return "text/plain" if not recorded or recorded.startswith("text/") else "application/octet-stream"
