"""One run's exchanges and events in memory: what a tape, the store and a private proxy all hand over."""

from collections.abc import Iterator

from msgspec.structs import replace

from playhead.formats.pieces import SplitBody, cut
from playhead.schemas.exchange import Event, Exchange


def with_request_body(exchange: Exchange, body: bytes) -> Exchange:
    return replace(exchange, request=replace(exchange.request, body=body))


class Recording:
    """Request bodies are held as shared pieces, so memory grows with what was said and not with how often."""

    def __init__(self, run: str) -> None:
        self.run = run
        self.events: list[Event] = []
        self._calls: dict[str, tuple[Exchange, SplitBody]] = {}
        self._pieces: dict[bytes, tuple[bytes, bytes]] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def __contains__(self, step: str) -> bool:
        return step in self._calls

    def add(self, exchange: Exchange, body: SplitBody | None = None) -> None:
        """Adds an exchange, or replaces the one with its id. Give `body` when the request is already cut."""
        body = body or cut(exchange.request.body)
        shared = [self._pieces.setdefault(pair[0], pair) for pair in zip(body.hashes, body.pieces, strict=True)]
        body = SplitBody(body.gaps, tuple(piece for _, piece in shared), tuple(key for key, _ in shared))
        self._calls[exchange.id] = with_request_body(exchange, b""), body

    def pieces(self) -> dict[bytes, bytes]:
        return dict(self._pieces.values())

    def call(self, step: str) -> tuple[Exchange, SplitBody] | None:
        return self._calls.get(step)

    def calls(self) -> list[tuple[Exchange, SplitBody]]:
        """Oldest first: each exchange without its request body, and that body's pieces."""
        return sorted(self._calls.values(), key=lambda call: (call[0].started_at, call[0].id))

    def exchanges(self) -> Iterator[Exchange]:
        """Oldest first, whole, and one at a time."""
        return (with_request_body(exchange, body.join()) for exchange, body in self.calls())
