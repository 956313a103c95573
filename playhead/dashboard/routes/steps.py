"""The routes for one step: its page, its raw bodies, its images, and its request as a curl command."""

import re
import shlex
from typing import Annotated, Literal

from fastapi import Path, Request, Response

from playhead.analysis.reading.responses import response_message
from playhead.analysis.transcript import Turn, build_full_turn
from playhead.analysis.transcript_images import find_image
from playhead.dashboard.routing import AppServices, RouteRegistry, StepId
from playhead.dashboard.services import Services
from playhead.dashboard.templating import quote_segment, render_page
from playhead.formats.recording import Recording
from playhead.proxy.addressing import without_secrets
from playhead.replay.sent_request import as_sent
from playhead.replay.swap_targets import default_key_variables
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import HOOK, STDIO, Exchange, get_header
from playhead.schemas.readings import get_exchange_id
from playhead.schemas.settings import Config
from playhead.schemas.steps import Step
from playhead.store.database import Database
from playhead.store.read import get_recording, get_step, get_stored_step
from playhead.wire.providers.registry import detect_api, get_provider, protocol_headers
from playhead.wire.requests import PromptReader

_CURL_HEADERS = {"content-type", "accept", "mcp-protocol-version", *protocol_headers()}
_MAX_INLINE_BODY_BYTES = 100_000  # one argument of a command can have at most 128 KB
_UNSAFE_TO_PASTE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")

routes = RouteRegistry("Steps")


@routes.get("/api/steps/{id}")
def step(services: AppServices, id: StepId) -> Step:
    """Get a step.

    You can also get a tool step by the id of one of its `exchanges`.
    """
    return get_step(services.database(), id)


@routes.get("/api/steps/{id}/transcript", stable=False)
def turn(services: AppServices, id: StepId) -> Turn:
    """Get a step with everything that was sent to the model.

    Each message has up to 200,000 characters.
    """
    database = services.database()
    found = get_step(database, id)
    return build_full_turn(found, get_recording(database, found.run, id, verify=False))


@routes.private("GET", "steps/{id}/curl")
def curl(request: Request, services: AppServices, id: str) -> Response:
    """Return a curl command that sends a step's request through the proxy again."""
    exchange = _read_as_sent(services, id)
    if exchange.from_span:
        raise PlayheadError("this step came as an OpenTelemetry span, which lacks the exact request that curl needs.")
    if exchange.request.method in (HOOK, STDIO):
        raise PlayheadError("this step was not an HTTP request, so it has no curl command. Open its request instead.")
    base_url = services.proxy.base_urls_for(request).get(exchange.upstream)
    if not base_url:
        raise PlayheadError(f"this server has no upstream '{exchange.upstream}'. Add it with --upstream NAME=URL.")

    body_url = f"{request.base_url}api/steps/{quote_segment(id)}/sent"
    command = _format_curl(exchange, base_url, body_url, services.recorder.config, bool(services.access.token))
    return Response(command.encode("utf-8", "replace") + b"\n", media_type="text/plain")


@routes.private("GET", "steps/{id}/images/{key}")
def image(services: AppServices, id: str, key: str) -> Response:
    """Return an image from a step's messages, if it came inline as PNG, JPEG, GIF or WebP.

    `key` comes from a line of the transcript. The media type is detected from the bytes, never taken from the traffic.
    """
    [(exchange, request_body)] = _read_call(services.database(), id).calls()
    messages = [response_message(exchange)]
    if api := detect_api(exchange.request):
        messages.extend(reversed(PromptReader().read(api, exchange.request, request_body).messages))

    found = find_image(filter(None, messages), key)
    if found is None:
        raise NotFoundError(f"step {id} has no such image. Its transcript has their keys.")
    media_type, data = found
    return Response(data, 200, {"cache-control": "private, max-age=3600"}, media_type)


@routes.get("/api/steps/{id}/sent")
def sent(services: AppServices, id: StepId) -> Response:
    """Get the body of a step's request as it went upstream.

    If a replay or a route sent the call to another model, the body is rebuilt for that model and its API. It then lacks
    what `--set` and a command's other edits changed. For any other call, it is the same as `request`.
    """
    request = _read_as_sent(services, id).request
    return Response(request.body, media_type=_safe_media_type(get_header(request.headers, "content-type")))


@routes.get("/api/steps/{id}/{side}")
def body(
    services: AppServices,
    id: StepId,
    side: Annotated[Literal["request", "response"], Path(description="Which of the two bodies to get.")],
) -> Response:
    """Get the body of a step's request or response, byte for byte.

    Only its content encoding and any credentials are removed. It is served as JSON, plain text or bytes, and never as
    HTML. For a step with `from_span`, the exact bytes are missing, and you get the body that was rebuilt from its span.
    """
    [exchange] = _read_call(services.database(), id).exchanges()
    message = exchange.request if side == "request" else exchange.response
    if message is None:
        raise NotFoundError(f"step {id} has no response: it is in flight, or ended before one came.")
    return Response(message.body, media_type=_safe_media_type(get_header(message.headers, "content-type")))


@routes.unlisted("GET", "/steps/{id}")
def step_page(request: Request, services: AppServices, id: str) -> Response:
    return render_page(request, "step.html", f"/api/steps/{quote_segment(id)}/transcript", view=turn(services, id))


def _read_call(database: Database, step_id: str) -> Recording:
    """Read the one exchange that has a step's bodies."""
    model_step_id = get_exchange_id(step_id)
    if model_step_id != step_id:  # a tool call, whose id is derived from the model call that requested it
        tool = get_step(database, step_id).tool
        if tool is None or not tool.exchanges:
            raise NotFoundError(
                f"step {step_id} is a tool call read from the history, and has no bodies. See step {model_step_id}."
            )
        step_id = tool.exchanges[-1]
    return get_recording(database, get_stored_step(database, step_id).run, step_id)


def _read_as_sent(services: Services, step_id: str) -> Exchange:
    [exchange] = _read_call(services.database(), step_id).exchanges()
    return as_sent(exchange, services.recorder.config)


def _safe_media_type(recorded: str | None) -> str:
    """Choose a harmless type to serve a body as. The recorded type itself could make a browser run the body."""
    if not recorded or recorded.startswith("text/"):
        return "text/plain"
    if recorded.startswith("application/json"):
        return "application/json"
    return "application/octet-stream"


def _format_curl(exchange: Exchange, base_url: str, body_url: str, config: Config, has_token: bool) -> str:
    """Build a command that is safe to paste: everything recorded is quoted, and the URL is always the proxy's.

    A body that is long, or is not plain text, is fetched from `body_url` by a second curl.
    """
    request = exchange.request
    method = _UNSAFE_TO_PASTE.sub("", request.method)
    url = _UNSAFE_TO_PASTE.sub("", base_url + without_secrets(request.path))
    lines = [f"curl -sS --globoff -X {shlex.quote(method)} {shlex.quote(url)}"]
    for name, value in request.headers:
        if name in _CURL_HEADERS and value.isprintable():
            lines.append(f"-H {shlex.quote(f'{name}: {value}')}")
    if key_header := _format_key_header(exchange, config):
        lines.append(f'-H "{key_header}"')
    if has_token:
        lines.append('-H "x-playhead-token: $PLAYHEAD_TOKEN"')

    text = request.body[: _MAX_INLINE_BODY_BYTES + 1].decode("utf-8", "replace")
    if len(request.body) > _MAX_INLINE_BODY_BYTES or _UNSAFE_TO_PASTE.search(text):
        authorization = '-H "authorization: Bearer $PLAYHEAD_TOKEN" ' if has_token else ""
        lines[0] = f"curl -sSf {authorization}{shlex.quote(body_url)} | {lines[0]}"
        lines.append("--data-binary @-")
    elif text:
        lines.append(f"--data-raw {shlex.quote(text)}")
    return " \\\n  ".join(lines)


def _format_key_header(exchange: Exchange, config: Config) -> str | None:
    """Return a header that takes the API key from a shell variable, since keys are never recorded."""
    api = detect_api(exchange.request)
    upstream = config.upstreams.get(exchange.upstream)
    proxy_adds_key = upstream is not None and upstream.api_key_env
    if api is None or proxy_adds_key:
        return None
    variable = next(iter(default_key_variables(exchange.upstream)), "API_KEY")
    header = get_provider(api).key_header
    if header == "authorization":
        return f"authorization: Bearer ${variable}"
    return f"{header}: ${variable}"
