"""When an alert fires and when it clears."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from playhead.dashboard.alerts.decisions import ChangeDetector, Level, Measurement, ReportedState
from playhead.schemas.alerts import AlertSettings

MEASUREMENTS = {
    "^": Measurement(Level.ABOVE, "High.", 0.9),
    "-": Measurement(Level.BELOW, "Just under.", 0.45),
    "_": Measurement(Level.BELOW, "Low.", 0.0),
    ".": Measurement(Level.NO_DATA, "No calls."),
    "?": Measurement(Level.UNKNOWN, "Calls hang."),
    "a": Measurement(Level.ABOVE, "One cause.", 1, subjects=frozenset("a")),
    "b": Measurement(Level.ABOVE, "Two causes.", 2, subjects=frozenset("ab")),
}


def follow(course):
    """Return the notices of a one-minute alert. Each character of the course is a measurement, 10 s after the last."""
    detector = ChangeDetector(AlertSettings(name="outage", metric="error_rate", above=0.5, window="1m"))
    notices = []
    for step, character in enumerate(course):
        time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=10 * step)
        if change := detector.observe(MEASUREMENTS[character], ReportedState.from_notices(notices), time):
            notices.append(SimpleNamespace(state=change.state, **vars(change.measurement)))
    return notices


@pytest.mark.parametrize(
    ("course", "states"),
    [
        ("__..??--", ""),
        ("^^^^^^^^^^", "firing"),
        ("^^_________", "firing cleared"),
        ("^___^", "firing cleared firing"),
        ("^_^__^-----^-----", "firing"),
        ("^-------", "firing cleared"),
        ("^??????????", "firing"),
        ("^__?__?__", "firing"),
        ("^..........", "firing unknown"),
        ("^...__", "firing unknown"),
        ("^...___", "firing unknown cleared"),
        ("^...^", "firing unknown firing"),
        ("aabbaab", "firing firing"),
    ],
)
def test_the_notices_of_a_course(course, states):
    assert [notice.state for notice in follow(course)] == states.split()


def test_a_notice_says_when_traffic_has_stopped():
    assert follow("^...")[-1].message == "No calls. Playhead cannot tell whether the problem is over."
    assert follow("^_..")[-1].message == "No calls. Before traffic fell off, it was under the threshold: Low."
