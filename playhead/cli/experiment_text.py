"""An experiment in words, for the terminal."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from playhead.analysis.wording import clipped, counted, dollars, duration
from playhead.cli.tables import table
from playhead.replay.experiments import tables
from playhead.replay.experiments.advice import points
from playhead.replay.experiments.estimate import NOISE, Forecast
from playhead.replay.experiments.experiment import Experiment
from playhead.replay.experiments.progress import ExperimentProgress
from playhead.replay.experiments.report import ExperimentReport, VariantMetrics
from playhead.replay.experiments.runner import ExperimentOptions

_MOST_FLIPS = 3


def opening_text(experiment: Experiment, progress: ExperimentProgress, terms: ExperimentOptions) -> str:
    budget = f", with a budget of {dollars(terms.budget)}" * bool(terms.budget)
    lines = [f"{_size(experiment)}, {terms.jobs} at a time{budget}"]
    if progress.done:
        lines.append(f"Going on after {counted(len(progress.done), 'trial')}; --fresh starts over.")
    return "\n".join([*lines, *(f"playhead: warning: {change}" for change in progress.new_changes)])


def _size(experiment: Experiment) -> str:
    size = tables.size_of(len(experiment.tasks), len(experiment.arms), experiment.file.repeat)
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
    variants, parts = report.variants, [f"{report.name}: {', '.join(tables.facts_of(report))}"]
    parts[0] += f"\n{_wrapped(report.description, '')}" * bool(report.description)
    parts.append(f"{_table(report, 'VARIANT', variants.items())}\n{_wrapped(tables.reading_of(report), '')}")
    for tier in variants[report.baseline].tiers:
        parts.append(
            _table(report, f"TIER {clipped(tier, 30)}", ((name, one.tiers[tier]) for name, one in variants.items()))
        )
    if modules := tables.modules_of(report):
        parts.append(table([["CALLS IN A TRIAL", *variants], *([name, *calls] for name, calls in modules)]))
    if flips := list(_flips(report)):
        parts.append("\n".join(flips))
    if report.warnings:
        parts.append("\n".join(["Warnings", *(_wrapped(one.message, "  - ") for one in report.warnings)]))
    if advice := [(name, one.advice) for name, one in variants.items() if name != report.baseline]:
        parts.append("\n".join(["Advice", *_labelled(advice)]))
    ending = [
        ("kept", ", ".join(tables.versions_of(report))),
        ("page", f"{report.url} (needs `serve`)"),
    ]
    return "\n\n".join(
        [*parts, "\n".join(_labelled([*ending, ("trials", f"playhead runs --tag experiment={report.id}")]))]
    )


def _table(report: ExperimentReport, title: str, rows: Iterable[tuple[str, VariantMetrics]]) -> str:
    """On a narrow terminal, the differences go under their figures."""
    cells = [(name, tables.cells_of(figures)) for name, figures in rows]
    heads = [title, *map(str.upper, tables.heads_of(report))]
    wide = [[name, *(text for cell in row for text in (cell.value, cell.against))] for name, row in cells]
    wide.insert(0, [title, *(text for head in heads[1:] for text in (head, ""))])

    def stacked(*parts: Callable[[tables.Cell], str]) -> list[list[str]]:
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
