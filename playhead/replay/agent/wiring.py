"""Connects a replayed command: which variable leads to which upstream, and where that is once the replay is live."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from playhead.analysis.reading.ways import destination
from playhead.journal.environment import in_environment
from playhead.proxy.dotenv_file import find_dotenv
from playhead.proxy.dotenv_router import DotenvRouter
from playhead.proxy.neighbour import LocalServer
from playhead.proxy.source import Transport
from playhead.proxy.variables import SDKS, VIA, Redirection, upstream_in, urls_in_dotenv
from playhead.replay.agent.exposure import redirect_of
from playhead.replay.agent.services import flagged_paths, found_paths, recorded_paths, services_of
from playhead.replay.agent.variables import NOWHERE, PROVIDER_KEYS
from playhead.replay.live.models import SwapTarget, check_reachable, recorded_target, target_named
from playhead.replay.matching.take import RecordedCall
from playhead.replay.offline.gateway import proxies_in
from playhead.replay.offline.network import loopback_ports
from playhead.replay.plan import RECORDED, ReplayContext, ReplayOptions
from playhead.schemas.config import BUILT_IN_UPSTREAMS, Config, Upstream, is_http_url
from playhead.schemas.policy import HandoffSettings
from playhead.schemas.process import Started

_USUAL_SERVE = "http://127.0.0.1:7410"


class UpstreamBindings:
    """With no takes, the command is being recorded for the first time.

    `paths` has the path on the proxy for each variable that is pointed there, and `variables` those of them that a tape
    must remember. `unled` are the tape's services to which no variable leads.
    """

    def __init__(
        self,
        plan: ReplayOptions,
        surroundings: ReplayContext,
        takes: Sequence[RecordedCall],
        recorded: Started | None,
        folder: Path = Path(),
    ) -> None:
        self._plan = plan
        self._surroundings = surroundings
        self._takes = takes
        self.dotenv = find_dotenv(plan.command, folder)
        self.environment: Mapping[str, str] = {**self.dotenv.values, **surroundings.environment}
        sources = (surroundings.environment, *self.dotenv.all_values)
        self.secrets = [secret for values in sources for secret in in_environment(values)]
        services, fresh = services_of(takes), () if takes else plan.via
        self._followed = urls_in_dotenv(self.dotenv.values, surroundings.environment, fresh, surroundings.upstreams)
        self._redirection = Redirection.of(
            {**surroundings.environment, **self._followed} if plan.playhead else {}, fresh
        )
        known = recorded_paths(recorded.variables) if recorded else found_paths(services, self.environment)
        self.variables = self._redirection.unusual | known | flagged_paths(plan.via * bool(takes), services, known)
        self.paths = self._redirection.paths | self.variables
        # Under `run`, a command can have reached any other upstream only through PLAYHEAD_URL.
        led = set(services if recorded else map(upstream_in, self.variables.values()))
        self.unled = [name for name in services if name not in led]

    def config(self) -> Config:
        """Any name that the tape knows is an upstream. Offline, none has an address. A replay calls no webhook."""
        config = self._surroundings.config(self._redirection.urls)
        names = (
            *config.upstreams,
            *map(upstream_in, self.paths.values()),
            *(one.exchange.upstream for one in self._takes),
        )
        upstreams = dict.fromkeys(names, Upstream(NOWHERE))
        if self._plan.playhead:
            held = ((upstream_in(path), self.environment.get(name, "")) for name, path in self.variables.items())
            upstreams |= {name: Upstream(url) for name, url in held if is_http_url(url)} | config.upstreams
        return replace(config, upstreams=upstreams, handoff=HandoffSettings())

    def real_urls(self) -> dict[str, str]:
        """By name, the URLs that the upstreams have outside the replay."""
        config = self._surroundings.config()
        urls = {name: upstream.url for name, upstream in config.upstreams.items()}
        for variable, path in self.paths.items():
            if is_http_url(url := self.environment.get(variable, "")):
                urls[upstream_in(path)] = url
        return urls

    def real_ports(self) -> set[int]:
        """The ports of loopback that an offline replay closes, since a provider or a recorded service is there."""
        urls = [_USUAL_SERVE, *proxies_in(self._surroundings.environment).values()]
        urls += [url for name, url in self.real_urls().items() if name in BUILT_IN_UPSTREAMS]
        for values in (self._surroundings.environment, *self.dotenv.all_values):
            urls += [values[variable] for variable in self.paths if variable in values]
        for take in self._takes:
            urls += [take.exchange.url, take.exchange.sent_to or "", f"//{redirect_of(take) or ''}"]
        serve = LocalServer.find(self._surroundings.home)  # it passes a replay's calls on to the replay
        return loopback_ports(set(urls)) - {serve.port if serve else None}

    def provider_keys(self) -> set[str]:
        """The variables that may hold the key of a model's provider."""
        configured = {upstream.api_key_env for upstream in self._surroundings.config().upstreams.values()}
        on_the_tape = {
            f"{take.exchange.upstream.upper()}_API_KEY" for take in self._takes if take.step and take.step.api
        }
        return {name for name in (*PROVIDER_KEYS, *configured, *on_the_tape) if name}

    def live(self) -> Transport:
        from playhead.proxy.live import UpstreamTransport  # an offline replay has no HTTP client at all

        guessed = {self._redirection.names[variable] for variable in self._followed if variable not in self._plan.via}
        neighbour = LocalServer.find(self._surroundings.home)
        given = self._surroundings
        return DotenvRouter(UpstreamTransport(neighbour), self.dotenv, given.environment, guessed, given.upstreams)

    def targets(self, config: Config) -> dict[str | None, SwapTarget]:
        """By the model that a request names, and under None for any. Raises if a live call has nowhere to go."""
        plan, targets = self._plan, dict[str | None, SwapTarget]()
        config = replace(config, upstreams={name: one for name, one in config.upstreams.items() if one.url != NOWHERE})
        if named := target_named(plan.model, config):
            targets[None] = named
        for take in self._takes:
            if not (step := take.step) or not step.api or step.error:
                continue
            exchange, is_selected = take.exchange, plan.selects(step.requested_model, step.model, step.module)
            is_selected &= step.api != "openai-embeddings"
            is_led = exchange.upstream in (*SDKS, *map(upstream_in, self.variables.values()))
            reached = exchange.upstream if is_led or exchange.upstream.startswith(VIA) else step.api.partition("-")[0]
            if plan.model == RECORDED and is_selected:
                went_to = destination(exchange, None)[0]
                name = went_to if went_to in config.upstreams else reached
                targets[step.requested_model] = recorded_target(exchange, step.requested_model, config, name)
            elif not (named and is_selected) and not config.routes:
                check_reachable(replace(exchange, sent_to=None), reached, config)
        return targets
