"""One step, and its bodies."""

from typing import Literal

from fastapi import Request, Response

from playhead.analysis.images import find_image
from playhead.analysis.reading.replies import said_in
from playhead.analysis.turns import Turn
from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry
from playhead.dashboard.templating import segment
from playhead.dashboard.views.curl import curl_of
from playhead.dashboard.views.runs import step_turn
from playhead.schemas.errors import NotFoundError
from playhead.schemas.exchange import header
from playhead.schemas.readings import exchange_of
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Step
from playhead.store import reading
from playhead.store.database import Database
from playhead.wire.apis import api_of
from playhead.wire.prompts import PromptReader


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
        if not (found := find_image(filter(None, [said_in(exchange), *reversed(sent)]), key)):
            raise NotFoundError(f"step {id} has no such image. Its transcript has their keys.")
        return Response(found[1], 200, {"cache-control": "private, max-age=3600"}, found[0])

    @site.get("/api/steps/{id}/{side}", "Steps")
    def body(id: str, side: Literal["request", "response"]) -> Response:
        """Get a body byte for byte, less any content-encoding, and never as HTML."""
        [exchange] = _call_of(recorder.current(), id).exchanges()
        if not (message := exchange.request if side == "request" else exchange.response):
            raise NotFoundError(f"step {id} has no response: it is in flight, or ended before one came.")
        return Response(message.body, media_type=_safe_type(header(message.headers, "content-type") or ""))

    @site.router.get("/steps/{id}", include_in_schema=False)
    def page(request: Request, id: str) -> Response:
        return site.templates.page(request, "step.html", f"/api/steps/{segment(id)}/transcript", view=turn(id))


def _call_of(database: Database, id: str) -> Recording:
    if (source := exchange_of(id)) != id:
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
