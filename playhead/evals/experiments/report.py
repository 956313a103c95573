"""The report of `playhead experiment`. Rates and their differences are fractions, and None means unknown."""

from typing import ClassVar, Literal

from msgspec import Struct, field

from playhead.analysis.statistics import Interval
from playhead.replay.budget import TotalCost
from playhead.schemas.events import EventData

Measure = Literal["check", "expected", "evaluators"]
ProcessExit = Literal["finished", "crashed", "timed_out"]
Recommendation = Literal["baseline", "keep", "remove", "harmful", "not_established", "not_measured"]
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
    """One run of one task on one variant."""

    task: str
    """The task's id."""
    tier: str | None
    """The task's tier. Null if the tasks have none."""
    variant: str
    """The variant's name."""
    repeat: int
    """Which repeat of the task this is, counting from 1."""
    seed: int
    """The value of `PLAYHEAD_SEED`, which is the same for all variants of a task and repeat."""
    run: str
    """The id of the trial's run."""
    ending: ProcessExit
    """`finished` if the agent exited with 0, `crashed` if it exited with another code, or `timed_out`."""
    passed: bool | None
    """Whether the trial succeeded. A crash or a timeout is a failure. Null if success is not measured, or if the check
    gave no verdict."""
    note: str
    """The check's last line of output, how the answer differs from the expected one, or why the agent crashed."""
    provider_error: str | None = None
    """The provider's error on the last model call. Null if there was none, or if the trial passed anyway. A trial with
    such an error runs again when the experiment resumes."""
    seconds: float
    """The time from the start of the agent's process to its exit."""
    tokens: int | None
    """Input plus output tokens. Null if the provider did not report them."""
    cost_usd: float | None
    """The cost in US dollars. Null if a call has no token counts or no price."""


class MetricDelta(Struct, frozen=True):
    """How a variant's mean differs from the baseline's, over the tasks for which both are known."""

    difference: float
    """The variant's mean minus the baseline's."""
    interval: Interval | None
    """The 95% interval of the difference. For the cost per success, it is null if either side solved fewer than 5
    tasks."""
    baseline: float
    """The baseline's mean."""


class VariantMetrics(Struct, frozen=True, kw_only=True):
    """The figures of one variant, on all tasks or on one tier.

    Each task counts once: its repeats are averaged first. A mean is null unless it is known for 90% of the trials. The
    `delta_` fields are null for the baseline.
    """

    tasks: int
    """How many tasks have run."""
    trials: int
    """How many trials have run."""
    successes: int | None
    """How many trials passed. Null if success is not measured."""
    crashed: int
    """How many agents exited with a code other than 0."""
    timed_out: int
    """How many agents ran out of time."""
    unjudged: int
    """How many trials the check gave no verdict on."""
    success_rate: float | None
    """The share of the judged trials that passed. Null if none was judged."""
    mean_seconds: float | None
    """The mean time of a trial."""
    mean_tokens: float | None
    """The mean input plus output tokens of a trial."""
    mean_cost_usd: float | None
    """The mean cost of a trial, in US dollars."""
    cost_per_success: float | None
    """The mean cost of the judged trials, divided by their success rate. Null if none passed."""
    paired_tasks: int = 0
    """How many tasks have a result on both this variant and the baseline."""
    delta_success: float | None = None
    """The variant's success rate minus the baseline's, on the paired tasks."""
    interval: Interval | None = None
    """The 95% interval of `delta_success`."""
    delta_seconds: MetricDelta | None = None
    """The difference in the time of a trial."""
    delta_tokens: MetricDelta | None = None
    """The difference in the tokens of a trial."""
    delta_cost_usd: MetricDelta | None = None
    """The difference in the cost of a trial."""
    delta_cost_per_success: MetricDelta | None = None
    """The difference in the cost per success."""
    verdict: Recommendation = "baseline"
    """What to do with the part that the baseline has and this variant lacks. The first of these that fits applies:

    - `baseline`: this is the baseline.
    - `not_measured`: there is no `check` and no `expected` column.
    - `keep`: `interval` lies within `min_gain` of zero, and the variant costs more.
    - `harmful`: `interval` is above zero.
    - `remove`: `interval` stays above minus `min_gain`, and the variant does not cost more.
    - `keep`: `interval` is below zero.
    - `not_established`: anything else. A `doubt` also leads to this.

    A variant costs more if the whole interval of its cost is over 1% above the baseline's. If the cost is unknown,
    tokens take its place.
    """
    advice: str = "the baseline"
    """The verdict, a colon, and its reasons in words."""
    doubt: Doubt | None = None
    """Why the interval alone does not decide the verdict. Null if it does.

    - `provider`: the verdict would change without the pairs of trials that failed on a provider's error. The
      experiment then stays unfinished.
    - `unjudged`: judging the unjudged trials could change the verdict.
    - `same_requests`: no effect shows, and the variant sent the same requests as the baseline.
    - `no_calls`: no effect shows, and no model call came through Playhead.
    - `no_success`: no effect shows, and neither side solves more than `min_gain` of the tasks.
    """
    more_tasks: int | None = None
    """About how many more tasks would settle a verdict that is not established, if they turn out like these. That gives
    about an even chance, so take twice as many to be fairly sure. Null if there is a verdict or a doubt, or if 100,000
    tasks would not be enough.
    """

    @property
    def explanation(self) -> str:
        """The advice without the verdict at its start."""
        return self.advice.removeprefix(f"{self.verdict.replace('_', ' ')}: ")


class ChangedTask(Struct, frozen=True, kw_only=True):
    """A task on which a variant and the baseline differ, with a pair of runs that shows it."""

    task: str
    """The task's id."""
    tier: str | None
    """The task's tier. Null if the tasks have none."""
    title: str
    """The start of the task's text."""
    pairs: int
    """How many of the task's repeats were judged on both sides."""
    baseline_successes: int
    """How many of those repeats the baseline passed."""
    successes: int
    """How many of those repeats the variant passed."""
    baseline_run: str
    """The id of a run of the baseline."""
    run: str
    """The id of the variant's run of the same repeat, which had the opposite result."""
    url: str
    """The dashboard page that shows the two runs side by side."""


class VariantReport(VariantMetrics, frozen=True, kw_only=True):
    """The figures of one variant on all tasks, with the details behind them.

    Each task counts once: its repeats are averaged first. A mean is null unless it is known for 90% of the trials. The
    `delta_` fields are null for the baseline.
    """

    changes: list[str]
    """What the variant sets, in words."""
    tiers: dict[str, VariantMetrics]
    """The figures for each tier."""
    calls_per_module: dict[str, float]
    """The mean number of model calls in a trial, by module. Calls with no module are grouped by the start of their
    system prompt. Beyond the 20 busiest modules, the rest count as `(others)`."""
    models: list[str]
    """The model versions that responded."""
    same_requests: bool
    """Whether the variant sent the models the same requests as the baseline."""
    helped: list[ChangedTask]
    """The tasks that the variant passed more often than the baseline."""
    hurt: list[ChangedTask]
    """The tasks that the variant passed less often than the baseline."""


class Caveat(Struct, frozen=True):
    """Something to know before you trust the figures."""

    kind: CaveatKind
    """What the warning is about:

    - `unfinished`: some trials have not run.
    - `changed`: a model's version, a file or a setting changed midway.
    - `same_requests`: a variant sent the same requests as the baseline, apart from ids, dates and temporary paths, so
      its switch may be mistyped. Once a model has answered one request in two ways, later requests are bound to
      differ. They then count as the same if their modules, prompts, tools, models and sizes are the same.
    - `similar_requests`: the advice is to remove, and the requests differ, but not in their modules, prompts, tools,
      models or sizes. The switch may work, as with a reranker that calls no model, or each run may just have new text.
    - `tier_loses`: a variant wins overall but loses on a tier, or is clearly worse on a tier than the overall result
      suggests.
    - `tier_wins`: a variant clearly wins on a tier, but not overall.
    - `unjudged`: the check gave no verdict on some trials.
    - `crashes`: some agents crashed or timed out.
    - `provider`: some failed trials ended on a provider's error.
    - `no_calls`: no model call of a variant came through Playhead.
    - `unused_change`: a mock or a replacement applied in no trial.
    - `near_misses`: some failed answers had the expected text among other words.
    - `unknown_usage`: token counts or prices are missing.
    - `few_tasks`: the experiment or a tier has fewer than 50 tasks.
    """
    message: str
    """The warning in words."""
    variant: str | None = None
    """The variant that the warning is about, or null."""
    tier: str | None = None
    """The tier that the warning is about, or null."""


class ExperimentReport(EventData, frozen=True, kw_only=True, omit_defaults=False):
    """What `playhead experiment` writes with `--report`, and prints with `--json`."""

    KIND: ClassVar[str] = "experiment"

    id: str
    """The experiment's id, which its trials have as the tag `experiment`."""
    name: str
    """The name of the experiment's file, or of its folder if the file is `experiment.toml`."""
    description: str
    """The file's `description`."""
    url: str
    """The experiment's page in the dashboard."""
    complete: bool
    """Whether every trial has run and been judged, and no provider's error could change a verdict."""
    baseline: str
    """The name of the first variant, which the others are compared with."""
    measured_by: Measure | None
    """What decides success: the `check` command, the `expected` column, or `evaluators` alone. Null if nothing does."""
    evaluators: list[str] = field(default_factory=list)
    """The evaluators that judged the trials."""
    tasks: int
    """How many tasks the task file has."""
    repeat: int
    """How often each task runs on each variant."""
    planned: int
    """How many trials the experiment has in all."""
    trials: int
    """How many trials have run."""
    resumed: int
    """How many trials had run before the experiment was last resumed."""
    seed: int
    """The file's `seed`."""
    min_gain: float
    """The file's `min_gain`, as a fraction."""
    task_hash: str
    """A hash of the tasks' content, which does not depend on the file's format."""
    policy: str | None
    """The version of the routing policy. Null if there is none."""
    spent_usd: float | None
    """What all calls cost in US dollars, including those of trials that were cut short. Null if a call's cost is
    unknown, or if Playhead saw no call."""
    spent_at_least_usd: float = 0.0
    """The part of that cost which is known."""
    warnings: list[Caveat]
    """What to know before you trust the figures."""
    variants: dict[str, VariantReport]
    """The result of each variant, by its name."""
    results: list[Trial] = field(default_factory=list)
    """Every trial. The JSON API leaves this empty, and lists them under `/api/experiments/ID/trials`."""

    @property
    def spending(self) -> TotalCost:
        return TotalCost(self.spent_usd, self.spent_at_least_usd)

    @property
    def exit_status(self) -> int:
        return 0 if self.complete else 3
