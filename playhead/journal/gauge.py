"""Tells a writer whether the journal has reached its cap, without making it wait for a look at the folder."""

import threading
import time

from playhead.journal.folder import JournalFolder

_LOOK_SECONDS = 0.1
_LOOKS_ON_THE_WAY = 16  # from empty to full, since other processes write too


class SizeMonitor:
    def __init__(self, folder: JournalFolder, cap: int) -> None:
        self.cap = cap
        self._folder = folder
        self._written = self._written_then = 0
        self._size_then = folder.size()
        self._mutex = threading.Lock()
        self._is_watching = self._is_closed = False
        self.add(0)

    @property
    def size(self) -> int:
        return self._size_then + self._written - self._written_then

    def add(self, size: int) -> None:
        with self._mutex:
            self._written += size
            if not self._is_watching and self._is_due():
                self._is_watching = True
                threading.Thread(target=self._watch, name="journal gauge", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def _is_due(self) -> bool:
        is_stale = self._written - self._written_then >= self.cap // _LOOKS_ON_THE_WAY
        return not self._is_closed and (is_stale or self.size >= self.cap // 2)

    def _watch(self) -> None:
        """It goes on while the journal is nearly full, so that the first call after an outage finds room."""
        while True:
            began, written = time.monotonic(), self._written
            size = self._folder.size()
            with self._mutex:
                self._size_then, self._written_then = size, written
                if not self._is_due():
                    self._is_watching = False
                    return
            time.sleep(max(_LOOK_SECONDS, 20 * (time.monotonic() - began)))
