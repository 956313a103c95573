"""Points a command's SDKs at a private proxy, through its environment."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from playhead.schemas.config import is_http_url
from playhead.schemas.errors import PlayheadError

# The SDK's own variable first, then LangChain's.
_SDK_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL",),
}


@dataclass(frozen=True)
class Redirection:
    names: dict[str, str]  # the upstream's name for each variable
    urls: dict[str, str]  # by name, the URLs that those variables held

    @classmethod
    def of(cls, environment: Mapping[str, str], via: Iterable[str] = ()) -> Self:
        names: dict[str, str] = {}
        urls: dict[str, str] = {}
        for name, variables in _SDK_VARIABLES.items():
            for variable in variables:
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
    def unusual(self) -> dict[str, str]:
        """The variables that a replay could not point without being told."""
        return {variable: name for variable, name in self.names.items() if name not in _SDK_VARIABLES}


def pointed_at(proxy_url: str, names: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    pointed = dict(environment) | {variable: f"{proxy_url}/{name}" for variable, name in names.items()}
    pointed["PLAYHEAD_URL"] = proxy_url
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
    return "via-" + re.sub(r"[^a-z0-9]+", "-", variable.lower()).strip("-")
