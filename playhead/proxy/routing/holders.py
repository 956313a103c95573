"""Remembers which target made which reply, for a request that names one by its id.

It is kept in a file too, so that a conversation outlasts a restart and may pass between the proxies of one home.
"""

import asyncio
import contextlib
import json
import os
import threading
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from playhead.analysis.digests import named
from playhead.schemas.exchange import Exchange
from playhead.schemas.jsontext import loads_or_none
from playhead.wire.needs import state_ids_in

_MOST_IN_MEMORY = 50_000
_LARGEST_FILE = 8 * 2**20  # some 200,000 ids, and as many again in the one before it


class ResponseOwner(NamedTuple):
    upstream: str
    target: str


class OwnerIndex:
    def __init__(self, path: Path) -> None:
        self._files = path, path.with_suffix(".old")
        self._known: LRUCache[bytes, ResponseOwner] = LRUCache(_MOST_IN_MEMORY)
        self._mutex = threading.Lock()

    async def find(self, id: str) -> ResponseOwner | None:
        with self._mutex:
            known = self._known.get(key := _key(id))
        return known or await asyncio.to_thread(self._search, key)

    def learn(self, exchange: Exchange) -> None:
        if not (exchange.attempts and exchange.response and exchange.response.status == 200):
            return
        holder = ResponseOwner(exchange.attempts[-1].upstream, exchange.attempts[-1].target)
        keys = [_key(id) for id in state_ids_in(exchange.response.body)]
        with self._mutex:
            self._known.update(dict.fromkeys(keys, holder))
        with contextlib.suppress(OSError):  # this process still knows
            self._append(b"".join(b"%b%b\n" % (key, json.dumps(holder).encode()) for key in keys))

    def _append(self, lines: bytes) -> None:
        current, older = self._files
        with open(current, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(lines)
            is_full = file.tell() > _LARGEST_FILE
        if is_full:
            current.replace(older)

    def _search(self, key: bytes) -> ResponseOwner | None:
        for path in self._files:
            with contextlib.suppress(OSError):
                _, found, rest = path.read_bytes().rpartition(key)
                match loads_or_none(rest.partition(b"\n")[0]) if found else None:
                    case [str(upstream), str(target)]:
                        return ResponseOwner(upstream, target)
        return None


def _key(id: str) -> bytes:
    return named(id).hex().encode()
