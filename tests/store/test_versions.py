"""Which prompts count as versions, which one each replaced, and how it did against that one."""

import pytest

from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.runs import JUDGE_TAG, TRIAL_TAG
from playhead.store.filters import Scope
from playhead.store.read import get_run
from playhead.store.versions import get_version, get_version_page, list_versions
from support.builders import START
from support.journals import write
from support.store import tag_calls
from support.stories import Story


@pytest.fixture
def store(home, drain):
    def store(*stories):
        for story in stories:
            write(home, *story.exchanges, events=story.events)
        drain()

    return store


def booking(system, minute, result="ok", usage=None, seconds=0.1, **tags):
    """A run with two model calls and one tool call. Its id is its minute."""
    story = Story(f"run-{minute}")
    story.tick(minute * 60)
    talk = story.talk(f"Book {minute}", system, ["book"], module="booker", seconds=seconds)
    talk.uses("book", result, city="Rome")
    talk.says(usage=usage)
    tag_calls(story, **tags)
    return story


def tried(kind, system, minute):
    if kind != "replay":
        return booking(system, minute, **{kind: "1"})
    story = booking(system, minute)
    story.events.append(Started([], replay_of="run-0").as_event(story.label, story.clock))
    return story


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["replay", TRIAL_TAG, JUDGE_TAG])
def test_a_prompt_that_was_only_tried_is_no_version_until_it_is_deployed(store, database, kind):
    store(booking("First.", 0), tried(kind, "Tried.", 1), tried(kind, "First.", 2), booking("Second.", 3))
    second, first = list_versions(database)
    assert (second.title, second.previous, first.runs, first.calls) == ("Second.", first.id, 1, 2)

    tried_id = get_run(database, "run-1").steps[0].version
    shown = get_version(database, tried_id)
    assert (shown.deployed, shown.system, shown.previous, shown.measures) == (False, "Tried.", first.id, ())

    deployment = booking("Tried.", 4)
    store(deployment)
    newest, *_ = list_versions(database)
    assert (newest.id, newest.deployed, newest.previous, newest.runs) == (tried_id, True, second.id, 1)
    assert newest.first_step == deployment.exchanges[0].id


def test_after_a_rollback_the_previous_version_is_the_one_that_was_in_use(store, database):
    store(*(booking(system, minute) for minute, system in enumerate(["A.", "B.", "A.", "C.", "D.", "A."])))
    d, c, b, a = list_versions(database)
    assert [version.previous for version in (d, c, b, a)] == [c.id, a.id, a.id, None]
    assert get_version(database, c.id).previous == a.id


def test_a_version_is_measured_beside_the_previous_one(store, database):
    old = [booking("Old.", minute) for minute in range(8)]
    new = [booking("New.", minute, "Error: full", seconds=0.3) for minute in range(8, 15)]
    old[0].score(True)
    store(*old, *new, booking("New.", 15, usage={"completion_tokens": 1}, seconds=0.3))

    [version, _] = list_versions(database)
    counts = {
        measure.name: (measure.before.total, measure.before.count, measure.after.total, measure.after.count)
        for measure in version.measures
    }
    assert counts["failure_rate"] == counts["tool_error_rate"] == (0, 8, 7, 8)
    assert counts["pass_rate"] == (1, 1, 0, 0)
    assert counts["malformed_rate"] == (0, 8, 0, 8)
    assert counts["latency_ms"] == (1600, 16, 4800, 16)
    cost = version.measures[4]
    assert (cost.after.count, cost.after.unknown, cost.after.value) == (7, 1, pytest.approx(cost.before.value))
    assert [measure.verdict for measure in version.measures[:4]] == ["worse", "unknown", "worse", "unclear"]
    assert version.verdict == "worse"
    assert get_version(database, version.id).measures == version.measures

    [recent] = list_versions(database, scope=Scope(since=new[0].exchanges[0].started_at.isoformat()))
    assert (recent.previous, recent.verdict) == (version.previous, "unknown")


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{}, {"module": "booker"}, {"scope": Scope(since=START.isoformat())}])
def test_the_pages_hold_every_version_once(store, database, filters):
    store(*(booking(f"Prompt {minute}.", minute) for minute in range(5)))
    first = get_version_page(database, limit=3, **filters)
    last = get_version_page(database, limit=2, cursor=first.next, **filters)
    assert first.versions + last.versions == list_versions(database)
    assert (first.versions[-1].previous, last.next) == (last.versions[0].id, None)


def test_a_bad_cursor_is_refused(database):
    with pytest.raises(PlayheadError, match="cursor is not valid"):
        get_version_page(database, cursor="1-'")
