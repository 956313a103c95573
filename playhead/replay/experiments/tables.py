"""A report's figures as words, for the terminal, Markdown and the page alike."""

import re
from collections.abc import Callable
from typing import NamedTuple

from playhead.analysis.wording import UNKNOWN, counted, dollars, duration
from playhead.replay.experiments.advice import in_points, signed
from playhead.replay.experiments.report import ChangedTask, ExperimentReport, MetricDelta, VariantMetrics, Verdict

_HEADS = ("Success", "Time", "Tokens", "Cost per success")


class Cell(NamedTuple):
    value: str
    change: str = ""  # against the baseline
    span: str = ""  # its 95% interval
    direction: int = 0  # 1 if it is surely better, and -1 if surely worse

    @property
    def against(self) -> str:
        return f"{self.change} ({self.span})" if self.span else self.change


def heads_of(report: ExperimentReport) -> tuple[str, ...]:
    return _HEADS if report.measured_by else (*_HEADS[:3], "Cost per trial")


def cells_of(figures: VariantMetrics) -> list[Cell]:
    """One for each head."""
    if figures.successes is None:
        cost = _amount(figures.mean_cost_usd, dollars, figures.delta_cost_usd)
    elif figures.success_rate == 0:
        cost = Cell("no success")
    else:
        cost = _amount(figures.cost_per_success, dollars, figures.delta_cost_per_success)
    return [
        _success(figures),
        _amount(figures.mean_seconds, lambda seconds: duration(seconds * 1000), figures.delta_seconds),
        _amount(figures.mean_tokens, "{:,.0f}".format, figures.delta_tokens),
        cost,
    ]


def label_of(name: str, baseline: str, verdict: Verdict) -> str:
    """Beside a variant's name, a bare "keep" would seem to be about that variant."""
    found = re.fullmatch(r"(?i)(?:no|without)[-_ ](.+)|(.+)[-_ ]off", name)
    if part := found and (found[1] or found[2]):
        labels = {"keep": f"keep {part}", "remove": f"remove {part}", "harmful": f"{part} is harmful"}
    else:
        labels = {"keep": f"keep {baseline}", "remove": f"can replace {baseline}", "harmful": f"beats {baseline}"}
    return labels.get(verdict, verdict.replace("_", " "))


def _success(figures: VariantMetrics) -> Cell:
    if figures.success_rate is None:
        return Cell("not measured" if figures.successes is None else UNKNOWN)
    value = f"{in_points(figures.success_rate)}% of {figures.trials - figures.unjudged:,}"
    if figures.delta_success is None or not figures.interval:
        return Cell(value)
    low, high = figures.interval
    return Cell(value, signed(figures.delta_success), f"{signed(low)} to {signed(high)}", (low > 0) - (high < 0))


def _amount(value: float | None, written: Callable[[float], str], change: MetricDelta | None) -> Cell:
    """Its difference is shown as a share of the baseline's figure."""
    if value is None or not change or not change.baseline:
        return Cell(UNKNOWN if value is None else written(value))

    def share(amount: float) -> str:
        return f"{percent:+,}" if (percent := max(-100, round(100 * amount / change.baseline))) else "0"

    if not change.interval:
        return Cell(written(value), f"{share(change.difference)}%")
    low, high = change.interval
    return Cell(
        written(value), f"{share(change.difference)}%", f"{share(low)} to {share(high)}", (high < 0) - (low > 0)
    )


def size_of(tasks: int, variants: int, repeat: int) -> str:
    return f"{counted(tasks, 'task')} × {counted(variants, 'variant')}" + f" × {repeat} repeats" * (repeat > 1)


def facts_of(report: ExperimentReport) -> list[str]:
    done = (
        counted(report.planned, "trial")
        if report.trials == report.planned
        else f"{report.trials:,} of {report.planned:,} trials"
    )
    return [size_of(report.tasks, len(report.variants), report.repeat), done, f"spent {dollars(report.spent_usd)}"]


def versions_of(report: ExperimentReport) -> list[str]:
    models = sorted({model for one in report.variants.values() for model in one.models})
    return [
        f"tasks {report.task_hash}",
        f"seed {report.seed}",
        *[f"policy {report.policy}"] * bool(report.policy),
        *[f"models {', '.join(models)}"] * bool(models),
    ]


def modules_of(report: ExperimentReport) -> list[tuple[str, list[str]]]:
    """Each module, with its calls in a trial of each variant."""
    variants = report.variants.values()
    names = dict.fromkeys(module for one in variants for module in one.calls_per_module)
    return [(name, [f"{round(one.calls_per_module.get(name, 0), 2):g}" for one in variants]) for name in names]


def flip_text(flip: ChangedTask) -> str:
    if flip.pairs == 1:
        return "failed → passed" if flip.successes else "passed → failed"
    return f"{flip.baseline_successes} → {flip.successes} of {flip.pairs}"


def reading_of(report: ExperimentReport) -> str:
    return (
        f"Differences are against {report.baseline}, in points of success and in percent of the rest, "
        "with 95% intervals over tasks."
    )
