"""Points a command's SDKs at a proxy, by changing the base URLs in the command's environment."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BEDROCK, BUILT_IN_UPSTREAMS, Config
from playhead.schemas.urls import is_http_url
from playhead.wire.providers.registry import complete_url, offers_makers_apis

_TOKEN_PLACEHOLDER = "no-token-in-a-replay"
_MIN_TOKEN_LENGTH = 16  # A shorter text could be part of any value by chance.


class Sdk(NamedTuple):
    """The environment variables that one provider's SDK reads."""

    urls: tuple[str, ...]
    """The variables for the base URL: first the SDK's own, then LangChain's."""
    keys: tuple[str, ...]
    other_urls: tuple[str, ...] = ()
    """The variables of the provider's other clients. A URL in one of them does not apply to the SDK itself."""


SDKS = {
    "openai": Sdk(("OPENAI_BASE_URL", "OPENAI_API_BASE"), ("OPENAI_API_KEY",)),
    "anthropic": Sdk(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
    "gemini": Sdk(("GOOGLE_GEMINI_BASE_URL",), ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
    BEDROCK: Sdk(("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",), ("AWS_BEARER_TOKEN_BEDROCK",), ("ANTHROPIC_BEDROCK_BASE_URL",)),
    "ollama": Sdk(("OLLAMA_HOST",), ()),
}
"""The SDKs that Playhead redirects to its proxy by default, by the name of their upstream."""

SDK_URL_VARIABLES = {variable: name for name, sdk in SDKS.items() for variable in (*sdk.urls, *sdk.other_urls)}
"""The upstream that each of their base URL variables is for."""

VIA_PREFIX = "via-"
"""The name prefix for an upstream whose URL came from any other variable."""

KEY_VARIABLE = re.compile(r"[A-Z0-9_]+_API_KEY|ANTHROPIC_AUTH_TOKEN|AZURE_OPENAI_AD_TOKEN")


@dataclass(frozen=True)
class Redirection:
    """Which variables are pointed at the proxy, and where they led before."""

    upstream_names: dict[str, str]
    """The upstream that each variable is to lead to."""
    upstream_urls: dict[str, str]
    """For each upstream whose variable was set, the URL that it held."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], via: Iterable[str] = ()) -> Self:
        """Redirect the SDKs' variables, and the further variables in `via`."""
        names: dict[str, str] = {}
        urls: dict[str, str] = {}
        for variable, sdk_upstream in SDK_URL_VARIABLES.items():
            # If only one of an SDK's two variables is set, both lead there: libraries read whichever they find first.
            names[variable] = sdk_upstream
            url = _read_url(environment, variable)
            if not url:
                continue
            usual_url = urls.get(sdk_upstream, url)
            if variable in SDKS[sdk_upstream].other_urls:
                usual_url = urls.get(sdk_upstream, "")
            if usual_url != url:
                names[variable] = _upstream_name_for(variable)
            urls[names[variable]] = url

        for variable in via:
            if variable in names:
                continue
            url = _read_url(environment, variable)
            if not url:
                raise PlayheadError(f"{variable} is not set, so its service cannot be recorded. Set it to the URL.")
            names[variable] = _upstream_name_for(variable)
            urls[names[variable]] = url
        return cls(names, urls)

    def avoid_repurposed_upstreams(self, config: Config) -> Self:
        """Give a variable an upstream of its own if the settings use its usual one for another API.

        For example, `ollama` may name Ollama's `/v1`, under which Ollama's own client finds nothing.
        """
        names = dict(self.upstream_names)
        urls = dict(self.upstream_urls)
        for variable, name in self.upstream_names.items():
            if not offers_makers_apis(name, config.upstreams[name].url):
                names[variable] = _upstream_name_for(variable)
                urls[names[variable]] = urls.pop(name, BUILT_IN_UPSTREAMS[name])
        return type(self)(names, urls)

    @property
    def paths(self) -> dict[str, str]:
        """The path on the proxy that each variable is pointed at."""
        paths = dict(self.upstream_names)
        for variable, name in self.upstream_names.items():
            if variable not in SDK_URL_VARIABLES:
                paths[variable] = name + url_ending(self.upstream_urls[name])
        return paths

    @property
    def custom_paths(self) -> dict[str, str]:
        """The paths that a tape must remember, since a replay would not point those variables by itself."""
        return {variable: path for variable, path in self.paths.items() if path not in SDKS}


def url_in(variables: Mapping[str, str], variable: str) -> str:
    """Return a variable's value as its SDK reads it, which may add a scheme or a port. It is empty if not set."""
    return complete_url(SDK_URL_VARIABLES.get(variable, ""), variables.get(variable, "").strip())


def url_ending(url: str) -> str:
    """Return the trailing `/` and `?` that the redirected URL must keep, since an agent appends text to the URL."""
    address, question_mark, _ = url.partition("?")
    if address.endswith("/"):
        return f"/{question_mark}"
    return question_mark


def upstream_in_path(path: str) -> str:
    """Return the name of the upstream that a path on the proxy starts with."""
    return re.split(r"[/?]", path, maxsplit=1)[0]


def find_dotenv_urls(
    dotenv: Mapping[str, str], environment: Mapping[str, str], via: Iterable[str], overridden: Collection[str]
) -> dict[str, str]:
    """Return the base URLs that loading a `.env` file would add to the environment, by variable.

    `overridden` are the upstreams whose URL a flag has given.
    """
    unset = {variable: url_in(dotenv, variable) for variable in dotenv if not environment.get(variable)}
    added = {variable: url for variable, url in unset.items() if is_http_url(url)}
    urls = {variable: added[variable] for variable in via if variable in added}
    for variable, name in SDK_URL_VARIABLES.items():
        if variable not in added or name in overridden:
            continue
        if added[variable].rstrip("/") not in _current_urls(name, environment):
            urls[variable] = added[variable]
    return urls


def _current_urls(name: str, environment: Mapping[str, str]) -> set[str]:
    """Return the URLs that an SDK would use without a `.env` file."""
    exported = {environment[variable].rstrip("/") for variable in SDKS[name].urls if environment.get(variable)}
    return exported or {BUILT_IN_UPSTREAMS[name].rstrip("/")}


def key_variable_names(variables: Mapping[str, str]) -> list[str]:
    """Return the names of the API keys that are set."""
    return sorted(name for name, value in variables.items() if value and KEY_VARIABLE.fullmatch(name))


def point_at_proxy(
    proxy_url: str, paths: Mapping[str, str], environment: Mapping[str, str], is_replay: bool = False
) -> dict[str, str]:
    """Return the environment with each variable in `paths` pointed at its path on the proxy."""
    pointed = dict(environment)
    for variable, path in paths.items():
        pointed[variable] = f"{proxy_url}/{path}"
    pointed["PLAYHEAD_URL"] = proxy_url
    if is_replay:
        pointed["PLAYHEAD_REPLAY"] = proxy_url

    if any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        # Without this, the SDK would ask the company's HTTP proxy for 127.0.0.1.
        no_proxy = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
        if no_proxy != "*":
            no_proxy = f"{no_proxy},127.0.0.1".lstrip(",")
        pointed["no_proxy"] = no_proxy
        pointed["NO_PROXY"] = no_proxy
    return pointed


def without_server_access(environment: Mapping[str, str], is_offline: bool) -> dict[str, str]:
    """Return the environment for a replayed agent, which must not get the token for `PLAYHEAD_SERVER`.

    The token gets a placeholder, since an agent may insist on the variable. Offline, so do its copies in other
    variables, such as an SDK's key. A live agent needs those for its calls.
    """
    result = dict(environment)
    server = result.pop("PLAYHEAD_SERVER", "").strip()
    token = result.get("PLAYHEAD_TOKEN", "").strip()
    if not (server and token):
        return result
    if is_offline and len(token) >= _MIN_TOKEN_LENGTH:
        result = {name: value.replace(token, _TOKEN_PLACEHOLDER) for name, value in result.items()}
    return result | {"PLAYHEAD_TOKEN": _TOKEN_PLACEHOLDER}


def _read_url(environment: Mapping[str, str], variable: str) -> str:
    url = url_in(environment, variable)
    if url and not is_http_url(url):
        raise PlayheadError(f"{variable} does not hold a URL. Set it like http://127.0.0.1:8080/v1, or unset it.")
    return url


def _upstream_name_for(variable: str) -> str:
    return VIA_PREFIX + re.sub(r"[^a-z0-9]+", "-", variable.lower()).strip("-")
