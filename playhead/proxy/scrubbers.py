"""Gives each call its Scrubber."""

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
        self._secrets: LRUCache[str, None] = LRUCache(_MOST_SECRETS)
        self._of_tools: LRUCache[str, None] = LRUCache(_MOST_OF_TOOLS)

    def for_relayed(self) -> Scrubber:
        """What a tool has said goes on to the model."""
        return self._shared or Scrubber([*self._own, *self._of_tools], self.redactor)

    def learn_of_tool(self, scrubber: Scrubber) -> None:
        if not self._shared:
            self._of_tools.update(dict.fromkeys(scrubber.learned))

    def learn(self, scrubber: Scrubber) -> None:
        if not self._shared:
            for secret in scrubber.learned:
                self._secrets[secret] = None

    def for_reported(self) -> Scrubber:
        """What an agent reports may quote the error of a relayed call, key and all."""
        return self._shared or Scrubber([*self._own, *self._secrets], self.redactor)

    def run_id(self, label: str) -> str:
        return self.for_relayed().run_id(label) if self.redactor else label
