"""The upstreams that a page may send a replay to."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from playhead.replay.live.models import key_variable, with_usual_keys
from playhead.schemas.config import BUILT_IN_UPSTREAMS, Config


class UpstreamOption(Struct, frozen=True):
    upstream: str
    is_ready: bool
    has_key: bool
    models: list[str]  # names for a replay's `model`; any other is UPSTREAM/MODEL
    advice: str | None  # how to give it a key


def offers_of(
    config: Config, environment: Mapping[str, str], served: Mapping[str, Sequence[str]]
) -> list[UpstreamOption]:
    """`served` has the models that each upstream has answered with. One that seems to serve none is left out."""
    return list(_offers(config, with_usual_keys(config, environment).keys, served))


def _offers(config: Config, keys: Mapping[str, str], served: Mapping[str, Sequence[str]]) -> Iterator[UpstreamOption]:
    for name, upstream in config.upstreams.items():
        models = [f"{name}/{model}" for model in served.get(name, ())]
        models += [label for label, model in config.models.items() if model.upstream == name]
        is_a_provider = upstream.url == BUILT_IN_UPSTREAMS.get(name)
        if not (models or upstream.speaks or is_a_provider or (name in keys and name in BUILT_IN_UPSTREAMS)):
            continue
        # A server that the user has set up, and named no key for, may need none.
        is_open = not (upstream.api_key_env or is_a_provider)
        variable = key_variable(name, config)
        advice = f"set {variable}" if variable else f"name a variable with api_key_env under [upstreams.{name}]"
        yield UpstreamOption(name, name in keys or is_open, name in keys, models, None if name in keys else advice)
