"""Watches the files of the settings for `serve`."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import LARGEST_TEXT_FILE

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_KEPT = "The settings stay as they were."


class Reloader:
    """`config` is the latest that was right. A file that is lost must not lift a limit or a data boundary."""

    def __init__(self, files: Sequence[Path], load: Callable[[], Config]) -> None:
        self._files = files
        self._load = load
        self._seen = self._taken = self._in_use = self._contents()
        self.config = load()

    @contextlib.contextmanager
    def watching(self, adopt: Callable[[Config], None]) -> Iterator[None]:
        stopping = threading.Event()

        def watch() -> None:
            while not stopping.wait(_LOOK_SECONDS):
                try:
                    self.look(adopt)
                except Exception:
                    log.exception("could not reload the settings. %s", _KEPT)

        (thread := threading.Thread(target=watch, name="reloader", daemon=True)).start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def look(self, adopt: Callable[[Config], None]) -> None:
        """A change counts once two looks agree, since an editor may be halfway through its save."""
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._taken:
            return
        files = zip(self._files, self._in_use, self._seen, strict=True)
        self._taken, gone = self._seen, [file for file, old, new in files if old and not new]
        try:
            if gone:
                raise PlayheadError(f"{gone[0]} is gone or empty. To have no settings, leave a comment in it.")
            config = self._load()
            if self._contents() != self._taken:
                self._taken = []
                return
            adopt(config)
        except PlayheadError as error:
            log.error("%s %s", error, _KEPT)
            return
        store = ", but for [store], which needs a restart" * (config.store != self.config.store)
        self.config, self._in_use = config, self._seen
        log.warning("reloaded the settings%s", store)

    def _contents(self) -> list[bytes | None]:
        return [_content(file) for file in self._files]


def _content(file: Path) -> bytes | None:
    try:
        if not file.is_file():
            return None
        with file.open("rb") as opened:
            return opened.read(LARGEST_TEXT_FILE + 1)
    except OSError:
        return None
