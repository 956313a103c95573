"""Reads replies for the proxy's own ends, such as a limit on tokens, in a thread so that no token waits for it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from playhead.journal.entries import AttemptEntry, Entry, RequestEntry, ResponseEntry, Sink, with_attempt, with_reply
from playhead.schemas.exchange import Exchange

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
Reader = Callable[[Exchange], None]  # called whenever more of the reply is written, first at its terminal event


class ResponseReader:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "read-back")
        self._latest: Future[None] | None = None

    def around(self, sink: Sink, readers: Sequence[Reader], on_open: Reader | None = None) -> Sink:
        """For one call. `on_open` gets its request as it was recorded, at once."""
        return _Tap(sink, readers, on_open, self.submit) if readers or on_open else sink

    async def call(self, work: Callable[[], _Result]) -> _Result:
        """Does the work in the thread, once all the replies before it are read."""
        return await asyncio.wrap_future(self._thread.submit(work))

    def finish(self) -> None:
        if self._latest:
            self._latest.result()

    async def caught_up(self) -> None:
        """With every reply that a client has had."""
        if (latest := self._latest) and not latest.done():
            await asyncio.shield(asyncio.wrap_future(latest))

    def submit(self, work: Callable[[], None]) -> None:
        self._latest = self._thread.submit(work)


class _Tap:
    def __init__(
        self,
        sink: Sink,
        readers: Sequence[Reader],
        on_open: Reader | None,
        submit: Callable[[Callable[[], None]], None],
    ) -> None:
        self._on_open = on_open
        self._sink = sink
        self._readers = readers
        self._submit = submit
        self._exchange: Exchange | None = None

    def append(self, entry: Entry) -> None:
        self._sink.append(entry)
        if isinstance(entry, RequestEntry):
            self._exchange = entry.exchange if self._readers else None
            if self._on_open:
                self._on_open(entry.exchange)
        elif isinstance(entry, AttemptEntry) and self._exchange:
            self._exchange = with_attempt(self._exchange, entry)
        elif isinstance(entry, ResponseEntry) and self._exchange:
            self._submit(lambda: self._read(entry))

    def _read(self, entry: ResponseEntry) -> None:
        assert self._exchange
        try:
            self._exchange = with_reply(self._exchange, entry)
            for reader in self._readers:
                reader(self._exchange)
        except Exception:
            log.exception("could not read the reply of step %s, so it counts towards no limit", entry.id)
