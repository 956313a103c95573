"""Points a command's SDKs at a private proxy, through its environment."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, is_http_url


class Sdk(NamedTuple):
    urls: tuple[str, ...]  # its own variable first, then LangChain's
    keys: tuple[str, ...]


SDKS = {
    "openai": Sdk(("OPENAI_BASE_URL", "OPENAI_API_BASE"), ("OPENAI_API_KEY",)),
    "anthropic": Sdk(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
    "gemini": Sdk(("GOOGLE_GEMINI_BASE_URL",), ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
}
VIA = "via-"  # starts the name of an upstream that came from any other variable
KEY_VARIABLE = re.compile(r"[A-Z0-9_]+_API_KEY|ANTHROPIC_AUTH_TOKEN|AZURE_OPENAI_AD_TOKEN")


@dataclass(frozen=True)
class Redirection:
    names: dict[str, str]  # the upstream's name for each variable
    urls: dict[str, str]  # by name, the URLs that those variables held

    @classmethod
    def of(cls, environment: Mapping[str, str], via: Iterable[str] = ()) -> Self:
        names: dict[str, str] = {}
        urls: dict[str, str] = {}
        for name, sdk in SDKS.items():
            for variable in sdk.urls:
                # With one of the two set, both lead there: many libraries read whichever they find first.
                url = _url_in(environment, variable)
                names[variable] = _name_for(variable) if url and urls.get(name, url) != url else name
                if url:
                    urls[names[variable]] = url
        for variable in via:
            if not (url := _url_in(environment, variable)):
                raise PlayheadError(f"--via {variable}: that variable is not set. Set it to the service's URL.")
            if variable not in names:
                names[variable] = _name_for(variable)
                urls[names[variable]] = url
        return cls(names, urls)

    @property
    def paths(self) -> dict[str, str]:
        """Where on the proxy each variable points. It ends as its URL did, since an agent adds to it as text."""
        ordinary = {variable for sdk in SDKS.values() for variable in sdk.urls}
        return {
            variable: name if variable in ordinary else name + ending_of(self.urls[name])
            for variable, name in self.names.items()
        }

    @property
    def unusual(self) -> dict[str, str]:
        """The variables that a replay could not point without being told."""
        return {variable: path for variable, path in self.paths.items() if path not in SDKS}


def ending_of(url: str) -> str:
    place, mark, _ = url.partition("?")
    return "/" * place.endswith("/") + mark


def upstream_in(path: str) -> str:
    return re.split(r"[/?]", path, maxsplit=1)[0]


def urls_in_dotenv(
    dotenv: Mapping[str, str], environment: Mapping[str, str], via: Iterable[str], moved: Collection[str]
) -> dict[str, str]:
    """By variable, the URLs that a .env file would add. `moved` are the upstreams that a flag names."""
    unset = {variable: url for variable, url in dotenv.items() if not environment.get(variable) and is_http_url(url)}
    urls = {variable: unset[variable] for variable in via if variable in unset}
    for name, sdk in SDKS.items():
        exported = [environment[variable] for variable in sdk.urls if environment.get(variable)]
        known = {url.rstrip("/") for url in exported or [BUILT_IN_UPSTREAMS[name]]}
        if name not in moved:
            urls |= {one: unset[one] for one in sdk.urls if one in unset and unset[one].rstrip("/") not in known}
    return urls


def keys_in(variables: Mapping[str, str]) -> list[str]:
    return sorted(name for name, value in variables.items() if value and KEY_VARIABLE.fullmatch(name))


def pointed_at(
    proxy_url: str, paths: Mapping[str, str], environment: Mapping[str, str], is_replay: bool = False
) -> dict[str, str]:
    pointed = dict(environment) | {variable: f"{proxy_url}/{path}" for variable, path in paths.items()}
    pointed |= {"PLAYHEAD_URL": proxy_url} | ({"PLAYHEAD_REPLAY": proxy_url} if is_replay else {})
    if any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        # Otherwise the SDK would ask the company's proxy for 127.0.0.1.
        direct = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
        pointed["no_proxy"] = pointed["NO_PROXY"] = direct if direct == "*" else f"{direct},127.0.0.1".lstrip(",")
    return pointed


def _url_in(environment: Mapping[str, str], variable: str) -> str | None:
    url = environment.get(variable, "").strip()
    if url and not is_http_url(url):
        raise PlayheadError(f"{variable} does not hold a URL. Set it like http://127.0.0.1:8080/v1, or unset it.")
    return url or None


def _name_for(variable: str) -> str:
    return VIA + re.sub(r"[^a-z0-9]+", "-", variable.lower()).strip("-")
