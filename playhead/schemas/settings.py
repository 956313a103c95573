"""The settings of playhead.toml. Reading the file is `config_file`'s job.

Users' regular expressions that run on traffic. RE2 takes linear time, so that none can hold up the recorder.

The settings that steer live traffic: models, routes, limits and the handoff to a person.
"""

import functools
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from playhead.schemas.apis import Api
from playhead.schemas.jsontext import encodable

FINGERPRINT_LENGTH = 16

Ability = Literal["tools", "images", "json"]
AttentionKind = Literal["limit", "repeated_error", "handoff"]
Count = Annotated[int, Meta(ge=1, le=10**12)]
Seconds = Annotated[float, Meta(gt=0, le=10**8)]
_Pause = Annotated[float, Meta(ge=0, le=86_400)]
Word = Annotated[str, Meta(min_length=1, max_length=200)]
_OneOrMore = Word | Annotated[tuple[Word, ...], Meta(min_length=1)]


def each(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


class Model(Struct, frozen=True, omit_defaults=True):
    upstream: Word
    name: Word
    context: Count | None = None
    max_output: Count | None = None
    can: tuple[Ability, ...] | None = None
    tags: dict[str, _OneOrMore] = field(default_factory=dict)


class When(Struct, frozen=True, omit_defaults=True):
    model: _OneOrMore | None = None
    upstream: _OneOrMore | None = None
    module: _OneOrMore | None = None
    api: Api | None = None
    key: _OneOrMore | None = None
    tags: dict[str, _OneOrMore] = field(default_factory=dict)


class Route(Struct, frozen=True, omit_defaults=True, kw_only=True):
    name: Word
    when: When = When()
    require: dict[str, _OneOrMore] = field(default_factory=dict)
    candidates: Annotated[tuple[Word, ...], Meta(min_length=1, max_length=50)]
    pick: Literal["first", "cheapest", "fastest", "weighted"] = "first"
    weights: dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = field(default_factory=dict)
    sticky: Word | None = None
    retries: Annotated[int, Meta(ge=0, le=20)] = 2
    backoff_seconds: _Pause = 0.5
    timeout_seconds: Seconds | None = None
    deadline_seconds: Seconds = 1800
    rest_seconds: _Pause = 30


def unmet_tags(model: Model, route: Route) -> list[str]:
    """Those of the route's `require` for which the model has none of the wanted values."""
    return [tag for tag, wanted in route.require.items() if set(each(wanted)).isdisjoint(each(model.tags.get(tag)))]


def meets(model: Model, route: Route) -> bool:
    return not unmet_tags(model, route)


class Limits(Struct, frozen=True, omit_defaults=True):
    run_steps: Count | None = None
    run_tokens: Count | None = None
    run_cost_usd: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    run_seconds: Seconds | None = None

    @property
    def counts_usage(self) -> bool:
        return bool(self.run_tokens or self.run_cost_usd)


class HandoffSettings(Struct, frozen=True):
    webhook: str | None = None
    webhook_env: Word | None = None
    body: str | dict[str, Any] | None = None
    on: tuple[AttentionKind, ...] = get_args(AttentionKind)
    dashboard_url: str | None = None


@functools.lru_cache(256)
def compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(encodable(pattern).encode(), options)
    except re2.error as error:
        said = error.args[0]
        raise ValueError(said.decode("utf-8", "replace") if isinstance(said, bytes) else said) from None


def matches(pattern: str, text: str) -> bool:
    return compiled(pattern).search(encodable(text).encode()) is not None


def pattern_problem(pattern: str) -> str | None:
    """An empty pattern is none, and has no problem."""
    try:
        matches_all = bool(pattern) and matches(pattern, "") and matches(pattern, "x")
    except ValueError as error:
        return f"is not a regular expression of RE2, which has no look-around or back-references: {error}"
    return "matches every result, even an empty one" if matches_all else None


BUILT_IN_UPSTREAMS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "deepseek": "https://api.deepseek.com",
    "dashscope": "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}
LARGEST_BODY_MB = 1024
_SPOKEN_AT: dict[str, tuple[Api, ...]] = {
    BUILT_IN_UPSTREAMS["openai"]: ("openai-chat", "openai-responses", "openai-embeddings"),
    BUILT_IN_UPSTREAMS["anthropic"]: ("anthropic",),
    BUILT_IN_UPSTREAMS["gemini"]: ("gemini",),
}

Dollars = Annotated[float, Meta(ge=0, le=1e9)]
_Demotable = Literal[
    "history_dropped",
    "loop",
    "repeated_error",
    "repeated_side_effect",
    "truncated",
    "refusal",
    "failed_reply",
    "tool_error",
    "bad_arguments",
    "unknown_tool",
    "gate_failed",
]
Preset = Literal["email", "card", "keys"]
_Threshold = Annotated[int, Meta(ge=1, le=10**9)]


class Price(Struct, frozen=True, omit_defaults=True):
    """US dollars per million tokens. Cache reads and writes cost the same as other input unless given."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None
    cache_write: Dollars | None = None
    search: Dollars | None = None  # for each one, and not for a million


class Upstream(Struct, frozen=True):
    url: str
    stream_usage: bool = False
    api: Api | tuple[Api, ...] | None = None
    api_key_env: Word | None = None
    api_key_header: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")] | None = None
    max_concurrent: _Threshold | None = None
    max_queue: Annotated[int, Meta(ge=0, le=10**6)] = 100
    queue_seconds: Seconds = 60

    @property
    def speaks(self) -> tuple[Api, ...]:
        """Empty if it is taken to speak whatever a caller does."""
        return (self.api,) if isinstance(self.api, str) else self.api or _SPOKEN_AT.get(self.url.rstrip("/"), ())


class ProxySettings(Struct, frozen=True):
    max_body_mb: Annotated[int, Meta(ge=1, le=LARGEST_BODY_MB)] = 128
    max_connections: Annotated[int, Meta(ge=1, le=10**6)] = 4096
    grace_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 20

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * 2**20


class JournalSettings(Struct, frozen=True):
    max_mb: _Threshold = 10_240

    @property
    def max_bytes(self) -> int:
        return self.max_mb * 2**20


class StoreSettings(Struct, frozen=True):
    url: str | None = None
    password: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    cluster: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.{}-]+\Z")] | None = None
    keep_days: Annotated[int, Meta(ge=1, le=15_000)] | None = None


class RedactSettings(Struct, frozen=True):
    patterns: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    presets: tuple[Preset, ...] = ()
    keys: bool = True  # whether the preset `keys` holds without being listed

    @property
    def presets_in_force(self) -> tuple[Preset, ...]:
        if self.keys and "keys" not in self.presets:
            return (*self.presets, "keys")
        return self.presets


class ToolSettings(Struct, frozen=True, omit_defaults=True):
    side_effects: bool | None = None
    error_pattern: str | None = None
    answer: bool | None = None


class FindingSettings(Struct, frozen=True, omit_defaults=True):
    loop_count: Annotated[int, Meta(ge=2, le=50)] | None = None
    system_tokens: _Threshold | None = None
    tool_count: _Threshold | None = None
    tool_tokens: _Threshold | None = None
    advice: tuple[_Demotable, ...] | None = None


_Settings = TypeVar("_Settings", ToolSettings, FindingSettings)


def _over(top: _Settings, base: _Settings) -> _Settings:
    return replace(base, **{name: value for name, value in asdict(top).items() if value is not None})


class Rules(Struct, frozen=True, omit_defaults=True):
    """The settings that findings depend on. None is "not set", so that one set of rules can be laid over another."""

    findings: FindingSettings = FindingSettings()
    tools: dict[str, ToolSettings] = field(default_factory=dict)

    def over(self, base: "Rules") -> "Rules":
        if self == base:
            return self
        tools = {name: _over(settings, base.tool(name)) for name, settings in self.tools.items()}
        return Rules(_over(self.findings, base.findings), base.tools | tools)

    def tool(self, name: str | None) -> ToolSettings:
        return self.tools.get(name or "") or ToolSettings()


class Config(Struct, frozen=True):
    store: StoreSettings = StoreSettings()
    proxy: ProxySettings = ProxySettings()
    journal: JournalSettings = JournalSettings()
    upstreams: dict[str, Upstream] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    findings: FindingSettings = FindingSettings()
    tools: dict[str, ToolSettings] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)
    routes: tuple[Route, ...] = ()
    limits: Limits = Limits()
    handoff: HandoffSettings = HandoffSettings()
    redact: RedactSettings = RedactSettings()

    @property
    def rules(self) -> Rules | None:
        rules = Rules(self.findings, self.tools)
        return None if rules == Rules() else rules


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
