"""The settings as one call sees them. A reload makes new ones, so no call sees half of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from playhead.analysis.reading.prices import estimated_cost
from playhead.analysis.routing.policy import Policy
from playhead.journal import credentials
from playhead.schemas.config import Config, Rules, Upstream
from playhead.schemas.errors import PlayheadError
from playhead.schemas.policy import Limits
from playhead.schemas.policy_checks import unknown_upstreams
from playhead.schemas.runs import Usage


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
