"""The settings as one call sees them. A reload makes new ones, so no call sees half of each.

Gives each call its Scrubber.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from cachetools import LRUCache

from playhead.analysis.pricing import estimated_cost
from playhead.config.validate import unknown_upstreams
from playhead.journal import credentials
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.policy.routes import Policy
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Usage
from playhead.schemas.settings import Config, Limits, Rules, Upstream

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


@dataclass(frozen=True)
class Settings:
    config: Config
    rules: Rules | None
    policy: Policy | None = None
    limits: Limits | None = None
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # by upstream
    keyless: tuple[str, ...] = ()  # the upstreams whose api_key_env is not set
    is_recorded_elsewhere: bool = False  # a private proxy routes, limits and records the call

    @property
    def with_credentials_in_url(self) -> list[str]:
        return [name for name, upstream in self.config.upstreams.items() if any(credentials.in_url(upstream.url))]

    def for_guest(self) -> Self:
        """For another OS user's call, which a route may not send anywhere on a configured key."""
        return replace(self, keys={}, keyless=(*self.keyless, *self.keys, *self.with_credentials_in_url))

    @classmethod
    def plain(cls, config: Config) -> Self:
        """Those of a proxy that steers nothing, as in a replay."""
        return cls(config, config.rules)

    @classmethod
    def passing_to(cls, config: Config, name: str, url: str) -> Self:
        """Those for a call that is only passed on to a private proxy."""
        return cls(Config(proxy=config.proxy, upstreams={name: Upstream(url)}), None, is_recorded_elsewhere=True)

    @classmethod
    def live(cls, config: Config, environment: Mapping[str, str]) -> Self:
        for problem in unknown_upstreams(config):
            raise PlayheadError(problem)
        variables = {name: one.api_key_env for name, one in config.upstreams.items() if one.api_key_env}
        keys = {name: key for name, variable in variables.items() if (key := environment.get(variable, "").strip())}
        for name, key in keys.items():
            if not (key.isascii() and key.isprintable()):
                raise PlayheadError(f"{variables[name]} has a character that no header can carry. Export the key anew.")
        if config.limits.run_cost_usd or any(route.pick == "cheapest" for route in config.routes):
            estimated_cost({}, "", datetime.now(UTC), "openai-chat", "", Usage(1, 1))  # loads the price list
        return cls(
            config,
            config.rules,
            Policy.of(config) if config.routes else None,
            None if config.limits == Limits() else config.limits,
            keys,
            tuple(name for name in variables if name not in keys),
        )
