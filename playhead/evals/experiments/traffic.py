"""What a trial's model calls show: what they cost, whether the provider failed, and what the models were asked.

Comparing a variant's requests with the baseline's reveals a switch that does nothing, such as a mistyped variable.
"""

import enum
import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec import Struct, field

from playhead.analysis.digests import mask_timestamps, short_hash
from playhead.analysis.formatting import format_error, shorten
from playhead.analysis.statistics import Differences
from playhead.evals.experiments.metrics import round_float
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.exchange import ABORT_FAULTS, HALT_FAULTS, Exchange
from playhead.schemas.messages import Api
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.wire.errors import is_context_too_long
from playhead.wire.providers.registry import is_conversational
from playhead.wire.requests import PromptReader

# Values that a provider, a client or an agent generates anew for each call or run.
_GENERATED_VALUE = re.compile(
    r'"(?:id|\w{1,30}_id|user|conversation|signature|thought_?[sS]ignature|encrypted_content|prompt_cache_key)"'
    r': ?"[^"]*"'
    r"|(?<![0-9a-f])[0-9a-f]{16,64}(?![0-9a-f])|/tmp/[\w.-]+|\btmp\w{8}\b"
)
_NOTICEABLE_SIZE_CHANGE = 0.01  # as a share of the baseline's requests


class TrialUsage(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A summary of one trial's model calls. Progress files store it, so the field names must stay."""

    modules: dict[str, int] = field(default_factory=dict)
    """The number of successful calls from each module."""
    models: list[tuple[str, str]] = field(default_factory=list)
    """Each model's name in the request, and its name in the response."""
    setups: list[str] = field(default_factory=list)
    """A hash of each combination of module, prompt, tools and model."""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """For each successful call, a hash of its request and a hash of its response."""
    cut_calls: int = 0
    """The number of calls that never ended, and whose tokens are therefore unknown."""
    size: int = 0
    """The size of all successful requests, in bytes."""
    attempts: int = 0
    """The number of model calls, successful or not."""
    unused: list[str] = field(default_factory=list)
    """The variant's mocks and replacements that never applied, in words."""


def summarize_traffic(run: Run, recording: Recording, edits: str, unused: list[str]) -> TrialUsage:
    """Summarize a trial's model calls.

    Requests are recorded as the agent sent them, so `edits` is a fingerprint of what Playhead then changed in them.
    """
    steps = [step for step in run.steps if step.kind == "model"]
    summarizer = _TrafficSummarizer(edits)
    for step in steps:
        call = recording.call(step.id)
        if step.api and call and (step.mocked or not step.error):
            summarizer.add(step, step.api, *call)
    return TrialUsage(
        modules=dict(summarizer.modules),
        models=sorted(summarizer.models),
        setups=sorted(summarizer.setups),
        calls=sorted(summarizer.calls),
        cut_calls=sum(map(_was_cut_off, steps)),
        size=summarizer.size,
        attempts=len(steps),
        unused=unused,
    )


class _TrafficSummarizer:
    """Collects the fields of a `TrialUsage`, call by call."""

    def __init__(self, edits: str) -> None:
        self.modules = Counter[str]()
        self.models: set[tuple[str, str]] = set()
        self.setups: set[str] = set()
        self.calls: list[tuple[str, str]] = []
        self.size = 0
        self._edits = edits
        self._reader = PromptReader(is_bounded=False)
        self._names_by_prompt_version: dict[str | None, str] = {}
        self._hash_part = functools.cache(_hash_stable_text)  # each request repeats the history of the one before

    def add(self, step: Step, api: Api, exchange: Exchange, body: SplitBody) -> None:
        self.modules[step.module or self._unlabelled_module(step, api, exchange, body)] += 1
        model = _requested_model(step, exchange)
        if step.model and not step.mocked:
            self.models.add((model, step.model))

        destination = short_hash(exchange.sent_to or exchange.url, exchange.request.path, model, self._edits)
        self.setups.add(short_hash(step.module, step.version, destination))

        parts = (*body.gaps, *body.pieces)
        self.size += sum(map(len, parts))
        request_hash = short_hash(destination, *map(self._hash_part, parts))
        tool_calls = [[call.name, call.arguments] for call in step.tool_calls]
        self.calls.append((request_hash, short_hash(step.text, jsontext.canonical(tool_calls))))

    def _unlabelled_module(self, step: Step, api: Api, exchange: Exchange, body: SplitBody) -> str:
        if step.version not in self._names_by_prompt_version:
            self._names_by_prompt_version[step.version] = self._name_by_system_prompt(api, exchange, body)
        return self._names_by_prompt_version[step.version]

    def _name_by_system_prompt(self, api: Api, exchange: Exchange, body: SplitBody) -> str:
        if not is_conversational(api):
            return "(embeddings)"
        messages = self._reader.read(api, exchange.request, body).messages
        if not messages or messages[0].role != "system":
            return "(no system prompt)"
        return f"“{shorten(mask_timestamps(messages[0].text[:200]), 40)}”"


def _requested_model(step: Step, exchange: Exchange) -> str:
    """Return the model that the provider was asked for, which a route may have chosen."""
    if exchange.attempts and exchange.attempts[-1].model:
        return exchange.attempts[-1].model
    return step.requested_model or ""


def _hash_stable_text(part: bytes) -> str:
    """Hash a part of a request, without the times, ids and temporary paths that differ in every run."""
    text = mask_timestamps(part.decode("utf-8", "replace"))
    return short_hash(_GENERATED_VALUE.sub("", text))


def find_provider_error(run: Run) -> str | None:
    """Describe the error of the run's last model call, if that was the provider's fault.

    It is not the provider's fault if the agent disconnected, if Playhead stopped the run, or if the agent's context was
    too long.
    """
    last = next((step for step in reversed(run.steps) if step.kind == "model"), None)
    if last is None or last.error is None or last.mocked:
        return None
    if last.error.kind in (*ABORT_FAULTS, *HALT_FAULTS) or is_context_too_long(last.error):
        return None
    return format_error(last.status, last.error.message)


def total_tokens(run: Run) -> int | None:
    """Return a trial's input plus output tokens, or None if the provider did not report them.

    A call that was cut off adds whatever usage is known. Leaving out the whole trial could hide an expensive trial.
    """
    steps = _billed_steps(run)
    if any(step.usage.input_tokens is None and not _was_cut_off(step) for step in steps):
        return None
    return sum((step.usage.input_tokens or 0) + (step.usage.output_tokens or 0) for step in steps)


def total_cost(run: Run) -> float | None:
    """Return a trial's cost, or None if it is unknown. A call that was cut off adds whatever cost is known."""
    steps = _billed_steps(run)
    if any(step.cost_usd is None and not _was_cut_off(step) for step in steps):
        return None
    return round_float(sum(step.cost_usd or 0.0 for step in steps))


def _billed_steps(run: Run) -> list[Step]:
    return [step for step in run.steps if step.is_billed and not step.mocked]


def _was_cut_off(step: Step) -> bool:
    """Return whether a call broke off before its usage was reported, and not because the provider refused it."""
    if step.mocked or not step.error:
        return False
    return (step.status or 0) < 300 and step.usage.output_tokens is None


class RequestSimilarity(enum.Enum):
    """How a variant's requests compare with the baseline's."""

    EQUAL = enum.auto()
    """They are the same."""

    EQUAL_UNTIL_RESPONSES_DIFFER = enum.auto()
    """They are the same until a model answers one request in two ways, which makes all later requests differ."""

    SIMILAR = enum.auto()
    """They differ, but not in module, prompt, tools, model or size. Each run may just have some new text."""

    DIFFERENT = enum.auto()
    """The variant clearly changes the requests, or there are no requests to compare."""

    @property
    def is_equal(self) -> bool:
        return self in (RequestSimilarity.EQUAL, RequestSimilarity.EQUAL_UNTIL_RESPONSES_DIFFER)


def compare_requests(pairs: Sequence[tuple[TrialUsage, TrialUsage]]) -> RequestSimilarity:
    """Compare the requests of paired trials. Each pair has a baseline trial and a variant trial."""
    if not any(baseline.calls or variant.calls for baseline, variant in pairs):
        return RequestSimilarity.DIFFERENT
    unequal = [(baseline, variant) for baseline, variant in pairs if _requests(baseline) != _requests(variant)]
    if not unequal:
        return RequestSimilarity.EQUAL

    # Requests can differ with no switch at all, so only a systematic difference counts.
    baselines, variants = zip(*pairs, strict=True)
    if _all_setups(baselines) != _all_setups(variants) or _sizes_differ(pairs):
        return RequestSimilarity.DIFFERENT
    if all(_answered_one_request_differently(baseline, variant) for baseline, variant in unequal):
        return RequestSimilarity.EQUAL_UNTIL_RESPONSES_DIFFER
    return RequestSimilarity.SIMILAR


def _requests(usage: TrialUsage) -> list[str]:
    return [request for request, _ in usage.calls]


def _all_setups(usages: Iterable[TrialUsage]) -> set[str]:
    return set[str]().union(*(usage.setups for usage in usages))


def _sizes_differ(pairs: Sequence[tuple[TrialUsage, TrialUsage]]) -> bool:
    differences = Differences.from_values([variant.size - baseline.size for baseline, variant in pairs])
    low, high = differences.amount_interval(typical_amount=0)
    threshold = _NOTICEABLE_SIZE_CHANGE * fmean(baseline.size for baseline, _ in pairs)
    return low > threshold or high < -threshold


def _answered_one_request_differently(baseline: TrialUsage, variant: TrialUsage) -> bool:
    shared_requests = set(_requests(baseline)) & set(_requests(variant))
    unshared_calls = set(baseline.calls) ^ set(variant.calls)
    return any(request in shared_requests for request, _ in unshared_calls)
