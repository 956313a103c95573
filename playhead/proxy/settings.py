"""What the proxy derives from the user's settings: the snapshot that one call sees, and the call's scrubber."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from cachetools import LRUCache

from playhead.analysis.pricing import estimate_cost
from playhead.config.validate import unknown_upstream_errors
from playhead.journal import credentials
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.policy.routes import Policy
from playhead.schemas.errors import PlayheadError
from playhead.schemas.projects import project_of
from playhead.schemas.settings import Config, Limits, Rules, Upstream
from playhead.schemas.steps import Usage
from playhead.wire.providers.registry import DEFAULT_API

_MAX_CALL_SECRETS = 200
_MAX_TOOL_SECRETS = 16  # Every relayed call is searched for each of these.


@dataclass(frozen=True)
class Settings:
    """The settings as one call sees them. A reload makes a new object, so no call sees a mix of old and new."""

    config: Config
    rules: Rules | None
    policy: Policy | None = None
    limits: Limits | None = None
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The configured key of each upstream that has one."""
    keyless: tuple[str, ...] = ()
    """The upstreams whose `api_key_env` names a variable that is not set."""
    is_recorded_elsewhere: bool = False
    """Whether another proxy, such as that of `playhead run`, routes, limits and records the call."""
    is_passed_to_replay: bool = False
    """Whether the upstream is the proxy of the replay that the caller runs under."""

    @classmethod
    def live(cls, config: Config, environment: Mapping[str, str]) -> Self:
        """Build the settings of a proxy that sends calls upstream. Raises `PlayheadError` if they cannot be used."""
        problem = next(iter(unknown_upstream_errors(config)), None)
        if problem:
            raise PlayheadError(problem)

        keys = {}
        keyless = []
        for name, upstream in config.upstreams.items():
            if not upstream.api_key_env:
                continue
            key = _read_key(environment, upstream.api_key_env)
            if key:
                keys[name] = key
            else:
                keyless.append(name)

        if config.limits.run_cost_usd or any(route.pick == "cheapest" for route in config.routes):
            # Load the price list now, so that the first call does not wait for it.
            estimate_cost({}, "", datetime.now(UTC), DEFAULT_API, "", Usage(1, 1))

        policy = Policy.from_config(config) if config.routes else None
        limits = config.limits if config.limits != Limits() else None
        return cls(config, config.rules, policy, limits, keys, tuple(keyless))

    @classmethod
    def offline(cls, config: Config) -> Self:
        """Build the settings of an offline replay, which has no routes, limits or keys."""
        return cls(config, config.rules)

    def for_guest(self) -> Self:
        """Return the settings for a call by another OS user, which may not use any configured credential."""
        return replace(self, keys={}, keyless=(*self.keyless, *self.keys, *self.upstreams_with_url_credentials))

    def for_call_recorded_elsewhere(self) -> Self:
        """Return the settings for a call that another proxy has already routed, using labels that it then removed."""
        return replace(self, policy=None, limits=None, is_recorded_elsewhere=True)

    def for_call_passed_to(self, upstream: str, url: str) -> Self:
        """Return the settings for a call that is only passed on to a replay's proxy at `url`."""
        config = Config(proxy=self.config.proxy, upstreams={upstream: Upstream(url)})
        return type(self)(config, rules=None, is_recorded_elsewhere=True, is_passed_to_replay=True)

    @property
    def upstreams_with_url_credentials(self) -> list[str]:
        return [
            name for name, upstream in self.config.upstreams.items() if any(credentials.secrets_in_url(upstream.url))
        ]


def fits_in_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _read_key(environment: Mapping[str, str], variable: str) -> str:
    key = environment.get(variable, "").strip()
    if not fits_in_header(key):
        raise PlayheadError(f"{variable} has a character that no header can carry. Export the key again.")
    return key


class _RevealedSecrets:
    """The latest secrets that one project's calls and tools have revealed."""

    def __init__(self) -> None:
        self.of_calls: LRUCache[str, None] = LRUCache(_MAX_CALL_SECRETS)
        self._of_tools: LRUCache[str, None] = LRUCache(_MAX_TOOL_SECRETS)
        self._lock = threading.Lock()  # A large response is scrubbed in a thread.

    def add_tool_secret(self, secret: str) -> None:
        with self._lock:
            self._of_tools[secret] = None

    def list_tool_secrets(self) -> list[str]:
        with self._lock:
            return list(self._of_tools)


class ScrubberFactory:
    """Gives each call a `Scrubber` that knows the secrets which earlier calls of its project have revealed.

    What one project calls a secret must not be cut from another project's runs, nor push out that project's secrets.
    If `shared` is given, every call gets that scrubber instead. `token` is the proxy's own access token.
    """

    def __init__(self, shared: Scrubber | None, token: str | None = None) -> None:
        self.redactor: Redactor | None = None
        self._shared = shared
        self._own_secrets = [token] if token else []
        self._revealed: defaultdict[str, _RevealedSecrets] = defaultdict(_RevealedSecrets)

    def for_relayed_call(self, project: str) -> Scrubber:
        """Return a scrubber that knows the secrets which tools have returned, since tool results go to the model."""
        if self._shared:
            return self._shared
        revealed = self._revealed[project]
        scrubber = Scrubber([*self._own_secrets, *revealed.list_tool_secrets()], self.redactor)
        scrubber.on_issued = revealed.add_tool_secret
        return scrubber

    def for_reported_call(self, project: str) -> Scrubber:
        """Return a scrubber that also knows the keys of relayed calls, since an agent may quote their errors."""
        if self._shared:
            return self._shared
        revealed = self._revealed[project]
        return Scrubber([*self._own_secrets, *revealed.of_calls, *revealed.list_tool_secrets()], self.redactor)

    def remember_call_secrets(self, scrubber: Scrubber, project: str) -> None:
        if self._shared:
            return
        for secret in scrubber.learned:
            self._revealed[project].of_calls[secret] = None

    def remember_tool_secrets(self, scrubber: Scrubber, project: str) -> None:
        if self._shared:
            return
        for secret in scrubber.learned:
            self._revealed[project].add_tool_secret(secret)

    def stored_run_id(self, run: str) -> str:
        """Return the id under which a run is stored. Redaction may change its label."""
        if not self.redactor:
            return run
        return self.for_relayed_call(project_of(run)).scrub_run_id(run)
