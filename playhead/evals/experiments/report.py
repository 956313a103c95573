"""What an experiment found. Rates and differences are fractions, and None is unknown."""

from typing import ClassVar, Literal

from msgspec import Struct, field

from playhead.analysis.statistics import Interval
from playhead.schemas.events import EventData

Ending = Literal["finished", "crashed", "timed_out"]
Verdict = Literal["baseline", "keep", "remove", "harmful", "not_established", "not_measured"]
Doubt = Literal["unjudged", "provider", "no_success", "same_requests", "no_calls"]
CaveatKind = Literal[
    "unfinished",
    "changed",
    "same_requests",
    "similar_requests",
    "tier_loses",
    "tier_wins",
    "unjudged",
    "crashes",
    "provider",
    "no_calls",
    "unused_change",
    "near_misses",
    "unknown_usage",
    "few_tasks",
]


class Trial(Struct, frozen=True, kw_only=True):
    """One task on one variant, once."""

    task: str
    tier: str | None
    variant: str
    repeat: int
    seed: int
    run: str
    ending: Ending
    passed: bool | None  # None if success is not measured, or the check broke
    note: str
    provider_error: str | None = None  # what its last model call failed with, unless it passed
    seconds: float
    tokens: int | None
    cost_usd: float | None


class MetricDelta(Struct, frozen=True):
    """The variant's figure less the baseline's, on the tasks of which both are known."""

    difference: float
    interval: Interval | None
    baseline: float


class VariantMetrics(Struct, frozen=True, kw_only=True):
    """Of one variant, on all tasks or on one tier."""

    tasks: int
    trials: int
    successes: int | None
    crashed: int
    timed_out: int
    unjudged: int
    success_rate: float | None
    mean_seconds: float | None
    mean_tokens: float | None
    mean_cost_usd: float | None
    cost_per_success: float | None
    paired_tasks: int = 0
    delta_success: float | None = None
    interval: Interval | None = None
    delta_seconds: MetricDelta | None = None
    delta_tokens: MetricDelta | None = None
    delta_cost_usd: MetricDelta | None = None
    delta_cost_per_success: MetricDelta | None = None
    verdict: Verdict = "baseline"
    advice: str = "the baseline"
    doubt: Doubt | None = None  # why the interval does not decide the advice
    more_tasks: int | None = None


class ChangedTask(Struct, frozen=True, kw_only=True):
    """A task on which a variant and the baseline differ, with a pair of runs that shows it."""

    task: str
    tier: str | None
    title: str
    pairs: int
    baseline_successes: int
    successes: int
    baseline_run: str
    run: str
    url: str


class VariantReport(VariantMetrics, frozen=True, kw_only=True):
    changes: list[str]
    tiers: dict[str, VariantMetrics]
    calls_per_module: dict[str, float]  # in a trial, on average
    models: list[str]
    same_requests: bool
    helped: list[ChangedTask]
    hurt: list[ChangedTask]


class Caveat(Struct, frozen=True):
    kind: CaveatKind
    message: str
    variant: str | None = None
    tier: str | None = None


class ExperimentReport(EventData, frozen=True, kw_only=True, omit_defaults=False):
    KIND: ClassVar[str] = "experiment"

    id: str
    name: str
    description: str
    url: str
    complete: bool
    baseline: str
    measured_by: Literal["check", "expected"] | None
    tasks: int
    repeat: int
    planned: int  # trials
    trials: int
    resumed: int
    seed: int
    min_gain: float
    task_hash: str
    policy: str | None
    spent_usd: float | None
    warnings: list[Caveat]
    variants: dict[str, VariantReport]
    results: list[Trial] = field(default_factory=list)  # not stored, since each is a run

    @property
    def exit_status(self) -> int:
        return 0 if self.complete else 3
