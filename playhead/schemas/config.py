"""The settings of playhead.toml. Reading the file is `config_file`'s job."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

BUILT_IN_UPSTREAMS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "deepseek": "https://api.deepseek.com",
    "dashscope": "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}
LARGEST_BODY_MB = 1024

Dollars = Annotated[float, Meta(ge=0, le=1e9)]


class Price(Struct, frozen=True, omit_defaults=True):
    """US dollars per million tokens. Cache reads and writes cost the same as other input unless given."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None
    cache_write: Dollars | None = None


class Upstream(Struct, frozen=True):
    url: str
    stream_usage: bool = False


class ProxySettings(Struct, frozen=True):
    max_body_mb: Annotated[int, Meta(ge=1, le=LARGEST_BODY_MB)] = 128

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * 2**20


class StoreSettings(Struct, frozen=True):
    url: str | None = None


class Config(Struct, frozen=True):
    store: StoreSettings = StoreSettings()
    proxy: ProxySettings = ProxySettings()
    upstreams: dict[str, Upstream] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)


def upstream_name_problem(name: str) -> str | None:
    if name == "r" or name.startswith("_"):
        return "'r' and names that start with '_' are reserved"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        return "a name has only letters, digits, '.', '_' and '-'"
    return None


def without_userinfo(url: str) -> str:
    return re.sub(r"^(\w+://)[^/]*@", r"\1", url) if "@" in url else url


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and not re.search(r"\s", url)
