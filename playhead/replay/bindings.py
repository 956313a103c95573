"""Connects a replayed command: which variable leads to which upstream, and where that is once the replay is live.

The variables that a replayed command takes from its tape: placeholders for its keys, and an experiment's own.

Which variables are to lead a replayed command to the services on its tape.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from playhead.analysis.reading.steps import final_destination
from playhead.journal.credentials import MIN_SECRET_LENGTH
from playhead.journal.scrub import Scrubber
from playhead.proxy.access import is_loopback
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.base import Transport
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.offline.network import loopback_ports, proxies_in
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.swap import SwapTarget, check_reachable, recorded_target, target_named
from playhead.replay.unrecorded_tools import redirect_host
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import TRIAL_VARIABLES, Started
from playhead.schemas.exchange import HOOK, STDIO
from playhead.schemas.marks import PLACEHOLDER_KEY
from playhead.schemas.settings import (
    BUILT_IN_UPSTREAMS,
    Config,
    HandoffSettings,
    Upstream,
    is_http_url,
    upstream_name_problem,
)
from playhead.session.dotenv import CommandEnvironment, Dotenv
from playhead.session.environment import KEY_VARIABLE, SDKS, VIA_PREFIX, Redirection, upstream_in_path, url_ending
from playhead.session.process import is_valid_variable, task_as_variable
from playhead.wire.providers.registry import api_of


def services_of(takes: Iterable[RecordedCall]) -> dict[str, str]:
    """By name, the URLs of the upstreams that are no model's."""
    calls = (take.exchange for take in takes if not (take.step and take.step.api))
    reached = (call for call in calls if call.request.method not in (HOOK, STDIO))
    return {call.upstream: call.url for call in reached if call.upstream not in BUILT_IN_UPSTREAMS}


def recorded_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """A tape can point variables at the proxy and at nothing else."""
    return {
        variable: path
        for variable, path in variables.items()
        if is_valid_variable(variable) and not upstream_name_problem(upstream_in_path(path)) and path.isprintable()
    }


def found_paths(services: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """For a run that came through `serve`: the variables that hold a service's URL there, or its real one."""
    paths = {}
    ordinary = {"PLAYHEAD_URL", *(variable for sdk in SDKS.values() for variable in sdk.urls)}
    for variable, url in environment.items():
        if variable in ordinary or not is_http_url(url):
            continue
        parts = urlsplit(url)
        on_proxy = re.sub(r"^/r/[^/]+", "", parts.path)[1:] + "?" * bool(parts.query) + parts.query
        real = (name for name, known in services.items() if _place(known) == _place(Scrubber().scrub_url(url)))
        if name := next(real, None):
            paths[variable] = name + url_ending(url)
        elif is_loopback(parts.netloc) and upstream_in_path(on_proxy) in services:
            paths[variable] = on_proxy
    return paths


def flagged_paths(flags: Sequence[str], services: Mapping[str, str], known: Mapping[str, str]) -> dict[str, str]:
    paths = {}
    for variable, _, path in (flag.partition("=") for flag in flags):
        path = path or known.get(variable) or (next(iter(services)) if len(services) == 1 else "")
        if not is_valid_variable(variable) or upstream_in_path(path) not in services:
            names = (
                f"The tape has {', '.join(services)}." if services else "The tape has no such service: leave it out."
            )
            raise PlayheadError(f"--via takes VAR=NAME, a variable and the service that it leads to. {names}")
        paths[variable] = path
    return paths


def _place(url: str) -> str:
    return url.partition("?")[0].rstrip("/")


NOWHERE = "http://tape.invalid"  # the address of an upstream that only the tape knows

# By SDK, the keys that it is used with. A group is left alone if any of it is set: SDKs complain about a second key.
_KEY_GROUPS = {name: [sdk.keys] for name, sdk in SDKS.items()}
_KEY_GROUPS["openai"] += [
    ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    *((f"{name}_API_KEY",) for name in ("DEEPSEEK", "DASHSCOPE", "OPENROUTER")),
]
_OTHER_PROVIDERS = (
    *("AI_GATEWAY", "AZURE", "AZURE_AI", "CEREBRAS", "CO", "CODEX", "COHERE", "DEEPINFRA", "FIREWORKS"),
    *("GOOGLE_GENERATIVE_AI", "GROQ", "LITELLM_PROXY", "MISTRAL", "MOONSHOT", "NVIDIA", "PERPLEXITY", "TOGETHER"),
    *("VOYAGE", "XAI", "ZHIPUAI"),
)
PROVIDER_KEYS = frozenset(
    {name for groups in _KEY_GROUPS.values() for group in groups for name in group}
    | {f"{name}_API_KEY" for name in _OTHER_PROVIDERS}
    | {"AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_ADMIN_KEY"}
)


def hidden_keys(names: Collection[str], environment: Mapping[str, str], dotenv: Dotenv) -> dict[str, str]:
    """Placeholders for the real keys of these names, and for their copies in other variables.

    A key in `.env` or `.env.local` gets one too, since a loader leaves a variable alone once it is set.
    """
    given = dict(dotenv.values)
    for path, values in dotenv.others.items():
        if path.name == ".env.local":
            given |= values
    given |= environment
    hidden = {name: PLACEHOLDER_KEY for name in names if given.get(name)}
    keys = [given[name] for name in hidden if len(given[name]) >= MIN_SECRET_LENGTH]
    for name, value in environment.items():
        for key in keys:
            if key in value and name not in names:
                value = hidden[name] = value.replace(key, PLACEHOLDER_KEY)
    return hidden


def placeholders(
    takes: Sequence[RecordedCall], recorded: Started | None, environment: Mapping[str, str], dotenv: Mapping[str, str]
) -> dict[str, str]:
    """For the unset keys that the recorded command had, and few others: an agent may choose its provider by them."""
    group_of = {name: group for groups in _KEY_GROUPS.values() for group in groups for name in group}
    exported, in_file = (recorded.keys, recorded.dotenv_keys) if recorded else ([], [])
    # A placeholder would hide what .env still has, which a tool that runs again needs.
    names = [name for name in exported if name in group_of or name not in dotenv]
    names += [name for name in in_file if name not in dotenv]
    calls = [take.exchange for take in takes]
    used = {name for call in calls for name in (call.upstream, (api_of(call.request) or "").partition("-")[0])}
    for sdk, groups in _KEY_GROUPS.items():
        is_known = any(name in exported or name in in_file for group in groups for name in group)
        if (takes and not recorded) or (sdk in used and not is_known):
            names += [group[0] for group in groups]
    unset = (name for name in names if not any(map(environment.get, group_of.get(name, (name,)))))
    return dict.fromkeys(filter(KEY_VARIABLE.fullmatch, unset), PLACEHOLDER_KEY)


def trial_variables(recorded: Started | None) -> dict[str, str]:
    """What an experiment told its agent. No other variable is taken from a tape, since many can make a program run."""
    given = recorded.trial if recorded else {}
    return {name: task_as_variable(given[name]) for name in TRIAL_VARIABLES if name in given}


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
        services, fresh = services_of(takes), () if takes else plan.via
        self._command_environment = CommandEnvironment(
            plan.command, folder, surroundings.environment, fresh, surroundings.upstreams
        )
        self.dotenv = self._command_environment.dotenv
        self.environment = self._command_environment.loaded
        self.secrets = self._command_environment.secrets
        self._redirection = Redirection.of(self._command_environment.with_dotenv_urls if plan.live_start else {}, fresh)
        known = recorded_paths(recorded.variables) if recorded else found_paths(services, self.environment)
        self.variables = self._redirection.custom_paths | known | flagged_paths(plan.via * bool(takes), services, known)
        self.paths = self._redirection.paths | self.variables
        # Under `run`, a command can have reached any other upstream only through PLAYHEAD_URL.
        led = set(services if recorded else map(upstream_in_path, self.variables.values()))
        self.unled = [name for name in services if name not in led]

    def config(self) -> Config:
        """Any name that the tape knows is an upstream. Offline, none has an address. A replay calls no webhook."""
        config = self._surroundings.config(self._redirection.urls)
        names = (
            *config.upstreams,
            *map(upstream_in_path, self.paths.values()),
            *(one.exchange.upstream for one in self._takes),
        )
        upstreams = dict.fromkeys(names, Upstream(NOWHERE))
        if self._plan.live_start:
            held = ((upstream_in_path(path), self.environment.get(name, "")) for name, path in self.variables.items())
            upstreams |= {name: Upstream(url) for name, url in held if is_http_url(url)} | config.upstreams
        return replace(config, upstreams=upstreams, handoff=HandoffSettings())

    def real_urls(self) -> dict[str, str]:
        """By name, the URLs that the upstreams have outside the replay."""
        config = self._surroundings.config()
        urls = {name: upstream.url for name, upstream in config.upstreams.items()}
        for variable, path in self.paths.items():
            if is_http_url(url := self.environment.get(variable, "")):
                urls[upstream_in_path(path)] = url
        return urls

    def real_ports(self) -> set[int]:
        """The ports of loopback that an offline replay closes, since a provider or a recorded service is there."""
        urls = [_USUAL_SERVE, *proxies_in(self._surroundings.environment).values()]
        urls += [url for name, url in self.real_urls().items() if name in BUILT_IN_UPSTREAMS]
        for values in (self._surroundings.environment, *self.dotenv.all_values):
            urls += [values[variable] for variable in self.paths if variable in values]
        for take in self._takes:
            urls += [take.exchange.url, take.exchange.sent_to or "", f"//{redirect_host(take) or ''}"]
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
        return self._command_environment.open_upstream(self._surroundings.home, self._redirection)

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
            is_led = exchange.upstream in (*SDKS, *map(upstream_in_path, self.variables.values()))
            reached = (
                exchange.upstream if is_led or exchange.upstream.startswith(VIA_PREFIX) else step.api.partition("-")[0]
            )
            if plan.model == RECORDED and is_selected:
                went_to = final_destination(exchange, None)[0]
                name = went_to if went_to in config.upstreams else reached
                targets[step.requested_model] = recorded_target(exchange, step.requested_model, config, name)
            elif not (named and is_selected) and not config.routes:
                check_reachable(replace(exchange, sent_to=None), reached, config)
        return targets
