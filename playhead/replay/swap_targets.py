"""Works out which model a replay's live calls go to, with which API and which key.

The URL and the key come from flags, settings and the environment. They never come from a tape.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from playhead.analysis.reading.responses import final_destination
from playhead.config.validate import suggest_name
from playhead.policy import translation
from playhead.proxy.settings import Settings, fits_in_header
from playhead.replay.options import RECORDED
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Api
from playhead.schemas.settings import BEDROCK_IN_ANY_REGION, BUILT_IN_UPSTREAMS, Config
from playhead.schemas.urls import without_userinfo
from playhead.session.environment import SDKS
from playhead.wire.providers.registry import get_provider
from playhead.wire.sigv4 import bedrock_region


class SwapTarget(NamedTuple):
    """A model that answers a replay's live calls."""

    label: str
    """How the user named it."""
    upstream: str
    model: str
    max_output: int | None = None
    is_recorded: bool = False
    """Whether it is the model that made the recording, and so accepts the signatures in its history."""
    api: Api | None = None
    """The API into which the recorded call was translated, if it was."""


def resolve_target(name: str | None, config: Config, option: str = "--model") -> SwapTarget | None:
    """Return the model that an option names. It is None if the option was not given, and for `recorded`."""
    if name is None or name == RECORDED:
        return None
    configured = config.models.get(name)
    if configured:
        target = SwapTarget(name, configured.upstream, configured.name, configured.max_output)
    else:
        target = _parse_target(name, config, option)

    if target.upstream not in config.upstreams:
        suggestion = suggest_name(target.upstream, config.upstreams, "upstreams")
        raise PlayheadError(
            f"{option} {name}: '{target.upstream}' is no upstream. {suggestion} --upstream NAME=URL adds one."
        )
    return target


def _parse_target(name: str, config: Config, option: str) -> SwapTarget:
    upstream, _, model = name.partition("/")
    if model:
        return SwapTarget(name, upstream, model)
    message = f"{option} takes UPSTREAM/MODEL, as in openai/{name}, a name under [models], or `{RECORDED}`."
    if config.models:
        message += f" {suggest_name(name, config.models, 'names')}"
    raise PlayheadError(message)


def recorded_target(
    exchange: Exchange, requested_model: str | None, config: Config, upstream: str | None = None
) -> SwapTarget:
    """Return the model that answered a recorded call. `upstream` is its upstream's name now, if that has changed."""
    recorded_upstream, model = final_destination(exchange, requested_model)
    upstream = upstream or recorded_upstream
    check_same_host(exchange, upstream, config)
    api = exchange.attempts[-1].api if exchange.attempts else None
    return SwapTarget(f"{upstream}/{model}", upstream, model or "", is_recorded=True, api=api)


def check_same_host(exchange: Exchange, name: str, config: Config) -> None:
    """Raise `PlayheadError` if a recorded call would now go nowhere, or to a default host that it did not go to.

    A prompt that was recorded on a local model must not go to a provider just because a variable is no longer set.
    """
    recorded_host = _host_of(exchange.sent_to or exchange.url)
    upstream = config.upstreams.get(name)
    if upstream is None:
        problem = f"as the upstream '{name}'"
    elif upstream.url == BEDROCK_IN_ANY_REGION and bedrock_region(exchange.sent_to or exchange.url):
        return
    elif upstream.url == BUILT_IN_UPSTREAMS.get(name) and _host_of(upstream.url) != recorded_host:
        problem = f"and live calls would go to {_host_of(upstream.url)}"
    else:
        return
    raise PlayheadError(
        f"the run was recorded on {recorded_host[:200]}, {problem}. A URL is never taken from a recording: "
        f"say where they go with --upstream {name}=URL, or name a model with --model."
    )


def _host_of(url: str) -> str:
    try:
        return urlsplit(without_userinfo(url)).netloc
    except ValueError:
        return ""


def choose_api(target: SwapTarget, callers_api: Api, callers_upstream: str, config: Config) -> Api:
    """Return the API in which to call the target.

    Use the caller's API, unless the target is known not to support it.
    """
    if target.is_recorded and (target.api or get_provider(callers_api).is_callable):
        return target.api or callers_api
    return translation.choose_api(target.upstream, config.upstreams[target.upstream], callers_api, callers_upstream)


def default_key_variables(name: str) -> tuple[str, ...]:
    """Return the variables that may hold the key of an upstream with no `api_key_env`."""
    if name in SDKS:
        return SDKS[name].keys
    if name in BUILT_IN_UPSTREAMS:
        return (f"{name.upper()}_API_KEY",)
    return ()


def key_variable(name: str, config: Config) -> str | None:
    """Return the variable that a user should set to give this upstream a key."""
    return config.upstreams[name].api_key_env or next(iter(default_key_variables(name)), None)


def settings_with_default_keys(config: Config, environment: Mapping[str, str]) -> Settings:
    """Return live settings in which each built-in upstream also has the key from its usual variable."""
    settings = Settings.live(config, environment)
    keys = dict(settings.keys)
    for name, upstream in config.upstreams.items():
        if upstream.api_key_env:
            continue
        for variable in default_key_variables(name):
            key = environment.get(variable, "").strip()
            if key and fits_in_header(key):
                keys.setdefault(name, key)
    return dataclasses.replace(settings, keys=keys)
