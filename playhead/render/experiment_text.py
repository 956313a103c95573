"""An experiment as text: its opening lines, forecast and report for the terminal, and its report as Markdown.

The helpers from `Cell` onwards build the report's short texts. The Markdown report and the dashboard use them too.

Names, tasks and errors are untrusted, so the Markdown report escapes them. They then cannot add markup, links or
mentions.
"""

import html
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from playhead.analysis.formatting import UNKNOWN, format_cost, format_count, format_duration, shorten
from playhead.analysis.statistics import Interval
from playhead.evals.experiments.advice import format_percentage, format_points, format_signed_percentage
from playhead.evals.experiments.estimate import ASSUMED_NOISE, DetectableEffect, Forecast
from playhead.evals.experiments.experiment import Experiment
from playhead.evals.experiments.progress import ExperimentProgress
from playhead.evals.experiments.report import (
    ChangedTask,
    ExperimentReport,
    MetricDelta,
    Recommendation,
    VariantMetrics,
    VariantReport,
)
from playhead.evals.experiments.runner import ExperimentOptions
from playhead.render.terminal import Field, fits_terminal, format_fields, format_table, wrap_text

# A variant's name that says which part it switches off, as in "no-planner" or "memory_off".
_SWITCHED_OFF_PART = re.compile(r"(?i)(?:no|without)[-_ ](.+)|(.+)[-_ ]off")
_MAX_LISTED_TASKS = 3


def format_opening(experiment: Experiment, progress: ExperimentProgress, options: ExperimentOptions) -> str:
    """Say what is about to run."""
    text = f"{_format_title(experiment)}, {options.jobs} at a time"
    if options.budget:
        text += f", with a budget of {format_cost(options.budget)}"
    if progress.done:
        text += f"\nResuming after {format_count(len(progress.done), 'trial')}. Use --fresh to start over."
    return text


def _format_title(experiment: Experiment) -> str:
    size = format_size(len(experiment.tasks), len(experiment.variants), experiment.file.repeat)
    return f"{experiment.name}: {size} = {format_count(experiment.trial_count, 'trial')}"


def format_forecast(experiment: Experiment, forecast: Forecast, options: ExperimentOptions) -> str:
    """Format the result of `--dry-run`."""
    title = _format_title(experiment)
    if forecast.to_do < forecast.trials:
        title += f", of which {forecast.to_do:,} would run now"

    fields = [("cost", _describe_cost(forecast, options.budget))]
    if forecast.seconds is not None:
        fields.append(("time", f"about {format_duration(forecast.seconds * 1000)}, running {options.jobs} at a time"))
    if experiment.measure:
        fields += _effect_fields(forecast, experiment.file.min_gain_fraction)
    else:
        fields.append(("effect", "Success is not measured. That needs a check, or a column named expected."))
    return "\n".join([title, *format_fields(fields, wrap=True), "Nothing was run."])


def _describe_cost(forecast: Forecast, budget: float | None) -> str:
    if forecast.cost_usd is None and forecast.seconds is None:
        return "unknown until the agent has run. Run a few tasks with --limit 3, and ask again. Their results are kept."
    if forecast.cost_usd is None:
        return "unknown, because a model has no price or reported no tokens. Add its price under [prices]."
    text = f"about {format_cost(forecast.cost_usd)}, based on {forecast.basis}"
    if budget and forecast.cost_usd > budget:
        text += ". That is over the budget."
    return text


def _effect_fields(forecast: Forecast, min_gain: float) -> list[Field]:
    fields = [("effect", _describe_detectable_effect(forecast))]
    for tier, effect in forecast.tiers.items():
        fields.append(("", f"Tier {tier}: {_describe_detectable_effect(effect)}"))

    needed = forecast.tasks_to_remove
    if needed and needed > forecast.tasks:
        gain = format_points(min_gain)
        fields.append(("min_gain", f"It takes at least {needed:,} tasks to show that a part gains less than {gain}."))
    return fields


def _describe_detectable_effect(effect: Forecast | DetectableEffect) -> str:
    tasks = format_count(effect.tasks, "task")
    if effect.smallest_effect is None:
        return f"{tasks} cannot show any difference in success. That takes at least 6."
    best = f"At best, {tasks} can show a difference in success of {format_points(effect.smallest_effect)}."
    noise = f"If {ASSUMED_NOISE:.0%} of the results differ by chance"
    if effect.likely_effect is None:
        return f"{best} {noise}, no difference is likely to show."
    return f"{best} {noise}, it takes about {format_points(effect.likely_effect)}."


def format_report(report: ExperimentReport) -> str:
    """Format the result of an experiment: its tables first, and its advice last, where the reader ends up."""
    title = f"{report.name}: {', '.join(summary_facts(report))}"
    if report.description:
        title += "\n" + wrap_text(report.description)
    sections = [
        title,
        _metrics_table(report, "VARIANT", report.variants) + "\n" + wrap_text(table_legend(report)),
    ]
    for tier, metrics in tier_rows(report).items():
        sections.append(_metrics_table(report, f"TIER {shorten(tier, 30)}", metrics))
    if modules := module_rows(report):
        rows = [[module, *calls] for module, calls in modules]
        sections.append(format_table([["MODEL CALLS PER TRIAL", *report.variants], *rows]))

    changed = [_format_changed_tasks(name, variant) for name, variant in report.variants.items()]
    sections.append("\n".join(filter(None, changed)))
    if report.warnings:
        warnings = [wrap_text(warning.message, "  - ") for warning in report.warnings]
        sections.append("\n".join(["Warnings", *warnings]))
    advice = [(name, variant.advice) for name, variant in report.variants.items() if name != report.baseline]
    if advice:
        sections.append("\n".join(["Advice", *format_fields(advice, wrap=True)]))

    footer = [
        ("ran with", ", ".join(version_facts(report))),
        ("dashboard", f"{report.url} (while `playhead serve` runs)"),
        ("list trials", f"playhead runs --tag experiment={report.id}"),
    ]
    sections.append("\n".join(format_fields(footer, wrap=True)))
    return "\n\n".join(filter(None, sections))


def _metrics_table(report: ExperimentReport, title: str, metrics_by_variant: Mapping[str, VariantMetrics]) -> str:
    """Lay out a row for each variant. On a narrow terminal, the changes go under their figures."""
    headings = [heading.upper() for heading in column_headings(report)]
    one_line = [[title, *_interleave(headings, [""] * len(headings))]]
    two_lines = [[title, *headings]]
    three_lines = [[title, *headings]]
    for name, metrics in metrics_by_variant.items():
        cells = metric_cells(metrics)
        values = [cell.value for cell in cells]
        changes = [cell.change_with_span for cell in cells]
        one_line.append([name, *_interleave(values, changes)])
        two_lines += [[name, *values], ["", *changes]]
        three_lines += [[name, *values], ["", *(cell.change for cell in cells)], ["", *(cell.span for cell in cells)]]

    rows = next(filter(fits_terminal, [one_line, two_lines]), three_lines)
    return format_table([row for row in rows if any(row)])


def _interleave(first: list[str], second: list[str]) -> list[str]:
    return list(itertools.chain.from_iterable(zip(first, second, strict=True)))


def _format_changed_tasks(name: str, variant: VariantReport) -> str:
    if not variant.helped and not variant.hurt:
        return ""
    heading = format_changed_counts(name, variant)
    if max(len(variant.helped), len(variant.hurt)) > _MAX_LISTED_TASKS:
        heading += ". The dashboard and --report list them all."
    fields = [("helped", _describe_task(task)) for task in variant.helped[:_MAX_LISTED_TASKS]]
    fields += [("hurt", _describe_task(task)) for task in variant.hurt[:_MAX_LISTED_TASKS]]
    return "\n".join([heading, *format_fields(fields, label_width=7)])


def _describe_task(task: ChangedTask) -> str:
    return f"{task.url}  {shorten(task.task, 20)}: {shorten(task.title, 40)}"


class Cell(NamedTuple):
    """One figure of one variant."""

    value: str
    change: str = ""  # its difference from the baseline
    span: str = ""  # the 95% interval of that difference
    direction: int = 0  # 1 if the variant is clearly better, and -1 if it is clearly worse

    @property
    def change_with_span(self) -> str:
        return f"{self.change} ({self.span})" if self.span else self.change


def column_headings(report: ExperimentReport) -> list[str]:
    cost_heading = "Cost per success" if report.measured_by else "Cost per trial"
    return ["Success", "Time", "Tokens", cost_heading]


def metric_cells(metrics: VariantMetrics) -> list[Cell]:
    """Return a variant's cell for each of the `column_headings`."""
    return [
        _success_cell(metrics),
        _amount_cell(metrics.mean_seconds, metrics.delta_seconds, lambda seconds: format_duration(seconds * 1000)),
        _amount_cell(metrics.mean_tokens, metrics.delta_tokens, "{:,.0f}".format),
        _cost_cell(metrics),
    ]


def _success_cell(metrics: VariantMetrics) -> Cell:
    if metrics.successes is None:
        return Cell("not measured")
    if metrics.success_rate is None:
        return Cell(UNKNOWN)
    value = f"{format_percentage(metrics.success_rate)}% of {metrics.trials - metrics.unjudged:,}"
    if metrics.delta_success is None or metrics.interval is None:
        return Cell(value)
    span = " to ".join(map(format_signed_percentage, metrics.interval))
    return Cell(value, format_signed_percentage(metrics.delta_success), span, _sign(metrics.interval))


def _cost_cell(metrics: VariantMetrics) -> Cell:
    if metrics.successes is None:
        return _amount_cell(metrics.mean_cost_usd, metrics.delta_cost_usd, format_cost)
    if metrics.success_rate == 0:
        return Cell("no success")
    return _amount_cell(metrics.cost_per_success, metrics.delta_cost_per_success, format_cost)


def _amount_cell(value: float | None, delta: MetricDelta | None, format_value: Callable[[float], str]) -> Cell:
    """Show a figure for which less is better, with its difference as a percentage of the baseline's."""
    if value is None:
        return Cell(UNKNOWN)
    if delta is None or not delta.baseline:
        return Cell(format_value(value))
    change = _format_percent_of(delta.difference, delta.baseline) + "%"
    if delta.interval is None:
        return Cell(format_value(value), change)
    span = " to ".join(_format_percent_of(end, delta.baseline) for end in delta.interval)
    return Cell(format_value(value), change, span, -_sign(delta.interval))


def _format_percent_of(difference: float, baseline: float) -> str:
    percent = max(-100, round(100 * difference / baseline))  # an interval may pass -100%, but an amount cannot
    return f"{percent:+,}" if percent else "0"


def _sign(interval: Interval) -> int:
    low, high = interval
    if low > 0:
        return 1
    if high < 0:
        return -1
    return 0


def verdict_label(name: str, baseline: str, verdict: Recommendation) -> str:
    """Return a verdict's label, such as "keep planner".

    A bare "keep" beside a variant would seem to mean the variant.
    """
    labels = {"keep": f"keep {baseline}", "remove": f"can replace {baseline}", "harmful": f"beats {baseline}"}
    if match := _SWITCHED_OFF_PART.fullmatch(name):
        part = match[1] or match[2]
        labels = {"keep": f"keep {part}", "remove": f"remove {part}", "harmful": f"{part} is harmful"}
    return labels.get(verdict, verdict.replace("_", " "))


def format_size(tasks: int, variants: int, repeat: int) -> str:
    """Format how many tasks, variants and repeats an experiment has."""
    size = f"{format_count(tasks, 'task')} × {format_count(variants, 'variant')}"
    if repeat > 1:
        size += f" × {repeat} repeats"
    return size


def summary_facts(report: ExperimentReport) -> list[str]:
    """Return the experiment's size, how much of it has run, and what it cost."""
    trials = format_count(report.planned, "trial")
    if report.trials != report.planned:
        trials = f"{report.trials:,} of {trials}"
    size = format_size(report.tasks, len(report.variants), report.repeat)
    return [size, trials, f"spent {report.spending.text}"]


def version_facts(report: ExperimentReport) -> list[str]:
    """Return what another experiment must share with this one for their results to be comparable."""
    facts = [f"tasks {report.task_hash}", f"seed {report.seed}"]
    if report.policy:
        facts.append(f"policy {report.policy}")
    models = set[str]().union(*(variant.models for variant in report.variants.values()))
    if models:
        facts.append(f"models {', '.join(sorted(models))}")
    return facts


def module_rows(report: ExperimentReport) -> list[tuple[str, list[str]]]:
    """Return each module's name, with its mean number of calls in a trial of each variant."""
    variants = report.variants.values()
    modules: dict[str, float] = {}
    for variant in variants:
        modules |= variant.calls_per_module
    return [(module, [_format_calls(variant, module) for variant in variants]) for module in modules]


def _format_calls(variant: VariantReport, module: str) -> str:
    return f"{round(variant.calls_per_module.get(module, 0), 2):g}"


def tier_rows(report: ExperimentReport) -> dict[str, dict[str, VariantMetrics]]:
    """Return the figures of each variant, by tier."""
    rows = {}
    for tier in report.variants[report.baseline].tiers:
        rows[tier] = {name: variant.tiers[tier] for name, variant in report.variants.items()}
    return rows


def format_changed_counts(name: str, variant: VariantReport) -> str:
    return f"{name} helped {format_count(len(variant.helped), 'task')} and hurt {len(variant.hurt):,}"


def format_task_change(task: ChangedTask) -> str:
    """Say how a task went on the baseline and then on the variant."""
    if task.pairs > 1:
        return f"{task.baseline_successes} → {task.successes} of {task.pairs}"
    return "failed → passed" if task.successes else "passed → failed"


def table_legend(report: ExperimentReport) -> str:
    return (
        f"Each change is from {report.baseline}, in percentage points for success and in percent for the rest, "
        "with its 95% interval in parentheses."
    )


# For all the lists of tasks together. A comment on GitHub may have 65,536 characters.
_MAX_LIST_CHARACTERS = 40_000

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!]|^[#+=-]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_AUTOLINK = re.compile(r"@|#(?=\d)|:(?=//)|\bwww(?=\.)")
_WORD_JOINER = "\u2060"


def format_markdown(report: ExperimentReport) -> str:
    """Return the whole report, with its details in sections that start folded."""
    blocks = [
        f"## Experiment: {_escape(report.name)}",
        _escape(report.description),
        f"{', '.join(summary_facts(report))}. {_escape(table_legend(report))}",
        _markdown_metrics_table(report, report.variants),
        _advice_list(report),
    ]
    if report.warnings:
        warnings = [f"> - {_escape(warning.message)}" for warning in report.warnings]
        blocks.append("\n".join(["> [!WARNING]", *warnings]))

    for tier, metrics in tier_rows(report).items():
        blocks.append(_folded(f"Tier {tier}", _markdown_metrics_table(report, metrics)))
    if modules := module_rows(report):
        headings = ["Module", *map(_escape, report.variants)]
        rows = [[_escape(module), *calls] for module, calls in modules]
        blocks.append(_folded("Model calls per trial, by module", _table(headings, rows)))

    room_per_list = _MAX_LIST_CHARACTERS // len(report.variants) // 2
    for name, variant in report.variants.items():
        lines = _task_list("helped", variant.helped, room_per_list) + _task_list("hurt", variant.hurt, room_per_list)
        if lines:
            blocks.append(_folded(format_changed_counts(name, variant), "\n".join(lines)))

    blocks.append(f"[The experiment's page]({report.url}) · {_escape(', '.join(version_facts(report)))}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _advice_list(report: ExperimentReport) -> str:
    lines = []
    for name, variant in report.variants.items():
        if name != report.baseline:
            label = verdict_label(name, report.baseline, variant.verdict)
            lines.append(f"- **{_escape(label)}:** {_escape(variant.explanation)}")
    return "\n".join(lines)


def _markdown_metrics_table(report: ExperimentReport, metrics_by_variant: Mapping[str, VariantMetrics]) -> str:
    rows = []
    for name, metrics in metrics_by_variant.items():
        label = verdict_label(name, report.baseline, metrics.verdict)
        rows.append([_escape(name), *map(_format_cell, metric_cells(metrics)), _escape(label)])
    return _table(["Variant", *column_headings(report), "Advice"], rows)


def _format_cell(cell: Cell) -> str:
    value = _escape(cell.value)
    if cell.direction:
        return f"{value}<br>**{cell.change_with_span}**"
    if cell.change:
        return f"{value}<br>{cell.change_with_span}"
    return value


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _task_list(verb: str, tasks: Sequence[ChangedTask], max_characters: int) -> list[str]:
    lines: list[str] = []
    length = 0
    for task in tasks:
        line = f"- {verb} [{_escape(shorten(task.task, 40))}]({task.url}): {_escape(shorten(task.title, 80))}"
        length += len(line)
        if length > max_characters:
            return [*lines, f"- {verb} {len(tasks) - len(lines):,} more, which the experiment's page lists"]
        lines.append(line)
    return lines


def _folded(title: str, body: str) -> str:
    summary = _break_autolinks(html.escape(_one_line(title)))
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _escape(text: str) -> str:
    return _break_autolinks(_MARKUP.sub(r"\\\g<0>", _one_line(text)))


def _one_line(text: str) -> str:
    return _CONTROL_CHARACTER.sub("\ufffd", " ".join(text.split()))


def _break_autolinks(text: str) -> str:
    """Insert an invisible character where GitHub would mention a person, or link to an issue or an address."""
    return _AUTOLINK.sub(rf"\g<0>{_WORD_JOINER}", text)
