"""The variables of this shell that would lead an agent's calls around the proxy."""

from collections.abc import Callable, Iterator, Mapping
from urllib.parse import urlsplit

from playhead.cli.checkup.check import Check
from playhead.cli.checkup.network import origin_of
from playhead.proxy.dotenv_file import Dotenv
from playhead.proxy.guard import is_loopback
from playhead.proxy.variables import SDKS
from playhead.schemas.config import is_http_url

_DETOURS = {
    "CLAUDE_CODE_USE_BEDROCK": "Claude Code then ignores ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_USE_VERTEX": "Claude Code then ignores ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_USE_FOUNDRY": "Claude Code then ignores ANTHROPIC_BASE_URL",
    "GOOGLE_GENAI_USE_VERTEXAI": "google-genai then ignores GOOGLE_GEMINI_BASE_URL",
    "GOOGLE_GENAI_USE_ENTERPRISE": "google-genai then ignores GOOGLE_GEMINI_BASE_URL",
}


def check_variables(environment: Mapping[str, str], dotenv: Dotenv, port: int) -> Iterator[Check]:
    """`port` is the proxy's on this machine. PLAYHEAD_URL may name one elsewhere."""

    def is_ours(url: str) -> bool:
        if not is_http_url(url := url.strip()):
            return False
        parts, named = urlsplit(url), environment.get("PLAYHEAD_URL", "").strip()
        return (is_loopback(parts.netloc) and parts.port == port) or (
            is_http_url(named) and origin_of(url) == origin_of(named)
        )

    found = [
        *(check for name in SDKS for check in _of_sdk(name, environment, dotenv, is_ours, port)),
        *_of_others(environment, is_ours),
    ]
    yield from found or [Check("variables", "ok", "none leads around the proxy")]


def _of_sdk(
    name: str, environment: Mapping[str, str], dotenv: Dotenv, is_ours: Callable[[str], bool], port: int
) -> Iterator[Check]:
    (own, *langchains), keys = SDKS[name]
    way = f"Set it to http://127.0.0.1:{port}/{name}, or use `playhead run`."
    is_pointed = is_ours(url := environment.get(own, ""))
    if is_pointed and urlsplit(url.strip()).path.strip("/") in ("", "v1"):
        yield _warning(f"{own} leads to the proxy, but names no upstream. End it with /{name}.")
    elif is_pointed:
        yield Check("variables", "ok", f"{own} leads to the proxy")
    elif url:
        yield _warning(f"{own} leads to {_place(url)}, and not to the proxy. {way}")
    elif any(environment.get(key) or dotenv.values.get(key) for key in keys):
        yield _warning(f"{own} is not set, so its SDK goes straight to the provider. {way}")
    for variable in langchains:
        if (url := environment.get(variable, "")) and not is_ours(url):
            yield _warning(f"{variable} leads to {_place(url)}, and beats {own} in LangChain. Unset it.")
    for variable in (own, *langchains):
        if (url := dotenv.values.get(variable, "")) and not is_ours(url):
            when = "if that is loaded with override=True" if is_pointed and variable == own else "once that is loaded"
            yield _warning(f"{variable} in {dotenv.path} leads to {_place(url)}, {when}.")


def _of_others(environment: Mapping[str, str], is_ours: Callable[[str], bool]) -> Iterator[Check]:
    for variable, effect in _DETOURS.items():
        if environment.get(variable, "").strip().lower() not in ("", "0", "false"):
            yield _warning(f"{variable} is set, and {effect}.")
    if (url := environment.get("AZURE_OPENAI_ENDPOINT")) and not is_ours(url):
        yield _warning(f"AZURE_OPENAI_ENDPOINT leads to {_place(url)}. Use `playhead run --via AZURE_OPENAI_ENDPOINT`.")
    direct = (environment.get("no_proxy") or environment.get("NO_PROXY") or "").replace(" ", "").split(",")
    proxies = [name for name, value in environment.items() if value and name.lower() in ("http_proxy", "all_proxy")]
    if proxies and not {"*", "127.0.0.1"}.intersection(direct):
        yield _warning(f"{proxies[0]} is set, so an SDK asks that proxy for 127.0.0.1. Add 127.0.0.1 to NO_PROXY.")


def _place(url: str) -> str:
    return origin_of(url.strip()) if is_http_url(url.strip()) else "what is no URL"


def _warning(message: str) -> Check:
    return Check("variables", "warning", message)
