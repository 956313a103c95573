"""Where the shim writes its exchanges down: with a proxy, or on its own in the journal."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Protocol

from playhead.client import link
from playhead.client.shim.pipes import warn
from playhead.journal import credentials
from playhead.schemas.exchange import new_id
from playhead.wire.mcp import SESSION_HEADER

_SECONDS = 5.0
_LONGEST_SECRETS = 30_000


class Ending(Protocol):
    def __call__(self, lines: bytes, is_left: bool = False, exit_code: int | None = None) -> None: ...


class Book(Protocol):
    def begin(self, line: bytes) -> Ending: ...


def secrets_of(command: Sequence[str]) -> list[str]:
    """A client's config gives a server keys that the agent's own environment lacks."""
    pairs = list(zip(["", *command], command, strict=False))
    in_flags = (word[start:end] for before, word in pairs for start, end in credentials.spans_in_argument(before, word))
    in_urls = (secret for word in command if "://" in word for secret in credentials.in_url(word))
    return [*credentials.in_environment(os.environ), *in_flags, *in_urls]


def headers_for_proxy(command: Sequence[str]) -> dict[str, str]:
    """The proxy scrubs, since what a server says back goes on to the model."""
    secrets = sorted(secrets_of(command), key=len)
    while len(spelled := json.dumps(secrets)) > _LONGEST_SECRETS:
        secrets.pop()
    return {SESSION_HEADER: new_id(), "x-playhead-secrets": spelled}


def open_book(name: str, command: Sequence[str], url: str | None) -> Book:
    if url:
        try:
            with contextlib.closing(link.Link(url, _SECONDS)) as probe:
                probe.connect()
            return _WithProxy(name, command, url)
        except (OSError, ValueError) as error:
            warn(f"the proxy cannot be reached ({error}), so '{name}' is recorded in the journal")
    return _InJournal(name, command)


class _WithProxy:
    def __init__(self, name: str, command: Sequence[str], url: str) -> None:
        self._route = f"mcp/{name}"
        self._url = url
        self._headers = headers_for_proxy(command) | link.HOLD

    def begin(self, line: bytes) -> Ending:
        held = link.Link(self._url, _SECONDS)
        try:
            if (response := held.post(self._route, line, self._headers)).status != 202:
                raise link.refusal(response)
        except BaseException:
            held.close()
            raise

        def end(lines: bytes, is_left: bool = False, exit_code: int | None = None) -> None:
            query = "?left=1" if is_left else "" if exit_code is None else f"?exit={exit_code}"
            with contextlib.closing(held):
                link.tell(self._url, _SECONDS, f"tools/{response.getheader(link.STEP_HEADER)}{query}", lines)

        return end


class _InJournal:
    """The process's end seals its journal."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        from playhead.journal.scrub import Scrubber
        from playhead.journal.writer import JournalWriter
        from playhead.schemas.config import Config
        from playhead.schemas.config_file import load_config
        from playhead.schemas.errors import PlayheadError
        from playhead.schemas.home import Home

        home = Home.find(os.environ)
        try:
            self._config = load_config(home, os.environ)
        except PlayheadError as error:
            warn(f"{error} Until then '{name}' is recorded with no settings.")
            self._config = Config()
        self._name = name
        self._session = new_id()
        self._scrubber = Scrubber(secrets_of(command))
        self._journal = JournalWriter(home)

    def begin(self, line: bytes) -> Ending:
        from playhead.journal.capture import Capture
        from playhead.journal.stdio import end_line, line_request
        from playhead.schemas.exchange import Exchange, now

        if len(line) > (limit := self._config.proxy.max_body_bytes):
            raise ValueError("a line is over max_body_mb")
        capture = Capture(self._journal, self._scrubber, new_id(), limit)
        request = line_request(self._session, line)
        capture.open(Exchange(capture.id, now(), self._name, "", request, rules=self._config.rules))
        return lambda lines, is_left=False, exit_code=None: end_line(capture, lines, is_left, exit_code)
