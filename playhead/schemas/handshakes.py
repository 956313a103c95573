"""The event that keeps an MCP handshake which was made before a run began."""

from typing import ClassVar, Self

from playhead.schemas.events import EventData
from playhead.schemas.exchange import Event, Exchange, Headers, Request, Response


class Handshake(EventData, frozen=True):
    """A service connects once for many runs. This brings that exchange to a tape, without making it a step."""

    KIND: ClassVar[str] = "handshake"

    upstream: str
    url: str
    method: str
    path: str
    request: str
    headers: Headers
    response: str

    @classmethod
    def made_of(cls, exchange: Exchange, response: Response) -> Self:
        request = exchange.request
        sent, said = (body.decode("utf-8", "replace") for body in (request.body, response.body))
        return cls(exchange.upstream, exchange.url, request.method, request.path, sent, response.headers, said)

    def as_exchange(self, event: Event) -> Exchange:
        request = Request(self.method, self.path, (), self.request.encode())
        response = Response(200, self.headers, self.response.encode())
        return Exchange(event.id, event.time, self.upstream, self.url, request, response=response)
