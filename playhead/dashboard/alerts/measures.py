"""Measures an alert's metric, and links to the runs or calls that were counted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_cost, format_count, format_duration, format_percent, shorten
from playhead.dashboard.alerts.decisions import Level, Measurement, ReportedState
from playhead.dashboard.row_links import RowLinks, format_time
from playhead.schemas.alerts import AlertSettings
from playhead.schemas.budgets import BudgetUse
from playhead.store import alert_figures
from playhead.store.alert_figures import CauseRuns, EndedCalls
from playhead.store.call_filters import CallFilter
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.filters import RunFilter

BudgetLister = Callable[[Database], Sequence[BudgetUse]]

_HANGING_AFTER = timedelta(seconds=30)
_SLOWEST_SHARE = 0.05  # of the calls, which lie past the 95th percentile
_MAX_NAMED_SUBJECTS = 3
_MAX_CAUSES = 100  # their signatures must fit in a link


def describe_rule(alert: AlertSettings) -> str:
    """Say when an alert fires, as in "error_rate above 50% in 5m, model gpt-4o"."""
    parts = [f"{alert.metric} above {_format_threshold(alert)}"]
    if alert.metric != "budget_used":
        parts[0] += f" in {alert.window}"
    if alert.min_count > 1:
        parts.append(f"min_count {alert.min_count}")
    for name, value in (("project", alert.project), ("model", alert.model), ("evaluator", alert.evaluator)):
        if value:
            parts.append(f"{name} {value}")
    parts += [f"{key}={value}" for key, value in alert.tags.items()]
    return ", ".join(parts)


def _format_threshold(alert: AlertSettings) -> str:
    match alert.metric:
        case "cost_usd":
            return format_cost(alert.threshold)
        case "p95_ms":
            return f"{alert.threshold:,g} ms"
        case "new_cause":
            return f"{alert.threshold:g}"
    return f"{alert.threshold * 100:g}%"


def _links_for(wanted: RunFilter) -> RowLinks:
    return RowLinks.of_real_traffic(wanted).narrowed(model=wanted.model)


class _Calls(NamedTuple):
    """The model calls of one period."""

    wanted: CallFilter
    period: str
    """The period in words, such as "in the last 5m"."""
    ended: EndedCalls
    waiting: int
    """The calls that have been in flight for too long."""


class MetricReader:
    """Measures one alert's metric."""

    def __init__(self, alert: AlertSettings, list_budgets: BudgetLister) -> None:
        self._alert = alert
        self._list_budgets = list_budgets
        self._period = f"in the last {alert.window}"
        self._old_causes: set[str] = set()  # finding that a cause is old takes a look at all runs, so it is done once

    def measure(self, database: Database, until: datetime, reported: ReportedState) -> Measurement:
        """Measure the window that ends at a time. Raises `StoreError` if the store cannot be read."""
        alert = self._alert
        since = until - alert.duration
        wanted = CallFilter(
            tags=[f"{key}={value}" for key, value in alert.tags.items()],
            since=format_time(since),
            until=format_time(until),
            project=alert.project or "",
            model=alert.model or "",
            real=True,
        )
        match alert.metric:
            case "error_rate":
                return self._measure_calls(
                    database, wanted, self._judge_errors, min(alert.duration / 2, _HANGING_AFTER)
                )
            case "p95_ms":
                return self._measure_calls(
                    database, wanted, self._judge_latency, timedelta(milliseconds=alert.threshold)
                )
            case "cost_usd":
                return self._measure_cost(database, wanted)
            case "fail_rate":
                return self._measure_scores(database, wanted)
            case "new_cause":
                return self._measure_causes(database, replace(wanted, since="", until=""), since, reported)
            case "budget_used":
                return self._measure_budgets(database, reported)

    def _compare(self, value: float, count: int, message: str, path: str) -> Measurement:
        """Compare a value with the threshold. `count` is the number of calls or runs that it rests on."""
        is_above = value > self._alert.threshold
        if count >= self._alert.min_count:
            return Measurement(Level.ABOVE if is_above else Level.BELOW, message, value, path)
        message += f" That is too few to go by, since min_count is {self._alert.min_count}."
        return Measurement(Level.UNKNOWN if is_above else Level.NO_DATA, message, value, path)

    # Errors and latency

    def _measure_calls(
        self, database: Database, wanted: CallFilter, judge: Callable[[_Calls], Measurement], too_long: timedelta
    ) -> Measurement:
        """Judge the calls that began in the window.

        A call that takes longer than the window has left it by the time it ends, so timeouts would never count. If such
        calls have just ended, this also judges the period that reaches back to their start.
        """
        slow_ms = too_long / timedelta(milliseconds=1)
        waiting = alert_figures.count_waiting_calls(database, wanted, too_long)
        ended = alert_figures.count_ended_calls(database, wanted, slow_ms)
        in_window = judge(_Calls(wanted, self._period, ended, waiting))
        if in_window.level is Level.ABOVE:
            return in_window
        start = alert_figures.find_start_of_long_calls(database, wanted)
        if start is None:
            return in_window

        wanted = replace(wanted, since=format_time(start))
        ended = alert_figures.count_ended_calls(database, wanted, slow_ms)
        longer = judge(_Calls(wanted, f"since {start:%H:%M:%S} UTC", ended, waiting))
        if longer.level in (Level.ABOVE, Level.UNKNOWN) or in_window.level is Level.NO_DATA:
            return longer
        return in_window

    def _judge_errors(self, calls: _Calls) -> Measurement:
        figures = calls.ended.figures
        links = _links_for(calls.wanted)
        measurement = Measurement(Level.NO_DATA, f"No model call has ended {calls.period}.", path=links.calls())
        if figures.calls:
            rate = figures.errors / figures.calls
            counted = format_count(figures.calls, "model call")
            message = f"{figures.errors:,} of {counted} failed {calls.period} ({format_percent(rate)})."
            path = links.calls(outcome="error" if figures.errors else "")
            measurement = self._compare(rate, figures.calls, message, path)

        unanswered = figures.abandoned + calls.waiting
        successes = figures.calls - figures.errors - figures.abandoned
        if measurement.level is Level.ABOVE or unanswered <= successes:
            return measurement
        message = f"Calls get no answer. {_describe_unanswered(calls, figures.abandoned)} {measurement.message}"
        return Measurement(Level.UNKNOWN, message, path=_link_unanswered(calls, figures.abandoned))

    def _judge_latency(self, calls: _Calls) -> Measurement:
        figures = calls.ended.figures
        successes = figures.calls - figures.errors - figures.abandoned
        path = _links_for(calls.wanted).calls(outcome="ok", sort="latency")
        if figures.p95_ms is not None:
            counted = format_count(successes, "successful model call")
            message = f"The p95 latency of {counted} {calls.period} is {format_duration(figures.p95_ms)}."
            measurement = self._compare(figures.p95_ms, successes, message, path)
        else:
            level = Level.UNKNOWN if figures.calls else Level.NO_DATA
            measurement = Measurement(level, f"No model call has succeeded {calls.period}.", path=path)

        # A call without an answer has no latency, but it has already taken longer than the threshold.
        overdue = calls.ended.abandoned_late + calls.waiting
        total = successes + overdue
        if measurement.level is Level.ABOVE or not overdue or calls.ended.slow + overdue <= total * _SLOWEST_SHARE:
            return measurement
        message = (
            f"{calls.ended.slow + overdue:,} of {format_count(total, 'model call')} took over "
            f"{_format_threshold(self._alert)}. {_describe_unanswered(calls, calls.ended.abandoned_late)}"
        )
        level = Level.ABOVE if total >= self._alert.min_count else Level.UNKNOWN
        return Measurement(level, message, path=_link_unanswered(calls, calls.ended.abandoned_late))

    # The other metrics

    def _measure_cost(self, database: Database, wanted: CallFilter) -> Measurement:
        ended = alert_figures.count_ended_calls(database, wanted, slow_ms=0)
        path = _links_for(wanted).calls(sort="cost")
        if not ended.figures.calls:
            return Measurement(Level.BELOW, f"No model call has ended {self._period}.", 0, path)

        cost = ended.figures.at_least.cost_usd
        counted = format_count(ended.figures.calls, "model call")
        message = f"{counted} cost {format_cost(cost)} {self._period}."
        if ended.unpriced:
            message = (
                f"{counted} cost at least {format_cost(cost)} {self._period}. "
                f"The cost of {ended.unpriced:,} is not known, for lack of a price or of token counts."
            )
        if cost > self._alert.threshold:
            return self._compare(cost, ended.figures.calls, message, path)
        if ended.unpriced:
            return Measurement(Level.UNKNOWN, message, path=path)
        return Measurement(Level.BELOW, message, cost, path)

    def _measure_scores(self, database: Database, wanted: RunFilter) -> Measurement:
        evaluator = self._alert.evaluator or ""
        wanted = replace(wanted, match="scores", evaluator=evaluator)
        links = _links_for(wanted).narrowed(match="scores", evaluator=evaluator)
        failed = alert_figures.count_scored_runs(database, replace(wanted, score="failed"))
        scored = max(failed, alert_figures.count_scored_runs(database, wanted))  # a score may be removed meanwhile
        if not scored:
            return Measurement(Level.NO_DATA, f"No run was scored {self._period}.", path=links.runs())
        rate = failed / scored
        message = f"{failed:,} of {format_count(scored, 'run')} scored {self._period} failed ({format_percent(rate)})."
        return self._compare(rate, scored, message, links.runs(score="failed" if failed else ""))

    def _measure_causes(
        self, database: Database, wanted: RunFilter, since: datetime, reported: ReportedState
    ) -> Measurement:
        self._old_causes |= reported.past_subjects
        recent = alert_figures.list_recent_causes(database, wanted, since)
        unknown = [signature for signature in recent if signature not in self._old_causes]
        sightings = alert_figures.find_causes(database, wanted, unknown, since) if unknown else []
        self._old_causes.update(cause.signature for cause in sightings if not cause.is_new)
        causes = [cause for cause in sightings if cause.is_new and cause.runs >= self._alert.min_count]

        links = _links_for(wanted)
        if not causes:
            message = f"No new cause of failure has appeared {self._period}."
            return Measurement(Level.BELOW, message, 0, links.page("/failures"))
        causes.sort(key=lambda cause: cause.signature in reported.subjects)
        named = _join_some([_describe_cause(cause) for cause in causes])
        message = f"{format_count(len(causes), 'new cause')} of failure appeared {self._period}: {named}."
        signatures = [cause.signature for cause in causes]
        path = links.runs(cause=",".join(signatures[:_MAX_CAUSES]))
        level = Level.ABOVE if len(causes) > self._alert.threshold else Level.BELOW
        return Measurement(level, message, len(causes), path, frozenset(signatures))

    def _measure_budgets(self, database: Database, reported: ReportedState) -> Measurement:
        uses = self._list_budgets(confine(database, self._alert.project))
        if not uses:
            return Measurement(Level.NO_DATA, "No budget is set, or none has been used.", path="/budgets")
        largest = uses[0]
        high = [use for use in uses if use.share > self._alert.threshold or use.is_spent]
        if high:
            high.sort(key=lambda use: _budget_key(use) in reported.subjects)
            message = f"Spending has reached {_join_some([_describe_budget(use) for use in high])}."
            return Measurement(Level.ABOVE, message, largest.share, "/budgets", frozenset(map(_budget_key, high)))

        message = f"The most that is spent is {_describe_budget(largest)}."
        if any(use.inexact_calls for use in uses):
            message += " The cost of some calls is an estimate, or is not known."
        return Measurement(Level.BELOW, message, largest.share, "/budgets")


def _describe_unanswered(calls: _Calls, abandoned: int) -> str:
    sentences = []
    if calls.waiting:
        sentences.append(f"Clients are still waiting for {format_count(calls.waiting, 'call')}.")
    if abandoned:
        sentences.append(f"Clients gave up on {format_count(abandoned, 'call')} {calls.period}.")
    return " ".join(sentences)


def _link_unanswered(calls: _Calls, abandoned: int) -> str:
    """Link to the larger group. The list of calls leaves out those in flight, so their link leads to running runs."""
    links = _links_for(calls.wanted)
    if abandoned >= calls.waiting:
        return links.calls(outcome="abandoned", sort="latency")
    return links.runs(status="running", since="")


def _describe_cause(cause: CauseRuns) -> str:
    """Name a cause without its message, which quotes a run. A notice outlasts the deletion of that run."""
    name = cause.kind.replace("_", " ")
    if cause.tool:
        name += f" in {shorten(cause.tool, 60)}"
    return f"{name} ({format_count(cause.runs, 'run')})"


def _describe_budget(use: BudgetUse) -> str:
    title = use.title
    if use.scope == "user":  # a notice outlasts the deletion of a user's data
        title = f"the {use.period} budget of an end user"
    return f"{use.share:.0%} of {title} ({format_cost(use.spent_usd)} of {format_cost(use.limit_usd)})"


def _budget_key(use: BudgetUse) -> str:
    return short_hash(use.project, use.scope, use.name, use.period, use.resets_at.isoformat())


def _join_some(texts: Sequence[str]) -> str:
    joined = "; ".join(texts[:_MAX_NAMED_SUBJECTS])
    if len(texts) > _MAX_NAMED_SUBJECTS:
        joined += f"; and {len(texts) - _MAX_NAMED_SUBJECTS:,} more"
    return joined
