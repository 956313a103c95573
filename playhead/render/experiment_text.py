"""An experiment's report as Markdown, for a pull request. Users' text stays text.

An experiment in words, for the terminal.

A report's figures as words, for the terminal, Markdown and the page alike.
"""

import html
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from playhead.analysis.formatting import UNKNOWN, clipped, counted, dollars, duration
from playhead.evals.experiments.advice import in_points, points, signed
from playhead.evals.experiments.estimate import NOISE, Forecast
from playhead.evals.experiments.experiment import Experiment
from playhead.evals.experiments.progress import ExperimentProgress
from playhead.evals.experiments.report import (
    ChangedTask,
    ExperimentReport,
    MetricDelta,
    VariantMetrics,
    VariantReport,
    Verdict,
)
from playhead.evals.experiments.runner import ExperimentOptions
from playhead.render.terminal import table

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


_MOST_FLIPS = 3


def opening_text(experiment: Experiment, progress: ExperimentProgress, terms: ExperimentOptions) -> str:
    budget = f", with a budget of {dollars(terms.budget)}" * bool(terms.budget)
    lines = [f"{_size(experiment)}, {terms.jobs} at a time{budget}"]
    if progress.done:
        lines.append(f"Going on after {counted(len(progress.done), 'trial')}; --fresh starts over.")
    return "\n".join([*lines, *(f"playhead: warning: {change}" for change in progress.new_changes)])


def _size(experiment: Experiment) -> str:
    size = size_of(len(experiment.tasks), len(experiment.arms), experiment.file.repeat)
    return f"{experiment.name}: {size} = {counted(experiment.trials, 'trial')}"


def forecast_text(experiment: Experiment, forecast: Forecast, terms: ExperimentOptions) -> str:
    left = f", of which {forecast.to_do:,} would run now" * (forecast.to_do < forecast.trials)
    lines = [("cost", _cost(forecast, terms))]
    if forecast.seconds is not None:
        lines.append(("time", f"about {duration(forecast.seconds * 1000)}, {terms.jobs} at a time"))
    if experiment.measure:
        lines += _reach(forecast, experiment.file.least_gain)
    else:
        lines.append(("effect", "success is not measured: that needs a check, or a column named expected"))
    return "\n".join([_size(experiment) + left, *_labelled(lines), "Nothing was run."])


def _cost(forecast: Forecast, terms: ExperimentOptions) -> str:
    if forecast.cost_usd is not None:
        is_over = terms.budget and forecast.cost_usd > terms.budget
        return f"about {dollars(forecast.cost_usd)}, going by {forecast.basis}" + ", which is over the budget" * bool(
            is_over
        )
    if forecast.seconds is not None:
        return "unknown, since a model has no price or reported no tokens. Add it under [prices]."
    return "unknown until the agent has run. Try a few tasks with --limit 3, which count later, and ask again."


def _reach(forecast: Forecast, min_gain: float) -> Iterator[tuple[str, str]]:
    if forecast.smallest_effect is None:
        yield "effect", f"{counted(forecast.tasks, 'task')} cannot show any effect; it takes at least 6"
    else:
        likely = f"about {points(forecast.likely_effect)}" if forecast.likely_effect else "none is likely to show"
        best = f"the smallest effect that {forecast.tasks:,} tasks could show is {points(forecast.smallest_effect)}"
        yield "effect", f"{best}, if all other pairs tie; {likely} if {NOISE:.0%} disagree by chance"
    for tier, reach in forecast.tiers.items():
        effects = (points(one) if one else "none" for one in (reach.smallest_effect, reach.likely_effect))
        yield "", "the tier {}, {}: {} at best, and {} likely".format(tier, counted(reach.tasks, "task"), *effects)
    if (needed := forecast.tasks_to_remove) and needed > forecast.tasks:
        yield "min_gain", f"showing that a part gains under {points(min_gain)} takes at least {needed:,} tasks"


def report_text(report: ExperimentReport) -> str:
    variants, parts = report.variants, [f"{report.name}: {', '.join(facts_of(report))}"]
    parts[0] += f"\n{_wrapped(report.description, '')}" * bool(report.description)
    parts.append(f"{_table(report, 'VARIANT', variants.items())}\n{_wrapped(reading_of(report), '')}")
    for tier in variants[report.baseline].tiers:
        parts.append(
            _table(report, f"TIER {clipped(tier, 30)}", ((name, one.tiers[tier]) for name, one in variants.items()))
        )
    if modules := modules_of(report):
        parts.append(table([["CALLS IN A TRIAL", *variants], *([name, *calls] for name, calls in modules)]))
    if flips := list(_flips(report)):
        parts.append("\n".join(flips))
    if report.warnings:
        parts.append("\n".join(["Warnings", *(_wrapped(one.message, "  - ") for one in report.warnings)]))
    if advice := [(name, one.advice) for name, one in variants.items() if name != report.baseline]:
        parts.append("\n".join(["Advice", *_labelled(advice)]))
    ending = [
        ("kept", ", ".join(versions_of(report))),
        ("page", f"{report.url} (needs `serve`)"),
    ]
    return "\n\n".join(
        [*parts, "\n".join(_labelled([*ending, ("trials", f"playhead runs --tag experiment={report.id}")]))]
    )


def _table(report: ExperimentReport, title: str, rows: Iterable[tuple[str, VariantMetrics]]) -> str:
    """On a narrow terminal, the differences go under their figures."""
    cells = [(name, cells_of(figures)) for name, figures in rows]
    heads = [title, *map(str.upper, heads_of(report))]
    wide = [[name, *(text for cell in row for text in (cell.value, cell.against))] for name, row in cells]
    wide.insert(0, [title, *(text for head in heads[1:] for text in (head, ""))])

    def stacked(*parts: Callable[[Cell], str]) -> list[list[str]]:
        lines = ([name if part is parts[0] else "", *map(part, row)] for name, row in cells for part in parts)
        return [heads, *filter(any, lines)]

    value, change, span, both = map(attrgetter, ("value", "change", "span", "against"))
    fitting = (
        lines
        for lines in (wide, stacked(value, both))
        if sum(max(map(len, column)) + 2 for column in zip(*lines, strict=True)) <= _width()
    )
    return table(next(fitting, stacked(value, change, span)))


def _flips(report: ExperimentReport) -> Iterator[str]:
    for name, found in report.variants.items():
        if found.helped or found.hurt:
            is_more = max(len(found.helped), len(found.hurt)) > _MOST_FLIPS
            more = "; the page and --report list them all" * is_more
            yield f"{name} helped {counted(len(found.helped), 'task')} and hurt {len(found.hurt):,}{more}"
        for word, flips in (("helped", found.helped), ("hurt", found.hurt)):
            yield from (
                f"  {word:<6}  {flip.url}  {clipped(flip.task, 20)}: {clipped(flip.title, 40)}"
                for flip in flips[:_MOST_FLIPS]
            )


def _labelled(lines: list[tuple[str, str]]) -> list[str]:
    width = max(len(label) for label, _ in lines)
    return [_wrapped(text, f"  {label:<{width}}  ") for label, text in lines]


def _wrapped(text: str, lead: str) -> str:
    width = _width() if sys.stdout.isatty() else 10**6
    return textwrap.fill(
        text,
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _width() -> int:
    return shutil.get_terminal_size((160, 0)).columns


_LONGEST_LISTS = 40_000  # characters in all; GitHub takes a comment of 65,536


def markdown_of(report: ExperimentReport) -> str:
    variants = report.variants
    parts = [f"## Experiment: {_text(report.name)}", _text(report.description)]
    parts.append(f"{', '.join(facts_of(report))}. {_text(reading_of(report))}")
    parts.append(_figures(report, variants.items()))
    parts.append("\n".join(_advice(report)))
    if report.warnings:
        parts.append("\n".join(["> [!WARNING]", *(f"> - {_text(one.message)}" for one in report.warnings)]))
    for tier in variants[report.baseline].tiers:
        parts.append(
            _folded(f"Tier {tier}", _figures(report, ((name, one.tiers[tier]) for name, one in variants.items())))
        )
    if modules := modules_of(report):
        rows = ([_text(name), *calls] for name, calls in modules)
        parts.append(_folded("Calls in a trial, by module", _table_markdown(["Module", *map(_text, variants)], rows)))
    for name, one in variants.items():
        if one.helped or one.hurt:
            title = f"{name} helped {counted(len(one.helped), 'task')} and hurt {len(one.hurt):,}"
            parts.append(_folded(title, "\n".join(_flips_markdown(one, _LONGEST_LISTS // len(variants) // 2))))
    parts.append(f"[The experiment's page]({report.url}) · {_text(', '.join(versions_of(report)))}")
    return "\n\n".join(filter(None, parts)) + "\n"


def _advice(report: ExperimentReport) -> Iterator[str]:
    for name, one in report.variants.items():
        if name != report.baseline:
            label, reason = label_of(name, report.baseline, one.verdict), one.advice.partition(": ")[2]
            yield f"- **{_text(label)}:** {_text(reason)}"


def _figures(report: ExperimentReport, rows: Iterable[tuple[str, VariantMetrics]]) -> str:
    def shown(cell: Cell) -> str:
        against = f"**{cell.against}**" if cell.direction else cell.against
        return _text(cell.value) + f"<br>{against}" * bool(against)

    lines = (
        [_text(name), *map(shown, cells_of(one)), _text(label_of(name, report.baseline, one.verdict))]
        for name, one in rows
    )
    return _table_markdown(["Variant", *heads_of(report), "Advice"], lines)


def _table_markdown(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _flips_markdown(variant: VariantReport, room: int) -> Iterator[str]:
    for word, flips in (("helped", variant.helped), ("hurt", variant.hurt)):
        used = 0
        for place, flip in enumerate(flips):
            line = f"- {word} [{_text(clipped(flip.task, 40))}]({flip.url}): {_text(clipped(flip.title, 80))}"
            if (used := used + len(line)) > room:
                yield f"- {word} {len(flips) - place:,} more, which the page lists"
                break
            yield line


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{_unlinked(html.escape(_one_line(title)))}</summary>\n\n{body}\n\n</details>"


def _text(text: str) -> str:
    line = re.sub(r"[\\`*_\[\]<>|&~$!]|^[#+=-]", r"\\\g<0>", _one_line(text))
    return _unlinked(line)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "\ufffd", " ".join(text.split()))


def _unlinked(text: str) -> str:
    """A word joiner keeps GitHub from calling a person, an issue or an address."""
    return re.sub(r"@|#(?=\d)|:(?=//)|\bwww(?=\.)", "\\g<0>\u2060", text)
