"""The model that `--model` names, and the URLs and keys of live calls. None of those comes from a tape."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from playhead.analysis.reading.ways import destination
from playhead.proxy.settings import Settings
from playhead.proxy.variables import SDKS
from playhead.replay.plan import RECORDED
from playhead.schemas.apis import Api
from playhead.schemas.config import BUILT_IN_UPSTREAMS, Config, without_userinfo
from playhead.schemas.config_shape import nearest
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange

_BY_NAME: dict[str, tuple[Api, ...]] = {
    "openai": ("openai-chat", "openai-responses"),
    "anthropic": ("anthropic",),
    "gemini": ("gemini",),
}


class SwapTarget(NamedTuple):
    label: str
    upstream: str
    model: str
    max_output: int | None = None
    is_recorded: bool = False  # it made the history, so it takes its signatures


def target_named(name: str | None, config: Config) -> SwapTarget | None:
    """None for no model, and for the recorded ones."""
    if name in (None, RECORDED):
        return None
    if known := config.models.get(name):
        target = SwapTarget(name, known.upstream, known.name, known.max_output)
    else:
        upstream, _, model = name.partition("/")
        if not model:
            near = f" {nearest(name, config.models, 'names')}" * bool(config.models)
            raise PlayheadError(
                f"--model takes UPSTREAM/MODEL, as in openai/{name}, a name under [models], or `{RECORDED}`.{near}"
            )
        target = SwapTarget(name, upstream, model)
    if target.upstream not in config.upstreams:
        near = nearest(target.upstream, config.upstreams, "upstreams")
        raise PlayheadError(f"--model {name}: '{target.upstream}' is no upstream. {near} --upstream NAME=URL adds one.")
    return target


def recorded_target(exchange: Exchange, asked: str | None, config: Config, upstream: str | None = None) -> SwapTarget:
    """Where a call went in the end. `upstream` is the name that it has now, if that is another."""
    name, model = destination(exchange, asked)
    check_reachable(exchange, upstream or name, config)
    return SwapTarget(f"{upstream or name}/{model}", upstream or name, model or "", is_recorded=True)


def check_reachable(exchange: Exchange, name: str, config: Config) -> None:
    """A prompt that was recorded on a local model must not go to a provider because a variable is no longer set."""
    was, now = exchange.sent_to or exchange.url, config.upstreams.get(name)
    is_default = now and now.url == BUILT_IN_UPSTREAMS.get(name)
    if not now or (is_default and _host(was) != _host(now.url)):
        would = f", and live calls would go to {_host(now.url)}" if now else f", as the upstream '{name}'"
        raise PlayheadError(
            f"the run was recorded on {_host(was)[:200]}{would}. A URL is never taken from a recording: "
            f"say where they go with --upstream {name}=URL, or name a model with --model."
        )


def _host(url: str) -> str:
    try:
        return urlsplit(without_userinfo(url)).netloc
    except ValueError:
        return ""


def api_for(target: SwapTarget, spoken: Api, named: str, config: Config) -> Api:
    """`named` is the caller's upstream. One that was moved still speaks its maker's API to the callers of another."""
    upstream = config.upstreams[target.upstream]
    by_name = _BY_NAME.get(target.upstream, ())
    if target.upstream in BUILT_IN_UPSTREAMS and not by_name and upstream.url == BUILT_IN_UPSTREAMS[target.upstream]:
        by_name = ("openai-chat",)
    speaks = [api for api in upstream.speaks or by_name * (target.upstream != named) if api != "openai-embeddings"]
    return spoken if spoken in speaks or not speaks or target.is_recorded else speaks[0]


def key_variables(name: str) -> tuple[str, ...]:
    """Those that hold the key of an upstream with no api_key_env."""
    return SDKS[name].keys if name in SDKS else (f"{name.upper()}_API_KEY",) * (name in BUILT_IN_UPSTREAMS)


def key_variable(name: str, config: Config) -> str | None:
    """The one that a user should set to give this upstream a key."""
    return config.upstreams[name].api_key_env or next(iter(key_variables(name)), None)


def with_usual_keys(config: Config, environment: Mapping[str, str]) -> Settings:
    settings = Settings.live(config, environment)
    unnamed = (name for name, upstream in config.upstreams.items() if not upstream.api_key_env)
    given = ((name, environment.get(one, "").strip()) for name in unnamed for one in reversed(key_variables(name)))
    usual = {name: key for name, key in given if key and key.isascii() and key.isprintable()}
    return replace(settings, keys={**usual, **settings.keys})
