"""Connects a replayed command to its proxy and its upstreams, through environment variables.

It works out which variable leads to which upstream, where each upstream is once the replay goes live, and which keys
the command gets. A tape can only point variables at the proxy. It never supplies a URL or a key.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from playhead.analysis.reading.responses import final_destination
from playhead.journal.credentials import MIN_SECRET_LENGTH
from playhead.journal.scrub import Scrubber
from playhead.proxy.access import is_loopback
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.base import Transport
from playhead.replay.advice import option_name
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.offline.network import loopback_ports, proxies_in
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.swap_targets import SwapTarget, check_same_host, recorded_target, resolve_target
from playhead.replay.unrecorded_tools import redirect_host
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import TRIAL_VARIABLES, Started
from playhead.schemas.exchange import HOOK, STDIO
from playhead.schemas.marks import PLACEHOLDER_KEY
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, HandoffSettings, Upstream, upstream_name_problem
from playhead.schemas.steps import Step
from playhead.schemas.urls import is_http_url
from playhead.session.dotenv import CommandEnvironment, Dotenv
from playhead.session.environment import (
    KEY_VARIABLE,
    SDK_URL_VARIABLES,
    SDKS,
    VIA_PREFIX,
    Redirection,
    upstream_in_path,
    url_ending,
    url_in,
)
from playhead.session.process import is_valid_variable, task_as_variable
from playhead.wire.providers.registry import detect_api, get_provider, is_embedding

NOWHERE = "http://tape.invalid"
"""The URL of an upstream that only the tape knows."""

_DEFAULT_SERVE_URL = "http://127.0.0.1:7410"

# The keys that each SDK is used with. The variables of one group are alternatives: an SDK complains if two are set.
_KEY_GROUPS = {name: [sdk.keys] for name, sdk in SDKS.items() if sdk.keys}
_KEY_GROUPS["openai"] += [
    ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    ("DEEPSEEK_API_KEY",),
    ("DASHSCOPE_API_KEY",),
    ("OPENROUTER_API_KEY",),
]
_ALL_KEY_GROUPS = [group for groups in _KEY_GROUPS.values() for group in groups]
_GROUP_OF_KEY = {variable: group for group in _ALL_KEY_GROUPS for variable in group}
_OTHER_PROVIDERS = (
    *("AI_GATEWAY", "AZURE", "AZURE_AI", "CEREBRAS", "CO", "CODEX", "COHERE", "DEEPINFRA", "FIREWORKS"),
    *("GOOGLE_GENERATIVE_AI", "GROQ", "LITELLM_PROXY", "MISTRAL", "MOONSHOT", "NVIDIA", "PERPLEXITY", "TOGETHER"),
    *("VOYAGE", "XAI", "ZHIPUAI"),
)
_PROVIDER_KEYS = frozenset(
    {*_GROUP_OF_KEY, "AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_ADMIN_KEY"}
    | {f"{name}_API_KEY" for name in _OTHER_PROVIDERS}
)


class UpstreamBindings:
    """The variables and upstreams of one replayed command.

    `started` describes the recorded command, and is None for a run that came through `serve`. With no recorded `calls`,
    the command is being recorded for the first time. A *service* is an upstream that does not serve models.
    """

    def __init__(
        self,
        options: ReplayOptions,
        context: ReplayContext,
        calls: Sequence[RecordedCall],
        started: Started | None,
        folder: Path = Path(),
    ) -> None:
        self._options = options
        self._context = context
        self._calls = calls

        # In a first recording, --via names new services to record. In a replay, it names services on the tape.
        new_via = () if calls else options.via
        self._command = CommandEnvironment(options.command, folder, context.environment, new_via, context.upstreams)
        self.dotenv = self._command.dotenv
        self.environment = self._command.loaded
        self.secrets = self._command.secrets
        live_urls = self._command.with_dotenv_urls if options.is_live else {}
        self._redirection = Redirection.from_environment(live_urls, new_via)
        if options.is_live:
            self._redirection = self._redirection.avoid_repurposed_upstreams(context.config())

        services = find_service_urls(calls)
        if started:
            service_paths = _valid_paths(started.variables)
        else:
            service_paths = _guess_service_paths(services, self.environment)
        if calls:
            service_paths |= _parse_via_flags(options, services, service_paths)

        self.variables = self._redirection.custom_paths | service_paths
        """The entries of `paths` that a tape must remember."""
        self.paths = self._redirection.paths | self.variables
        """The path on the proxy for each variable that is pointed there."""
        self.unreachable_services: list[str] = []
        """The tape's services that no environment variable points to."""
        if not started:  # Under `run`, the command can have reached such a service only through PLAYHEAD_URL.
            self.unreachable_services = [name for name in services if name not in self._custom_upstreams]

    @property
    def _custom_upstreams(self) -> set[str]:
        return {upstream_in_path(path) for path in self.variables.values()}

    def build_config(self) -> Config:
        """Return the replay's settings.

        Every name that the tape knows is an upstream. In an offline replay, no upstream has a real URL. A replay calls
        no webhook.
        """
        config = self._context.config(self._redirection.upstream_urls)
        names = [
            *config.upstreams,
            *map(upstream_in_path, self.paths.values()),
            *(call.exchange.upstream for call in self._calls),
        ]
        upstreams = dict.fromkeys(names, Upstream(NOWHERE))
        if self._options.is_live:
            upstreams |= {name: Upstream(url) for name, url in self._urls_held_by(self.variables).items()}
            upstreams |= config.upstreams
        return replace(config, upstreams=upstreams, handoff=HandoffSettings())

    def real_urls(self) -> dict[str, str]:
        """Return the URL that each upstream has outside the replay."""
        configured = {name: upstream.url for name, upstream in self._context.config().upstreams.items()}
        return configured | self._urls_held_by(self.paths)

    def _urls_held_by(self, paths: Mapping[str, str]) -> dict[str, str]:
        """Return the URLs that these variables hold before they are pointed at the proxy, by upstream."""
        urls = {}
        for variable, path in paths.items():
            url = url_in(self.environment, variable)
            if is_http_url(url):
                urls[upstream_in_path(path)] = url
        return urls

    def real_ports(self) -> set[int]:
        """Return the loopback ports that an offline replay blocks, since a provider or a recorded service is there."""
        urls = {_DEFAULT_SERVE_URL, *proxies_in(self._context.environment).values()}
        urls.update(url for name, url in self.real_urls().items() if name in BUILT_IN_UPSTREAMS)
        for variables in (self._context.environment, *self.dotenv.all_values):
            urls.update(url_in(variables, variable) for variable in self.paths)
        for call in self._calls:
            urls.update([call.exchange.url, call.exchange.sent_to or "", f"//{redirect_host(call) or ''}"])

        ports = loopback_ports(urls)
        serve = LocalServer.find(self._context.home)
        if serve:  # `serve` forwards a replay's calls to that replay, so its port stays open.
            ports.discard(serve.port)
        return ports

    def provider_keys(self) -> set[str]:
        """Return the variables that may hold the key of a model's provider."""
        variables = set(_PROVIDER_KEYS)
        variables.update(filter(None, (upstream.api_key_env for upstream in self._context.config().upstreams.values())))
        variables.update(f"{call.exchange.upstream.upper()}_API_KEY" for call in self._calls if call.api)
        return variables

    def open_upstream(self) -> Transport:
        """Return the transport that sends live calls over the network."""
        return self._command.open_upstream(self._context.home, self._redirection)

    def swap_targets(self, config: Config) -> dict[str | None, SwapTarget]:
        """Map each requested model to the model that answers its live calls. The key None holds the default.

        Raises `PlayheadError` if a live call would have nowhere to go.
        """
        with_address = {name: upstream for name, upstream in config.upstreams.items() if upstream.url != NOWHERE}
        config = replace(config, upstreams=with_address)
        targets: dict[str | None, SwapTarget] = {}
        named_target = resolve_target(self._options.model, config)
        if named_target:
            targets[None] = named_target

        for call in self._calls:
            step = call.step
            if not step or not step.api or step.error:
                continue
            upstream = self._upstream_reached_now(call)
            is_swapped = self._is_swapped(step)
            if is_swapped and self._options.model == RECORDED:
                recorded_upstream, _ = final_destination(call.exchange, None)
                if recorded_upstream in config.upstreams:
                    upstream = recorded_upstream
                targets[step.requested_model] = recorded_target(call.exchange, step.requested_model, config, upstream)
            elif not is_swapped and not config.routes:
                check_same_host(replace(call.exchange, sent_to=None), upstream, config)
        return targets

    def _is_swapped(self, step: Step) -> bool:
        if not self._options.model or is_embedding(step.api):
            return False
        return self._options.selects(step.requested_model, step.model, step.module)

    def _upstream_reached_now(self, call: RecordedCall) -> str:
        """Return the upstream that the command will name in this call. Without a variable, it is the SDK's default."""
        name = call.exchange.upstream
        if name in SDKS or name in self._custom_upstreams or name.startswith(VIA_PREFIX):
            return name
        return get_provider(call.api).upstream or name


def find_service_urls(calls: Iterable[RecordedCall]) -> dict[str, str]:
    """Return the recorded URL of each service that was reached over HTTP."""
    urls = {}
    for call in calls:
        exchange = call.exchange
        is_http = exchange.request.method not in (HOOK, STDIO)
        if is_http and not call.api and exchange.upstream not in BUILT_IN_UPSTREAMS:
            urls[exchange.upstream] = exchange.url
    return urls


def _valid_paths(recorded_paths: Mapping[str, str]) -> dict[str, str]:
    """Keep the recorded variables that are safe to set. A tape may have been edited."""
    return {
        variable: path
        for variable, path in recorded_paths.items()
        if is_valid_variable(variable) and path.isprintable() and not upstream_name_problem(upstream_in_path(path))
    }


def _guess_service_paths(services: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """For a run that came through `serve`, find the variables that hold a service's real URL or its URL on `serve`."""
    service_at = {_without_query(url): name for name, url in reversed(list(services.items()))}
    paths = {}
    for variable, url in environment.items():
        if variable == "PLAYHEAD_URL" or variable in SDK_URL_VARIABLES or not is_http_url(url):
            continue
        service = service_at.get(_without_query(Scrubber().scrub_url(url)))
        if service:
            paths[variable] = service + url_ending(url)
            continue
        path = _path_on_serve(url)
        if is_loopback(urlsplit(url).netloc) and upstream_in_path(path) in services:
            paths[variable] = path
    return paths


def _without_query(url: str) -> str:
    return url.partition("?")[0].rstrip("/")


def _path_on_serve(url: str) -> str:
    """Return what follows the host in one of `serve`'s URLs, without any `/r/RUN` label."""
    parts = urlsplit(url)
    path = re.sub(r"^/r/[^/]+", "", parts.path)[1:]
    if parts.query:
        return f"{path}?{parts.query}"
    return path


def _parse_via_flags(options: ReplayOptions, services: Mapping[str, str], known: Mapping[str, str]) -> dict[str, str]:
    """Parse `--via VAR=NAME`. The name may be left out if the variable is known, or the tape has only one service."""
    only_service = next(iter(services)) if len(services) == 1 else ""
    paths = {}
    for flag in options.via:
        if flag in SDK_URL_VARIABLES:  # A replay points these at its proxy anyway.
            continue
        variable, _, path = flag.partition("=")
        path = path or known.get(variable) or only_service
        if is_valid_variable(variable) and upstream_in_path(path) in services:
            paths[variable] = path
            continue
        problem = f"{option_name(options.caller, 'via')} takes VAR=NAME, a variable and the service that it leads to."
        if services:
            raise PlayheadError(f"{problem} The tape has {', '.join(services)}.")
        raise PlayheadError(f"{problem} The tape has no such service: leave it out.")
    return paths


def mask_provider_keys(variables: Collection[str], environment: Mapping[str, str], dotenv: Dotenv) -> dict[str, str]:
    """Return the variables to set so that an offline replay's command has no real key of a provider.

    Each of `variables` that is set gets a placeholder, and so does any copy of its key inside another variable. A key
    in `.env` or `.env.local` is hidden too, since a loader leaves a variable alone once it is set.
    """
    current = dict(dotenv.values)
    for path, values in dotenv.others.items():
        if path.name == ".env.local":
            current |= values
    current |= environment

    masked = {variable: PLACEHOLDER_KEY for variable in variables if current.get(variable)}
    keys = [current[variable] for variable in masked if len(current[variable]) >= MIN_SECRET_LENGTH]
    for variable in environment.keys() - set(variables):
        value = environment[variable]
        for key in keys:
            value = value.replace(key, PLACEHOLDER_KEY)
        if any(key in environment[variable] for key in keys):
            masked[variable] = value
    return masked


def placeholders_for_missing_keys(
    calls: Sequence[RecordedCall], started: Started | None, environment: Mapping[str, str], dotenv: Mapping[str, str]
) -> dict[str, str]:
    """Return a placeholder for each key that the recorded command had, and that is not set now.

    Other keys rarely get a placeholder, because an agent may choose its provider by which keys are set.
    """
    wanted = _usual_keys_for(calls, started)
    if started:
        # A placeholder would hide a key that `.env` still has, and that a tool needs if it runs again.
        wanted += [variable for variable in started.keys if variable in _GROUP_OF_KEY or variable not in dotenv]
        wanted += [variable for variable in started.dotenv_keys if variable not in dotenv]

    placeholders = {}
    for variable in filter(KEY_VARIABLE.fullmatch, wanted):
        alternatives = _GROUP_OF_KEY.get(variable, (variable,))
        if not any(map(environment.get, alternatives)):
            placeholders[variable] = PLACEHOLDER_KEY
    return placeholders


def _usual_keys_for(calls: Sequence[RecordedCall], started: Started | None) -> list[str]:
    """Return each SDK's usual key variables, unless the recording says which variable the SDK's key came from."""
    if not calls:
        return []
    if not started:
        return [group[0] for group in _ALL_KEY_GROUPS]

    used_upstreams = {call.exchange.upstream for call in calls}
    used_sdks = {get_provider(detect_api(call.exchange.request)).upstream for call in calls}
    recorded_groups = {_GROUP_OF_KEY.get(variable) for variable in (*started.keys, *started.dotenv_keys)}
    variables = []
    for sdk, groups in _KEY_GROUPS.items():
        was_used = sdk in used_upstreams or sdk in used_sdks
        if was_used and recorded_groups.isdisjoint(groups):
            variables += [group[0] for group in groups]
    return variables


def trial_variables(started: Started | None) -> dict[str, str]:
    """Return the variables that an experiment set for its agent. No other variable's value is taken from a tape, since
    many variables can make a program run.
    """
    if not started:
        return {}
    return {name: task_as_variable(started.trial[name]) for name in TRIAL_VARIABLES if name in started.trial}
