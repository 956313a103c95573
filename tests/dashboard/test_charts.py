"""The labels of charts and tiles."""

from datetime import UTC, datetime

import pytest

from playhead.analysis import formatting
from playhead.dashboard import charts
from playhead.schemas.runs import KnownTotals
from playhead.schemas.stats import CallFigures, Group, Overview, Window


@pytest.mark.parametrize(
    ("part", "on_a_page", "in_a_terminal"),
    [
        (0, "0%", "0/10,000 0%"),
        (1, "<0.1%", "1/10,000 <0.1%"),
        (10, "0.1%", "10/10,000 0.1%"),
        (500, "5%", "500/10,000 5.0%"),
        (3333, "33%", "3,333/10,000 33%"),
        (9990, "99.9%", "9,990/10,000 99.9%"),
        (9999, ">99.9%", "9,999/10,000 >99.9%"),
        (10_000, "100%", "10,000/10,000 100%"),
    ],
)
def test_a_rare_error_is_not_rounded_away(part, on_a_page, in_a_terminal):
    assert (charts.format_rate(part / 10_000), formatting.format_share(part, 10_000)) == (on_a_page, in_a_terminal)


@pytest.mark.parametrize(
    ("cost", "shown"), [(0.0000002, "$0.0000002"), (0.000021, "$0.000021"), (0.05, "$0.05"), (3, "$3")]
)
def test_a_small_cost_is_not_charted_as_nothing(cost, shown):
    known = {"calls": 1, "errors": 0, "abandoned": 0, "cost_usd": cost, "at_least": KnownTotals(10, 0, cost)}
    figures = CallFigures(**dict.fromkeys(CallFigures.__struct_fields__) | known)
    group, window = Group("embed", figures, [figures]), Window(datetime(2026, 12, 24, tzinfo=UTC), 60, 1)
    drawn = charts.overview_charts(Overview(window, "model", [], {}, group, [group], False))
    [chart] = [chart for chart in drawn if chart.title == "Cost"]
    assert [slot.summary for slot in chart.slots] == [f"embed {shown}"]
    assert len({label for _, label in chart.gridlines}) == len(chart.gridlines)
