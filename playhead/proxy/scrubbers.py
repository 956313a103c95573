"""Gives each call its Scrubber."""

import threading

from cachetools import LRUCache

from playhead.journal.redaction.redactor import Redactor
from playhead.journal.scrub import Scrubber

_MOST_SECRETS = 200
_MOST_OF_TOOLS = 16  # each costs every relayed call a search


class Scrubbers:
    """With `shared`, that one serves all calls. `token` is the proxy's own."""

    def __init__(self, shared: Scrubber | None, token: str | None = None) -> None:
        self._own = [token] if token else []
        self.redactor: Redactor | None = None  # for those that are made here
        self._shared = shared
        self._mutex = threading.Lock()
        self._secrets: LRUCache[str, None] = LRUCache(_MOST_SECRETS)
        self._of_tools: LRUCache[str, None] = LRUCache(_MOST_OF_TOOLS)

    def for_relayed(self) -> Scrubber:
        """What a tool has said goes on to the model."""
        if self._shared:
            return self._shared
        scrubber = Scrubber([*self._own, *self._secrets_of_tools()], self.redactor)
        scrubber.on_issued = self._note_of_tool
        return scrubber

    def _note_of_tool(self, secret: str) -> None:
        with self._mutex:  # a large reply is scrubbed in a thread
            self._of_tools[secret] = None

    def learn_of_tool(self, scrubber: Scrubber) -> None:
        if not self._shared:
            for secret in scrubber.learned:
                self._note_of_tool(secret)

    def learn(self, scrubber: Scrubber) -> None:
        if not self._shared:
            for secret in scrubber.learned:
                self._secrets[secret] = None

    def for_reported(self) -> Scrubber:
        """What an agent reports may quote the error of a relayed call, key and all."""
        return self._shared or Scrubber([*self._own, *self._secrets, *self._secrets_of_tools()], self.redactor)

    def _secrets_of_tools(self) -> list[str]:
        with self._mutex:
            return list(self._of_tools)

    def run_id(self, label: str) -> str:
        return self.for_relayed().run_id(label) if self.redactor else label
