"""One run's exchanges and events in memory, whether they come from a tape, the store or a live proxy."""

from collections.abc import Iterator

from msgspec.structs import replace

from playhead.formats.pieces import SplitBody, split_body
from playhead.schemas.exchange import Event, Exchange


class Recording:
    """The exchanges and events of one run. Its length is the number of exchanges.

    Request bodies are held as shared pieces, so a message takes memory once however many requests repeat it.
    """

    def __init__(self, run: str) -> None:
        self.run = run
        self.events: list[Event] = []
        self._calls: dict[str, tuple[Exchange, SplitBody]] = {}
        self._pieces: dict[bytes, tuple[bytes, bytes]] = {}  # by hash, the one shared copy of that hash and its piece

    def __len__(self) -> int:
        return len(self._calls)

    def __contains__(self, step: str) -> bool:
        return step in self._calls

    def add(self, exchange: Exchange, body: SplitBody | None = None) -> None:
        """Add an exchange, or replace the one with the same id. Pass `body` if the request is already split."""
        if body is None:
            body = split_body(exchange.request.body)
        self._calls[exchange.id] = with_request_body(exchange, b""), self._share_pieces(body)

    def pieces(self) -> dict[bytes, bytes]:
        """Return the pieces of all requests, by hash."""
        return dict(self._pieces.values())

    def call(self, step: str) -> tuple[Exchange, SplitBody] | None:
        """Return the exchange with this id, without its request body, and that body as pieces."""
        return self._calls.get(step)

    def calls(self) -> list[tuple[Exchange, SplitBody]]:
        """Return every call in the same form as `call`, oldest first."""
        return sorted(self._calls.values(), key=lambda call: (call[0].started_at, call[0].id))

    def exchanges(self) -> Iterator[Exchange]:
        """Iterate over the exchanges with their whole request bodies, oldest first, joining one body at a time."""
        return (with_request_body(exchange, body.join()) for exchange, body in self.calls())

    def _share_pieces(self, body: SplitBody) -> SplitBody:
        """Return an equal body that reuses the pieces which are already in memory."""
        hashes = []
        pieces = []
        for piece_hash, piece in zip(body.hashes, body.pieces, strict=True):
            shared_hash, shared_piece = self._pieces.setdefault(piece_hash, (piece_hash, piece))
            hashes.append(shared_hash)
            pieces.append(shared_piece)
        return SplitBody(body.gaps, tuple(pieces), tuple(hashes))


def with_request_body(exchange: Exchange, body: bytes) -> Exchange:
    return replace(exchange, request=replace(exchange.request, body=body))
