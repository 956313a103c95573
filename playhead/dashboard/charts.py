"""Computes the geometry and the labels of the dashboard's charts, which the templates draw as SVG."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from playhead.analysis import formatting
from playhead.analysis.outline import ContextUsage
from playhead.evals.experiments.report import ExperimentReport, VariantMetrics
from playhead.schemas.runs import RunSummary
from playhead.schemas.spans import Span
from playhead.schemas.stats import MAX_SERIES, CallFigures, Group, Overview, Window
from playhead.schemas.steps import Step

# The size of a chart over time, and the edges of its plot area, in SVG units.
WIDTH = 560
HEIGHT = 176
LEFT = 52
TOP = 10
BOTTOM = 152

_MAX_BAR_WIDTH = 36
_MAX_GRID_STEPS = 4
_MAX_TIME_LABELS = 5
_TIME_LABEL_WIDTH = 70
_POINT_TARGET_SIZE = 12
_MIN_ERROR_RATE_TOP = 0.04  # so that a rare error does not fill the chart

_INTERVAL_TICK_STEPS = (0.05, 0.1, 0.2, 0.25, 0.5)
_MAX_INTERVAL_STEPS = 6

_MIN_STEP_BAR_PERCENT = 1.5

_Measure = Callable[[CallFigures], float | None]
_Formatter = Callable[[float], str]
_Filters = Mapping[str, str | Sequence[str]]  # parameters of the list of calls


class Box(NamedTuple):
    """A bar, or one segment of a stacked bar. `series` is the index of its series, which selects its colour."""

    series: int
    x: float
    y: float
    width: float
    height: float


class Curve(NamedTuple):
    """The line of one series. `dots` are the values with no neighbour, which a line cannot show."""

    series: int
    path: str
    dots: list[tuple[float, float]]


class Target(NamedTuple):
    """The area over one group's bar segment or point, which links to its calls. `summary` is its tooltip."""

    box: Box
    summary: str
    filters: _Filters


class TimeSlot(NamedTuple):
    """One column of a chart over time. `summary` is the column's tooltip."""

    x: float
    width: float
    start: datetime
    end: datetime
    summary: str
    is_labelled: bool
    targets: list[Target]


class Chart(NamedTuple):
    """A chart over time, which has either boxes or curves."""

    title: str
    legend: list[str]
    gridlines: list[tuple[float, str]]
    """The y and the label of each horizontal line. It is empty if there is nothing to draw."""
    boxes: list[Box]
    curves: list[Curve]
    slots: list[TimeSlot]
    filters: _Filters
    """What selects and orders the calls that the chart measures."""
    needs_prices: bool = False
    """Whether the chart stays empty until the models have prices."""


class _Series(NamedTuple):
    """A value for each time slot, or None where it is unknown."""

    name: str
    values: Sequence[float | None]
    filters: _Filters | None = None
    """What selects its calls, if it covers only some."""


def overview_charts(overview: Overview) -> list[Chart]:
    """Build the charts of the overview page. If only some calls have tokens or a price, the bars count only those
    calls.
    """

    def chart(title: str, format_value: _Formatter, series: list[_Series], **filters: str) -> _ChartBuilder:
        return _ChartBuilder(overview.window, title, format_value, series, filters)

    total = overview.total
    errors = [_measure_group("errors", total, _error_rate)]
    latencies = [
        _measure_group("median", total, lambda figures: figures.median_ms),
        _measure_group("95th", total, lambda figures: figures.p95_ms),
        _measure_group("99th", total, lambda figures: figures.p99_ms),
    ]
    calls = _split_total(overview, lambda figures: figures.calls)
    tokens = _split_total(overview, _known_tokens)
    cost_chart = chart("Cost", _format_short_cost, _split_total(overview, _known_cost), sort="cost").stacked_bars()
    charts = [
        chart("Model calls", format_compact, calls).stacked_bars(min_step=1),
        chart("Error rate", format_rate, errors, outcome="error").lines(min_top=_MIN_ERROR_RATE_TOP),
        chart("Tokens", format_compact, tokens, sort="tokens").stacked_bars(min_step=1),
        chart("Latency percentiles", formatting.format_duration, latencies, outcome="ok", sort="latency").lines(),
        cost_chart._replace(needs_prices=True),
    ]
    if len(overview.groups) > 1:
        by = overview.by.removeprefix("tag:")
        medians = _measure_groups(overview, lambda figures: figures.median_ms)
        median_chart = chart(
            f"Median latency by {by}", formatting.format_duration, medians, outcome="ok", sort="latency"
        )
        error_chart = chart(f"Error rate by {by}", format_rate, _measure_groups(overview, _error_rate), outcome="error")
        charts += [median_chart.lines(), error_chart.lines(min_top=_MIN_ERROR_RATE_TOP)]
    return charts


def group_filters(by: str, group: Group) -> _Filters:
    """Return the filters that select the calls of one group of the overview."""
    if group.name is None:
        return {"without": by}
    field, _, tag_key = by.partition(":")
    if tag_key:
        return {"tag": f"{tag_key}={group.name}"}
    return {field: group.name}


def _error_rate(figures: CallFigures) -> float:
    return figures.errors / figures.calls


def _known_tokens(figures: CallFigures) -> int | None:
    return (figures.at_least.input_tokens + figures.at_least.output_tokens) or None


def _known_cost(figures: CallFigures) -> float | None:
    return figures.at_least.cost_usd or None


def _measure_group(name: str, group: Group, measure: _Measure) -> _Series:
    return _Series(name, [measure(figures) if figures else None for figures in group.series])


def _choose_groups(overview: Overview, measure: _Measure) -> list[Group]:
    """Return the groups that are largest by a measure.

    A group's place decides its colour, so each keeps the place that it has in the chart of calls if it is in both.
    """
    candidates = [group for group in overview.groups if group.series]
    largest = sorted(candidates, key=lambda group: measure(group.figures) or 0, reverse=True)[:MAX_SERIES]
    most_called = candidates[:MAX_SERIES]
    newcomers = [group for group in largest if group not in most_called]
    return [group if group in largest else newcomers.pop(0) for group in most_called]


def _measure_groups(overview: Overview, measure: _Measure) -> list[_Series]:
    return [
        _measure_group(group.name or "none", group, measure)._replace(filters=group_filters(overview.by, group))
        for group in _choose_groups(overview, measure)
    ]


def _split_total(overview: Overview, measure: _Measure) -> list[_Series]:
    """Return series that add up to the total: a series for each large group, and one series for all other groups."""
    series = _measure_groups(overview, measure)
    if len(series) == len(overview.groups):
        return series
    remainders = []
    for slot, total in enumerate(_measure_group("total", overview.total, measure).values):
        remainder = (total or 0) - _sum_known(group.values[slot] for group in series)
        remainders.append(round(remainder, 9) or None)
    named = [f"{overview.by}={group.name or ''}" for group in _choose_groups(overview, measure)]
    return [*series, _Series("others", remainders, {"without": named})]


def _sum_known(values: Iterable[float | None]) -> float:
    return sum(filter(None, values))


class _Axis(NamedTuple):
    """A chart's vertical axis, which runs from 0 to `top` with a gridline at every `step`."""

    step: float
    top: float

    @classmethod
    def covering(cls, largest: float, min_step: float = 0) -> "_Axis":
        """Return an axis that reaches `largest` in a few round steps."""
        span = largest or 1
        magnitude = 10.0 ** math.floor(math.log10(span / _MAX_GRID_STEPS))
        round_steps = (magnitude * factor for factor in (1, 2, 5, 10))
        step = max(min_step, next(step for step in round_steps if step * _MAX_GRID_STEPS >= span))
        steps = math.ceil(largest / step - 1e-9)  # a rounding error must not add a step
        return cls(step, step * max(1, steps))

    def height(self, value: float) -> float:
        return (BOTTOM - TOP) * value / self.top

    def y(self, value: float) -> float:
        return round(BOTTOM - self.height(value), 1)


class _ChartBuilder:
    """Lays out series over a window of time, as stacked bars or as lines."""

    def __init__(
        self, window: Window, title: str, format_value: _Formatter, series: Sequence[_Series], filters: _Filters
    ) -> None:
        self._window = window
        self._title = title
        self._format_value = format_value
        self._series = series
        self._filters = filters
        self._targets: list[list[Target]] = [[] for _ in range(window.slots)]
        self._slot_width = (WIDTH - LEFT) / window.slots

    def stacked_bars(self, min_step: float = 0) -> Chart:
        columns = list(zip(*(series.values for series in self._series), strict=True))
        axis = _Axis.covering(max(map(_sum_known, columns), default=0), min_step)
        width = min(_MAX_BAR_WIDTH, self._slot_width * 0.74)

        boxes = []
        for slot, values in enumerate(columns):
            x = self._slot_center(slot) - width / 2
            stack_height = 0.0
            for index, value in enumerate(values):
                if not value:
                    continue
                height = axis.height(value)
                stack_height += height
                y = BOTTOM - stack_height
                boxes.append(Box(index, round(x, 1), round(y, 1), round(width, 1), round(height, 1)))
                self._add_target(slot, value, boxes[-1])
        return self._build(axis, boxes=boxes, curves=[])

    def lines(self, min_top: float = 0) -> Chart:
        peaks = [max(filter(None, series.values), default=0) for series in self._series]
        axis = _Axis.covering(max([min_top, *peaks]))
        curves = [self._curve(index, series, axis) for index, series in enumerate(self._series)]
        return self._build(axis, boxes=[], curves=curves)

    def _curve(self, index: int, series: _Series, axis: _Axis) -> Curve:
        """Draw a series as a line that has a gap wherever a value is unknown."""
        known = {slot: value for slot, value in enumerate(series.values) if value is not None}
        commands = []
        dots = []
        for slot, value in known.items():
            x = self._slot_center(slot)
            y = axis.y(value)
            size = _POINT_TARGET_SIZE
            self._add_target(slot, value, Box(index, round(x - size / 2, 1), round(y - size / 2, 1), size, size))
            if slot - 1 in known:
                commands.append(f"L{x},{y}")
                continue
            commands.append(f"M{x},{y}")
            if slot + 1 not in known:
                dots.append((x, y))
        return Curve(index, "".join(commands), dots)

    def _add_target(self, slot: int, value: float, box: Box) -> None:
        """Link one series' value to its calls, unless those are the calls of the whole slot."""
        series = self._series[box.series]
        if series.filters and value and len(self._series) > 1:
            self._targets[slot].append(Target(box, f"{series.name} {self._format_value(value)}", series.filters))

    def _slot_center(self, slot: int) -> float:
        return round(LEFT + (slot + 0.5) * self._slot_width, 1)

    def _build(self, axis: _Axis, boxes: list[Box], curves: list[Curve]) -> Chart:
        gridlines = []
        if boxes or any(curve.path for curve in curves):
            gridlines = self._gridlines(axis)
        legend = [series.name for series in self._series]
        slots = [self._time_slot(slot) for slot in range(self._window.slots)]
        return Chart(self._title, legend, gridlines, boxes, curves, slots, self._filters)

    def _gridlines(self, axis: _Axis) -> list[tuple[float, str]]:
        values = [number * axis.step for number in range(1, round(axis.top / axis.step) + 1)]
        return [(axis.y(0), "0"), *((axis.y(value), self._format_value(value)) for value in values)]

    def _time_slot(self, slot: int) -> TimeSlot:
        readings = []
        for series in self._series:
            value = series.values[slot]
            if value is not None:
                readings.append(f"{series.name} {self._format_value(value)}")

        x = round(LEFT + slot * self._slot_width, 1)
        label_interval = math.ceil(self._window.slots / _MAX_TIME_LABELS)
        return TimeSlot(
            x=x,
            width=round(self._slot_width, 1),
            start=self._window.slot_start(slot),
            end=self._window.slot_start(slot + 1),
            summary=" · ".join(readings),
            is_labelled=slot % label_interval == 0 and x < WIDTH - _TIME_LABEL_WIDTH,
            targets=self._targets[slot],
        )


def format_compact(number: float) -> str:
    """Format a number in a few characters, as in 950, 1.2k or 34M."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:  # anything from here rounds up to `size`
            return f"{number / size:.3g}{suffix}"
    return f"{number:.0f}"


def format_rate(rate: float | None) -> str:
    """Format a fraction as a percentage, with no trailing `.0`."""
    if rate is None:
        return formatting.UNKNOWN
    return formatting.format_percent(rate).replace(".0%", "%")


def _format_short_cost(amount: float) -> str:
    """Format dollars with no trailing zeros. A call for embeddings may cost less than a millionth of a dollar."""
    if amount >= 0.1:
        return formatting.format_cost(amount).removesuffix(".00")
    decimals = 6 if amount >= 0.00001 else 9
    return f"${amount:.{decimals}f}".rstrip("0")


class SparkBar(NamedTuple):
    """One bar of a sparkline. A slot with a count of zero gets a flat placeholder."""

    is_empty: bool
    x: float
    y: float
    width: float
    height: float


def sparkline(counts: Sequence[int], width: int, height: int) -> list[SparkBar]:
    """Lay out a tiny bar chart with no axes."""
    slot_width = width / len(counts)
    bar_width = round(min(slot_width * 0.75, 10), 1)
    largest = max(counts)
    bars = []
    for slot, count in enumerate(counts):
        bar_height = round(max(3, height * count / largest), 1) if count else 1
        bars.append(SparkBar(not count, round(slot * slot_width, 1), height - bar_height, bar_width, bar_height))
    return bars


class IntervalScale(NamedTuple):
    """The horizontal axis of an experiment's plot of differences in success."""

    low: float
    high: float
    ticks: list[float]

    def position(self, difference: float) -> str:
        """Return where a difference lies, as a percentage of the plot's width."""
        return f"{100 * (difference - self.low) / (self.high - self.low):.2f}%"

    def width(self, length: float) -> str:
        """Return how wide a range of differences is, as a percentage of the plot's width."""
        return self.position(self.low + length)


def overall_scale(report: ExperimentReport) -> IntervalScale:
    """Return the scale for the variants' results over all tasks."""
    return _interval_scale(report.variants.values(), report.min_gain)


def tier_scale(report: ExperimentReport) -> IntervalScale:
    """Return one scale for the plots of all tiers, so that a reader can compare them by eye."""
    metrics: list[VariantMetrics] = []
    for variant in report.variants.values():
        metrics.extend(variant.tiers.values())
    return _interval_scale(metrics, report.min_gain)


def _interval_scale(all_metrics: Iterable[VariantMetrics], min_gain: float) -> IntervalScale:
    bounds = [-min_gain, min_gain]
    for metrics in all_metrics:
        bounds.extend(metrics.interval or ())
    low, high = min(bounds), max(bounds)

    fitting_steps = (step for step in _INTERVAL_TICK_STEPS if (high - low) / step <= _MAX_INTERVAL_STEPS)
    step = next(fitting_steps, _INTERVAL_TICK_STEPS[-1])
    ticks = [number * step for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return IntervalScale(ticks[0], ticks[-1], ticks)


class StepBar(NamedTuple):
    """A step's bar in a run's waterfall, in percent of the run's duration."""

    x: float
    width: float


def step_bar(step: Step, run: RunSummary) -> StepBar:
    """Place a step on its run's timeline. A step in flight extends to the end."""
    if step.in_flight:
        return _place_bar(step.started_at, None, run)
    return _place_bar(step.started_at, step.latency_ms or 0, run)


def span_bar(span: Span, run: RunSummary) -> StepBar:
    return _place_bar(span.started_at, span.duration_ms, run)


def _place_bar(started_at: datetime, length_ms: float | None, run: RunSummary) -> StepBar:
    duration_ms = max(run.duration_ms, 1)
    offset_ms = (started_at - run.started_at).total_seconds() * 1000
    x = max(0.0, min(100 - _MIN_STEP_BAR_PERCENT, 100 * offset_ms / duration_ms))
    width = 100 - x
    if length_ms is not None:
        width = min(width, max(_MIN_STEP_BAR_PERCENT, 100 * length_ms / duration_ms))
    return StepBar(round(x, 1), round(width, 1))


class ContextSegment(NamedTuple):
    """One kind of content in the bar that shows what fills a request's context. `x` and `width` are in percent."""

    name: str
    characters: int
    x: float
    width: float


def context_segments(usage: ContextUsage) -> list[ContextSegment]:
    """Divide the bar of a request's context among the kinds of content that it has."""
    sizes = {"system": usage.system, "tools": usage.tools, "history": usage.history, "results": usage.results}
    total = sum(sizes.values())
    segments = []
    x = 0.0
    for name, size in sizes.items():
        if size:
            width = 100 * size / total
            segments.append(ContextSegment(name, size, round(x, 1), round(width, 1)))
            x += width
    return segments
