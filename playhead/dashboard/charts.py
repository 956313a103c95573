"""Where each step's bar lies on a run's time, and how a context's bar is shared out. Both are in percent.

The scale of an interval plot. The tiers of an experiment share one, so that their bars can be compared by eye.

The geometry of charts over time, for templates to draw as SVG.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from playhead.analysis import formatting as wording
from playhead.analysis.outline import ContextUsage
from playhead.evals.experiments.report import ExperimentReport
from playhead.schemas.runs import RunSummary, Step
from playhead.schemas.stats import CallFigures, Group, Overview, Window

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 560, 176, 52, 10, 152
_WIDEST_BAR, _TIME_LABELS = 36, 5

_Measure = Callable[[CallFigures], float | None]


class _Series(NamedTuple):
    name: str
    values: Sequence[float | None]


class Box(NamedTuple):
    style: int  # the place of its series
    x: float
    y: float
    width: float
    height: float


class Curve(NamedTuple):
    style: int
    path: str
    dots: list[tuple[float, float]]


class Slot(NamedTuple):
    x: float
    width: float
    start: datetime
    end: datetime
    reading: str
    is_labelled: bool


class Chart(NamedTuple):
    title: str
    legend: list[str]
    levels: list[tuple[float, str]]  # empty if nothing is known
    boxes: list[Box]
    curves: list[Curve]
    slots: list[Slot]


class _Plot:
    def __init__(self, window: Window, title: str, written: Callable[[float], str], series: Sequence[_Series]) -> None:
        self._window, self._title, self._written, self._series = window, title, written, series
        self._pitch = (WIDTH - LEFT) / window.slots

    def stacked(self, is_whole: bool = False) -> Chart:
        columns = list(zip(*(one.values for one in self._series), strict=True))
        step, top = _scale(max((sum(filter(None, column)) for column in columns), default=0), is_whole)
        width, boxes = min(_WIDEST_BAR, self._pitch * 0.74), []
        for slot, column in enumerate(columns):
            x, heights = self._middle(slot) - width / 2, [(BOTTOM - TOP) * (value or 0) / top for value in column]
            for style, (height, so_far) in enumerate(zip(heights, itertools.accumulate(heights), strict=True)):
                boxes += [Box(style, *(round(one, 1) for one in (x, BOTTOM - so_far, width, height)))] * bool(height)
        return self._chart(step, top, boxes, [])

    def lines(self, least: float = 0) -> Chart:
        step, top = _scale(max([least, *(value for one in self._series for value in one.values if value)]))
        return self._chart(step, top, [], [self._curve(at, one.values, top) for at, one in enumerate(self._series)])

    def _curve(self, style: int, values: Sequence[float | None], top: float) -> Curve:
        """It breaks off where nothing is known."""
        points = {at: (self._middle(at), _level(value, top)) for at, value in enumerate(values) if value is not None}
        path = "".join(f"{'L' if at - 1 in points else 'M'}{x},{y}" for at, (x, y) in points.items())
        return Curve(style, path, [point for at, point in points.items() if not {at - 1, at + 1} & points.keys()])

    def _middle(self, slot: int) -> float:
        return round(LEFT + (slot + 0.5) * self._pitch, 1)

    def _chart(self, step: float, top: float, boxes: list[Box], curves: list[Curve]) -> Chart:
        levels = [
            (_level(at * step, top), self._written(at * step) if at else "0") for at in range(round(top / step) + 1)
        ]
        is_drawn = boxes or any(curve.path for curve in curves)
        legend = [one.name for one in self._series]
        return Chart(self._title, legend, levels * bool(is_drawn), boxes, curves, list(self._slots()))

    def _slots(self) -> Iterator[Slot]:
        window, every = self._window, math.ceil(self._window.slots / _TIME_LABELS)
        for at in range(window.slots):
            known = ((one.name, value) for one in self._series if (value := one.values[at]) is not None)
            reading = " · ".join(f"{name} {self._written(value)}" for name, value in known)
            x, width = round(LEFT + at * self._pitch, 1), round(self._pitch, 1)
            is_labelled = at % every == 0 and x < WIDTH - 70
            yield Slot(x, width, window.start_of(at), window.start_of(at + 1), reading, is_labelled)


def _scale(largest: float, is_whole: bool = False) -> tuple[float, float]:
    """A round step between levels, and the top level."""
    power = 10.0 ** math.floor(math.log10((largest or 1) / 4))
    step = max(is_whole, next(power * one for one in (1, 2, 5, 10) if power * one * 4 >= (largest or 1)))
    return step, step * max(1, math.ceil(largest / step - 1e-9))


def _level(value: float, top: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * value / top, 1)


def compact(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def percent(share: float | None) -> str:
    return wording.UNKNOWN if share is None else wording.format_percent(share).replace(".0%", "%")


def _money(amount: float) -> str:
    """With no zeros at its end. A call for embeddings may cost less than a millionth of a dollar."""
    if amount >= 0.1:
        return wording.format_cost(amount).removesuffix(".00")
    return f"${amount:.{6 if amount >= 0.00001 else 9}f}".rstrip("0")


def overview_charts(view: Overview) -> list[Chart]:
    """Where only some calls have tokens or a price, the bars show those."""

    def total(name: str, measure: _Measure, group: Group = view.total) -> _Series:
        return _Series(name, [measure(one) if one else None for one in group.series])

    def by_group(measure: _Measure) -> list[_Series]:
        series = each(measure)
        columns = zip(total("", measure).values, *(one.values for one in series), strict=True)
        rest = [round((whole or 0) - sum(filter(None, parts)), 9) or None for whole, *parts in columns]
        return series + [_Series("others", rest)] * (len(view.groups) > len(series))

    def each(measure: _Measure) -> list[_Series]:
        return [total(group.name or "none", measure, group) for group in view.groups if group.series]

    window, by = view.window, view.by.removeprefix("tag:")
    tokens = by_group(lambda one: one.at_least.input_tokens + one.at_least.output_tokens or None)
    latencies = [
        total("median", lambda one: one.median_ms),
        total("95th", lambda one: one.p95_ms),
        total("99th", lambda one: one.p99_ms),
    ]
    return [
        _Plot(window, "Model calls", compact, by_group(lambda one: one.calls)).stacked(is_whole=True),
        _Plot(window, "Error rate", percent, [total("errors", lambda one: one.errors / one.calls)]).lines(least=0.04),
        _Plot(window, "Tokens", compact, tokens).stacked(is_whole=True),
        _Plot(window, "Latency percentiles", wording.format_duration, latencies).lines(),
        _Plot(window, "Cost", _money, by_group(lambda one: one.at_least.cost_usd or None)).stacked(),
    ] + [
        _Plot(window, f"Median latency by {by}", wording.format_duration, each(lambda one: one.median_ms)).lines(),
        _Plot(window, f"Error rate by {by}", percent, each(lambda one: one.errors / one.calls)).lines(least=0.04),
    ] * (len(view.groups) > 1)


def spark(counts: Sequence[int], width: int, height: int) -> list[Box]:
    pitch, most = width / len(counts), max(counts) or 1
    tall = [round(max(3, height * count / most), 1) if count else 1 for count in counts]
    return [
        Box(bool(count), round(at * pitch, 1), height - tall[at], round(min(pitch * 0.75, 10), 1), tall[at])
        for at, count in enumerate(counts)
    ]


_STEPS = (0.05, 0.1, 0.2, 0.25, 0.5)
_MOST_STEPS = 7


class Scale(NamedTuple):
    low: float
    high: float
    ticks: list[float]

    def at(self, difference: float) -> str:
        return f"{100 * (difference - self.low) / (self.high - self.low):.2f}%"

    def span(self, width: float) -> str:
        return self.at(self.low + width)


def scale_of(report: ExperimentReport, of_tiers: bool = False) -> Scale:
    figures = [
        one for variant in report.variants.values() for one in (variant.tiers.values() if of_tiers else [variant])
    ]
    ends = [-report.min_gain, report.min_gain, *(end for one in figures for end in one.interval or ())]
    step = next((step for step in _STEPS if (max(ends) - min(ends)) / step <= _MOST_STEPS - 1), _STEPS[-1])
    first, last = math.floor(min(ends) / step), math.ceil(max(ends) / step)
    return Scale(first * step, last * step, [place * step for place in range(first, last + 1)])


_NARROWEST = 1.5


class Bar(NamedTuple):
    x: float
    width: float


class Share(NamedTuple):
    name: str
    characters: int
    x: float
    width: float


def bar_of(step: Step, run: RunSummary) -> Bar:
    whole, offset = max(run.duration_ms, 1), (step.started_at - run.started_at).total_seconds() * 1000
    x = max(0.0, min(100 - _NARROWEST, 100 * offset / whole))
    width = 100 if step.in_flight else max(_NARROWEST, 100 * (step.latency_ms or 0) / whole)
    return Bar(round(x, 1), round(min(width, 100 - x), 1))


def shares_of(fill: ContextUsage) -> Iterator[Share]:
    sizes = {"system": fill.system, "tools": fill.tools, "history": fill.history, "results": fill.results}
    whole, x = sum(sizes.values()), 0.0
    for name, size in sizes.items():
        if size:
            yield Share(name, size, round(x, 1), round(100 * size / whole, 1))
            x += 100 * size / whole
