"""The settings of `playhead.toml`, as types. `config/load.py` reads the file.

The settings reference is generated from the docstrings here, so write them for users. Experiments hash the `repr` of
`Limits` and `Price`, so those two must keep their class names and the names and order of their fields.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar, get_args

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from playhead.schemas.alerts import AlertSettings
from playhead.schemas.budgets import BudgetSettings
from playhead.schemas.messages import Api
from playhead.schemas.sign_on import SignOnSettings
from playhead.schemas.webhooks import WebhookSettings

FINGERPRINT_LENGTH = 16
MAX_BODY_MB = 1024

OLLAMA_PORT = 11434
BEDROCK = "bedrock"
BEDROCK_IN_ANY_REGION = "https://bedrock-runtime.region.amazonaws.com"
"""Stands for Bedrock's URL until a call is sent, because each call may have its own region."""
BUILT_IN_UPSTREAMS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
    BEDROCK: BEDROCK_IN_ANY_REGION,
    "ollama": f"http://127.0.0.1:{OLLAMA_PORT}",
    "deepseek": "https://api.deepseek.com",
    "dashscope": "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}
_APIS_BY_URL: dict[str, tuple[Api, ...]] = {
    BUILT_IN_UPSTREAMS["openai"]: ("openai-chat", "openai-responses", "openai-embeddings"),
    BUILT_IN_UPSTREAMS["anthropic"]: ("anthropic",),
    BUILT_IN_UPSTREAMS[BEDROCK]: ("bedrock",),
    BUILT_IN_UPSTREAMS["gemini"]: ("gemini", "gemini-interactions"),
}

Ability = Literal["tools", "images", "json"]
AttentionKind = Literal["limit", "repeated_error", "handoff"]
Preset = Literal["email", "card", "keys"]
ReadyJudge = Literal["task_completed", "instructions_followed", "claims_supported", "user_frustrated"]
_DemotableFinding = Literal[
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

Count = Annotated[int, Meta(ge=1, le=10**12)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]
Seconds = Annotated[float, Meta(gt=0, le=10**8)]
ShortText = Annotated[str, Meta(min_length=1, max_length=200)]
_OneOrMore = ShortText | Annotated[tuple[ShortText, ...], Meta(min_length=1)]
_Pause = Annotated[float, Meta(ge=0, le=86_400)]
_Threshold = Annotated[int, Meta(ge=1, le=10**9)]


class Upstream(Struct, frozen=True):
    """A server to which Playhead relays calls: a model provider, an MCP server or another HTTP service."""

    url: str
    """The base URL. A built-in upstream already has one. Its query goes with every call, and its userinfo is sent as
    Basic auth if the call has no `authorization` header."""
    stream_usage: bool = False
    """Adds `stream_options.include_usage` to Chat Completions streams that lack it, and hides the extra chunk from the
    client. The response is then not compressed. Playhead records the request as the client sent it, and the response
    with that chunk."""
    api: Api | tuple[Api, ...] | None = None
    """The API that this upstream accepts, or a list of them: `openai-chat`, `openai-responses`, `anthropic`, `gemini`,
    `gemini-interactions`, `bedrock`, `ollama`, `ollama-generate`, `ollama-embed` or `openai-embeddings`. A route sends
    it no other, and a translation uses the first. If unset, it accepts any, except that `openai`, `anthropic` and
    `gemini` at their own URLs accept only their own."""
    api_key_env: ShortText | None = None
    """The environment variable that holds this upstream's key, which replaces the caller's key on every call.
    `playhead run` also looks in `.env`."""
    api_key_header: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")] | None = None
    """The header that carries that key, such as `api-key` for Azure. If unset, Playhead uses the header that the caller
    used, or else the API's usual one."""
    max_concurrent: _Threshold | None = None
    """How many calls each proxy process may send here at once. Further calls wait in order of arrival. If unset, there
    is no cap."""
    max_queue: Annotated[int, Meta(ge=0, le=10**6)] = 100
    """How many calls may wait for `max_concurrent`. A call that finds the queue full goes to its route's next
    candidate, or else gets a 429."""
    queue_seconds: Seconds = 60
    """How long a call may wait in that queue before it is treated the same way."""
    aws_profile: ShortText | None = None
    """The AWS profile that signs each call to this Bedrock upstream, unless the call has an API key. `default` means
    whichever credentials boto3 would find. Everyone who may call the proxy then uses that identity. If unset, Playhead
    signs only for its own OS user, and a shared server signs nothing."""

    @property
    def apis(self) -> tuple[Api, ...]:
        """The APIs that this upstream accepts. Empty means that it accepts whichever one the caller uses."""
        if isinstance(self.api, str):
            return (self.api,)
        return self.api or _APIS_BY_URL.get(self.url.rstrip("/"), ())


class Price(Struct, frozen=True, omit_defaults=True):
    """What a model costs, in US dollars. It overrides the built-in price list."""

    input: Dollars
    """Dollars per million input tokens."""
    output: Dollars
    """Dollars per million output tokens."""
    cached: Dollars | None = None
    """Dollars per million tokens read from the prompt cache. If unset, the same as `input`."""
    cache_write: Dollars | None = None
    """Dollars per million tokens written to the prompt cache. If unset, the same as `input`."""
    search: Dollars | None = None
    """Dollars for each web or file search that the provider runs. If unset, the price list's fee applies."""


class ToolSettings(Struct, frozen=True, omit_defaults=True):
    """What Playhead should know about one of the agent's tools."""

    side_effects: bool | None = None
    """Whether the tool changes something. A second call with the same arguments is then a finding, and a replay that
    would run the tool again does not start. If unset, it is false, except that a replay treats a coding agent's shell
    and edit tools as true."""
    error_pattern: str | None = None
    """How this tool reports failure: an [RE2](https://github.com/google/re2/wiki/Syntax) regular expression that is
    searched for in its results. RE2 has no look-around. If unset, Playhead guesses which results are errors."""
    answer: bool | None = None
    """Whether a call to this tool is the model's final answer, so that no result is expected. If unset, Playhead goes
    by the tool's name."""


class FindingSettings(Struct, frozen=True, omit_defaults=True):
    """The thresholds for findings."""

    loop_count: Annotated[int, Meta(ge=2, le=50)] | None = None
    """How many repeats make a loop or a repeated error. If unset, 3."""
    system_tokens: _Threshold | None = None
    """A system prompt with more tokens than this is reported as heavy. If unset, 800."""
    tool_count: _Threshold | None = None
    """A request that offers more tools than this is reported as heavy. If unset, 15."""
    tool_tokens: _Threshold | None = None
    """Tool definitions with more tokens than this are reported as heavy. If unset, 2000."""
    advice: tuple[_DemotableFinding, ...] | None = None
    """The kinds of finding that count only as advice and do not change a run's status, such as `["history_dropped"]`.
    Provider errors, crashes, scores and unanswered calls cannot be listed."""


class Rules(Struct, frozen=True, omit_defaults=True):
    """The settings that findings depend on. A value of None means "not set", so one set can override another."""

    findings: FindingSettings = FindingSettings()
    """The `[findings]` table."""
    tools: dict[str, ToolSettings] = field(default_factory=dict)
    """The `[tools]` table."""

    def tool(self, name: str | None) -> ToolSettings:
        """Return the settings of a tool, which are all unset if it has no table."""
        return self.tools.get(name or "") or ToolSettings()

    def with_defaults(self, defaults: "Rules") -> "Rules":
        """Return these rules, with each value that they leave unset taken from `defaults`."""
        if self == defaults:
            return self
        tools = {name: _fill_unset(settings, defaults.tool(name)) for name, settings in self.tools.items()}
        return Rules(_fill_unset(self.findings, defaults.findings), defaults.tools | tools)


_RuleTable = TypeVar("_RuleTable", ToolSettings, FindingSettings)


def _fill_unset(settings: _RuleTable, defaults: _RuleTable) -> _RuleTable:
    given = {name: value for name, value in asdict(settings).items() if value is not None}
    return replace(defaults, **given)


class Model(Struct, frozen=True, omit_defaults=True):
    """A model that a route can send calls to."""

    upstream: ShortText
    """The name of the upstream that serves it."""
    name: ShortText
    """The model's name at that upstream."""
    context: Count | None = None
    """Its context window in tokens. A route skips it for a request that would not fit. If unset, there is no limit."""
    max_output: Count | None = None
    """Its longest response in tokens. A route lowers a request's output limit to this. If unset, there is no limit."""
    can: tuple[Ability, ...] | None = None
    """What it supports: `tools` (tool calls), `images` (image input) and `json` (structured output). A route skips it
    for a request that needs something else. If unset, it supports all three."""
    tags: dict[str, _OneOrMore] = field(default_factory=dict)
    """Tags for a route's `require` to check, such as `{ region = "eu" }`. Each value is a word or a list of words."""


class When(Struct, frozen=True, omit_defaults=True):
    """The calls that a route takes. Every key that is set must match. For a list, one of its values must match."""

    model: _OneOrMore | None = None
    """A glob for the model that the request names, ignoring case."""
    upstream: _OneOrMore | None = None
    """A glob for the upstream's name in the caller's base URL."""
    module: _OneOrMore | None = None
    """A glob for the call's `module` label."""
    api: Api | None = None
    """The API that the caller uses, under the names that an upstream's `api` takes, such as `openai-chat`.
    A route takes embeddings only if it names their `api` or a `model`."""
    key: _OneOrMore | None = None
    """The fingerprint of the caller's key, never the key itself. It is the first 16 hexadecimal digits of the key's
    SHA-256, as `sha256sum` prints it for `printf %s "$KEY"`."""
    tags: dict[str, _OneOrMore] = field(default_factory=dict)
    """Globs for the call's tags. Tags from `playhead run --tag` count, and override the call's own."""


class Route(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Decides which model takes a call, retries what can succeed, and falls back to the next model."""

    name: ShortText
    """The route's name, which each step that it takes shows."""
    when: When = When()
    """Which calls the route takes. If unset, it takes every model call except embeddings."""
    require: dict[str, _OneOrMore] = field(default_factory=dict)
    """The tags that a candidate must have, such as `{ region = "eu" }`. For a list, one of its values is enough. This
    also holds for fallbacks, and for calls that a route cannot move, such as file uploads."""
    candidates: Annotated[tuple[ShortText, ...], Meta(min_length=1, max_length=50)]
    """The models to choose from, by their names under `[models]`."""
    translate: bool = False
    """Lets the route use a candidate whose upstream speaks another API than the caller. The request and the response
    are translated, and the step lists what was adapted. A candidate is skipped for a request that it would get only in
    part, such as one with a provider's built-in tool."""
    pick: Literal["first", "cheapest", "fastest", "weighted"] = "first"
    """The order in which candidates are tried. `first` is the order of `candidates`. `cheapest` goes by the price of
    this request plus 500 output tokens, and a model with no price goes last. `fastest` goes by the median time of a
    model's last nine responses within five minutes, timing a stream to its first content; a model that was not tried
    in that time goes first, and one that only failed goes last. `weighted` draws by `weights`."""
    weights: dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = field(default_factory=dict)
    """Each candidate's weight for `pick = "weighted"`. A candidate that is not listed has the weight 1."""
    sticky: ShortText | None = None
    """For `pick = "weighted"`, the name of a tag. All calls with the same value of that tag get the same draw. Without
    it, the draw is the same for calls with one run label, or else with one first message."""
    retries: Annotated[int, Meta(ge=0, le=20)] = 2
    """How many times to try a candidate again before moving to the next."""
    backoff_seconds: _Pause = 0.5
    """The wait before the first retry. It doubles each time, up to 8 seconds, and varies by a quarter."""
    timeout_seconds: Seconds | None = None
    """How long one attempt may take to produce content. Set it well below the client's own timeout. If unset, 600. A
    stream is held back until its first content for up to this long if it is set, and otherwise for 3 seconds."""
    deadline_seconds: Seconds = 1800
    """How long all attempts together may take to produce content."""
    rest_seconds: _Pause = 30
    """How long to avoid a target after it has failed three times in a row."""


def unmet_tags(model: Model, route: Route) -> list[str]:
    """List the tags in the route's `require` for which the model has none of the wanted values."""
    unmet = []
    for tag, wanted in route.require.items():
        model_values = set(as_tuple(model.tags.get(tag)))
        if model_values.isdisjoint(as_tuple(wanted)):
            unmet.append(tag)
    return unmet


def has_required_tags(model: Model, route: Route) -> bool:
    return not unmet_tags(model, route)


class Limits(Struct, frozen=True, omit_defaults=True):
    """Limits for each run. Once a run reaches one, its model calls get a 400. An unset limit does not apply."""

    run_steps: Count | None = None
    """The number of model calls. A route's attempts count as one call. Legacy completions, compactions and image
    generation count here, but not towards tokens or cost."""
    run_tokens: Count | None = None
    """Input and output tokens together. If a response reports none, Playhead estimates them and adds a finding."""
    run_cost_usd: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """The cost in US dollars. A model with no known price counts as free, and a finding says so."""
    run_seconds: Seconds | None = None
    """The run's duration. Reaching it also cancels the run's model calls in flight."""

    @property
    def counts_usage(self) -> bool:
        """Whether a limit depends on the tokens that responses report."""
        return bool(self.run_tokens or self.run_cost_usd)


class HandoffSettings(WebhookSettings, frozen=True):
    """The webhook that Playhead calls when a run needs a person."""

    on: tuple[AttentionKind, ...] = get_args(AttentionKind)
    """When to call the webhook. `limit`: the run reached a limit. `repeated_error`: it has a repeated error that it has
    not recovered from. `handoff`: the agent called `playhead.handoff`."""
    dashboard_url: str | None = None
    """The dashboard's public URL, with which the links of handoffs and of alerts start. Set it behind a reverse proxy.
    If unset, the local address of the dashboard of `playhead serve`."""


class RedactSettings(Struct, frozen=True):
    """What to replace with `[playhead:redacted]` before anything is written. The traffic itself is not changed."""

    patterns: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    """[RE2](https://github.com/google/re2/wiki/Syntax) regular expressions for text to remove."""
    presets: tuple[Preset, ...] = ()
    """Built-in patterns. `email` finds ASCII email addresses. `card` finds card numbers of the major networks, with or
    without spaces or dashes, if their check digit is right. `keys` is described under the next setting."""
    keys: bool = True
    """Whether the preset `keys` applies without being listed. Only the home's file may turn it off. It finds the keys
    of OpenAI, Anthropic, Google, AWS, Stripe, GitHub, GitLab, Slack, Telegram, Groq, xAI, Perplexity, Tavily, SendGrid,
    Hugging Face, npm and PyPI; JSON Web Tokens; PEM and PGP private keys; the tokens in common webhook URLs; a random
    value after `Bearer` or after a name such as `api_key` or `token`; and a password with digits and letters in a URL
    or in a line such as `DB_PASSWORD=…`."""

    @property
    def active_presets(self) -> tuple[Preset, ...]:
        if self.keys and "keys" not in self.presets:
            return (*self.presets, "keys")
        return self.presets


class ProxySettings(Struct, frozen=True):
    """The limits of the proxy process."""

    max_body_mb: Annotated[int, Meta(ge=1, le=MAX_BODY_MB)] = 128
    """The largest request, in megabytes. It is also the most that Playhead keeps of a response, and the most that it
    decompresses from either."""
    max_connections: Annotated[int, Meta(ge=1, le=10**6)] = 4096
    """How many connections may be open at once. A further one gets a 503."""
    grace_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 20
    """How long calls in flight may go on after a stop signal."""

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * 2**20


class JournalSettings(Struct, frozen=True):
    """The journal, where calls wait on disk until the recorder has stored them."""

    max_mb: _Threshold = 10_240
    """The journal's largest size, in megabytes. At this size, new calls are relayed but not recorded."""

    @property
    def max_bytes(self) -> int:
        return self.max_mb * 2**20


class StoreSettings(Struct, frozen=True):
    """The ClickHouse database that holds the runs."""

    url: str | None = None
    """The HTTP address of a ClickHouse server, with the user and the database, such as
    `http://user@clickhouse:8123/playhead`. If unset, Playhead uses an embedded ClickHouse in the home."""
    password: str | None = None
    """The user's password, which is better given as `PLAYHEAD_STORE_PASSWORD`. If unset, the one in `url`."""
    ca_file: str | None = None
    """The certificate authority that signed the server's certificate. If unset, the system's authorities."""
    cert_file: str | None = None
    """A client certificate. Without a password, Playhead logs in with it."""
    key_file: str | None = None
    """The private key of that certificate."""
    cluster: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.{}-]+\Z")] | None = None
    """Experimental: the ClickHouse cluster on which to create the tables."""
    keep_days: Annotated[int, Meta(ge=1, le=15_000)] | None = None
    """How many days to keep. Playhead drops a UTC day once all of it is older than this. If unset, nothing expires."""


class EvaluatorSettings(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """An evaluator, which scores runs. It has exactly one of `judge`, `python` and `command`."""

    judge: Annotated[str, Meta(min_length=1)] | None = None
    """A question for `model` about the run, worded so that yes is a pass. Or the name of a ready judge:
    `task_completed`, `instructions_followed`, `claims_supported` or `user_frustrated`."""
    model: ShortText | None = None
    """The judge's model, as `UPSTREAM/MODEL` or a name under `[models]`."""
    python: Annotated[str, Meta(min_length=1)] | None = None
    """A function, as `FILE.py:FUNCTION`. It gets the run, and returns a bool, a number or a `playhead.RunScore`. The
    path starts at the folder of the settings file."""
    pass_mark: Annotated[float, Meta(ge=-1e15, le=1e15)] | None = None
    """The lowest number from `python` that passes. If unset, a number is stored as a value with no verdict."""
    command: tuple[str, ...] = ()
    """A command, as a list of words. It gets the run's answers on stdin, and the whole run in the JSON file that
    `PLAYHEAD_RUN_FILE` names. It exits with 0 for a pass and with 1 for a failure."""
    cwd: str | None = None
    """The folder in which `python` or `command` runs. If unset, the folder of the settings file."""
    timeout_seconds: Seconds = 120
    """How long the function, the command or a judge's call may take. After that, there is no verdict."""
    tags: dict[str, str] = field(default_factory=dict)
    """The tags that a run must have to be evaluated, such as `{ flow = "support" }`."""
    sample: Annotated[float, Meta(ge=0, le=1)] = 1.0
    """The share of those runs to evaluate, from 0 to 1."""
    idle_seconds: _Pause = 120
    """How long a run must be quiet before `playhead serve` evaluates it."""
    day_budget_usd: Dollars | None = None
    """The most that a judge may spend in one UTC day, in US dollars. If unset, there is no limit."""


class Config(Struct, frozen=True):
    """All the settings of `playhead.toml`. Every table is optional."""

    store: StoreSettings = StoreSettings()
    """Where runs are stored. Playhead reads this table only from the home's file, so that one project cannot redirect
    or expire another's runs. A variable such as `PLAYHEAD_STORE_URL` overrides the key of the same name. A change takes
    a restart."""
    proxy: ProxySettings = ProxySettings()
    """The proxy's limits on bodies, connections and shutdown."""
    journal: JournalSettings = JournalSettings()
    """The limit on the journal's size."""
    upstreams: dict[str, Upstream] = field(default_factory=dict)
    """The servers to relay calls to, by name. `openai`, `anthropic`, `gemini`, `ollama`, `deepseek`, `dashscope` and
    `openrouter` are built in. The name `r` and names that start with `_` are reserved."""
    prices: dict[str, Price] = field(default_factory=dict)
    """Prices by model. Each name is a glob that ignores case. Playhead matches it against the model that the response
    names, and then against the one that was requested. An exact name wins, and then the first pattern. Prices are
    recorded with each call, so they travel with a tape, and a new price does not change a cost that is already
    known."""
    findings: FindingSettings = FindingSettings()
    """The thresholds for findings. They are recorded with each call. `playhead reindex` applies a change to stored
    runs."""
    tools: dict[str, ToolSettings] = field(default_factory=dict)
    """Settings for tools, by name. They are recorded with each call. `playhead reindex` applies a change to stored
    runs."""
    models: dict[str, Model] = field(default_factory=dict)
    """The models that routes can choose from, under names of your choice."""
    routes: tuple[Route, ...] = ()
    """The routes. The first one whose `when` matches takes a call. The home's routes that have a `require` come first,
    then the project's, then the home's others. So a project can lift a data boundary only on purpose: with a route of
    the same name, which replaces the home's, or with `routes = []`, which drops them all."""
    limits: Limits = Limits()
    """Limits that stop a run that has run away."""
    budgets: BudgetSettings = field(default_factory=BudgetSettings)
    """What projects and end users may spend through `playhead serve`, by day and by month."""
    handoff: HandoffSettings = HandoffSettings()
    """How to tell a person that a run needs attention."""
    alerts: tuple[AlertSettings, ...] = ()
    """The alerts that `playhead serve` watches. A project's alert replaces the home's of the same name."""
    redact: RedactSettings = RedactSettings()
    """What to remove from the record, besides credentials. A project's patterns and presets add to the home's."""
    evaluators: dict[str, EvaluatorSettings] = field(default_factory=dict)
    """The evaluators, by the name of the score that each writes. A project's evaluator replaces the home's of the same
    name."""
    sign_on: SignOnSettings | None = None
    """Single sign-on for the dashboard. Turning it on takes a restart, and changes to its groups apply at once."""

    @property
    def rules(self) -> Rules | None:
        """The settings that findings depend on, or None if none of them is set."""
        rules = Rules(self.findings, self.tools)
        if rules == Rules():
            return None
        return rules


def as_tuple(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Normalize a setting that may be unset, one value or a list."""
    if isinstance(value, str):
        return (value,)
    return tuple(value or ())


def upstream_name_problem(name: str) -> str | None:
    """Say why an upstream cannot have this name, or return None if it can."""
    if name == "r" or name.startswith("_"):
        return "'r' and names that start with '_' are reserved"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        return "a name may have only letters, digits, '.', '_' and '-'"
    return None
