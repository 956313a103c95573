"""Users, sessions, scores and judges' runs, in lists, figures, SQL views and deletions."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.recorder.deletion import delete_runs
from playhead.recorder.interventions import record_score, remove_score
from playhead.recorder.recorder import Recorder
from playhead.schemas.errors import PlayheadError
from playhead.schemas.evaluations import Evaluated
from playhead.schemas.events import Scored, ScoreRemoved
from playhead.schemas.exchange import Event, Labels, new_id
from playhead.schemas.routing import Attempt, AttemptError, Decision
from playhead.schemas.runs import JUDGE_TAG, JUDGED_RUN_TAG
from playhead.schemas.settings import Config, RedactSettings
from playhead.schemas.stats import PassRate
from playhead.store.filters import RunFilter, Scope
from playhead.store.read import get_run
from playhead.store.runs import find_finished_runs, find_runs_to_delete, get_choices, get_summary, resolve_run
from playhead.store.stats import StatsFilter, get_stats
from playhead.store.trends import OverviewFilter, get_failures, get_overview
from playhead.store.user_sql import VIEWS, run_query
from playhead.store.users import GroupFilter, list_sessions, list_users
from playhead.store.versions import get_version, list_versions
from playhead.store.write import Batch, StoredRun
from support.builders import START, exchange
from support.journals import write
from support.provider import completion, question
from support.store import listed_ids

ODD_USER = "o'brien \\ {x:String} 字"


def hour(number):
    return START + timedelta(hours=number)


def call(run, at, user=None, session=None, model="gpt-4o-mini", system="Be brief.", tags=None, **more):
    """Return a model call that began `at` hours after the start."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"About {run} at {at}"}]
    labels = Labels(run, tags=tags or {}, user=user, session=session)
    request = question(messages=messages, model=model)
    return exchange(request, completion("Done.", model=model), labels=labels, started_at=hour(at), **more)


def judge_call(run, judged, at):
    return call(run, at, model="gpt-4o", system="You judge.", tags={JUDGE_TAG: "polite", JUDGED_RUN_TAG: judged})


def events_of(run, *contents):
    return [content.as_event(run, hour(20 + index), new_id()) for index, content in enumerate(contents)]


def sql(database, query):
    return [tuple(row) for row in run_query(database, query).rows]


@pytest.fixture
def _chats(home, drain):
    """Ann has a run that passed, one that failed and one without a score. The other user's run has no price."""
    calls = [
        call("good", 0, "ann", "monday", tags={"kind": "refund"}),
        call("good", 0.5, "ann", "monday", tags={"kind": "refund"}),
        call("bad", 1, "ann", "monday", tags={"kind": "refund"}, system="Be rude."),
        call("plain", 2, "ann", "tuesday"),
        call("unpriced", 3, ODD_USER, "monday", model="homemade"),
        call("anonymous", 4),
        judge_call("judge", "bad", 5),
    ]
    scores = events_of("good", Scored(True)) + events_of("bad", Scored(False)) + events_of("judge", Scored(False))
    write(home, *calls, events=scores)
    drain()


@pytest.mark.usefixtures("_chats")
def test_runs_are_filtered_by_user_session_score_version_and_time(database):
    assert listed_ids(database, user="ann") == ["plain", "bad", "good"]
    assert listed_ids(database, user=ODD_USER) == ["unpriced"]
    assert listed_ids(database, user="ann", session="monday", q="About") == ["bad", "good"]
    assert listed_ids(database, until=hour(1).isoformat()) == ["good"]
    by_score = [listed_ids(database, user="ann", score=score) for score in ("passed", "failed", "unscored")]
    assert by_score == [["good"], ["bad"], ["plain"]]
    assert listed_ids(database, version=list_versions(database)[0].id) == ["bad"]
    with pytest.raises(PlayheadError, match="passed, failed or unscored"):
        listed_ids(database, score="yes")


@pytest.mark.usefixtures("_chats")
def test_a_pass_rate_counts_each_scored_run_once(database):
    half = PassRate(1, 2, 0.5)
    stats = get_stats(database, StatsFilter())
    assert [(row.runs, row.pass_rate) for row in stats.runs] == [(5, half)]
    assert {row.name: row.pass_rate for row in stats.models} == {"gpt-4o-mini": half, "homemade": PassRate()}
    by_kind = get_stats(database, StatsFilter(by="kind"))
    assert {row.tag: row.pass_rate for row in by_kind.runs} == {"refund": half, None: PassRate()}
    assert get_overview(database, OverviewFilter()).total.figures.pass_rate == half

    rude, brief = list_versions(database)
    assert (rude.pass_rate, brief.pass_rate) == (PassRate(0, 1, 0.0), PassRate(1, 1, 1.0))
    assert get_version(database, brief.id).pass_rate == brief.pass_rate


def test_a_run_counts_for_the_target_that_answered(home, database, drain):
    refused = Attempt(target="small", upstream="openai", model="a", status=503, error=AttemptError("server", "down"))
    answered = Attempt(target="large", upstream="openai", model="b", status=200)
    decision = Decision(policy="p", rule="chat", reason="first")
    routed = call("good", 0, "ann", decision=decision, attempts=(refused, answered))
    write(home, routed, events=events_of("good", Scored(True)))
    drain()

    stats = get_stats(database, StatsFilter(user="ann"))
    assert [row.pass_rate for row in stats.routes] == [PassRate(1, 1, 1.0)]
    assert {row.target: row.pass_rate for row in stats.targets} == {"small": PassRate(), "large": PassRate(1, 1, 1.0)}
    assert [listed_ids(database, route="chat", target=target) for target in ("small", "large")] == [[], ["good"]]


@pytest.mark.usefixtures("_chats")
def test_figures_cover_only_their_scope(database):
    assert get_stats(database, StatsFilter(user="ann", session="monday")).models[0].calls == 3
    overview = get_overview(database, OverviewFilter(since=hour(0).isoformat(), until=hour(2).isoformat()))
    assert overview.total.figures.calls == 3
    assert overview.window.slot_start(overview.window.slots) == hour(2)
    assert [failure.runs for failure in get_failures(database, Scope(user="ann")).failures] == [1]
    assert get_failures(database, Scope(until=hour(1).isoformat())).failures == []
    assert get_failures(database, Scope(until="1900-01-01")).runs == 0
    versions = list_versions(database, scope=Scope(session="tuesday"))
    assert [(version.title, version.calls, version.pass_rate) for version in versions] == [("Be brief.", 1, PassRate())]


@pytest.mark.usefixtures("_chats")
def test_a_run_that_passed_is_no_failure_even_if_an_earlier_release_stored_a_cause(database):
    old_summary = replace(get_summary(database, "bad"), passed=True)
    Batch().write(database, [StoredRun(old_summary, {}, opening="")], version=2**62)
    assert get_failures(database).failures == []
    assert get_stats(database, StatsFilter()).causes == []
    assert sql(database, "SELECT cause FROM runs WHERE id = 'bad'") == [(None,)]


@pytest.mark.usefixtures("_chats")
def test_users_are_listed_with_their_figures(database):
    other, ann = list_users(database, GroupFilter()).users
    assert (ann.user, ann.runs, ann.sessions, ann.pass_rate) == ("ann", 3, 2, PassRate(1, 2, 0.5))
    assert (ann.first_seen, ann.last_seen) == (hour(0), hour(2) + timedelta(milliseconds=100))
    assert ann.cost_usd == pytest.approx(4 * get_summary(database, "plain").cost_usd)
    assert (other.user, other.cost_usd, other.at_least.input_tokens) == (ODD_USER, None, 100)

    for sort in ("runs", "cost", "pass_rate", "name"):
        first = list_users(database, GroupFilter(sort=sort, limit=1))
        second = list_users(database, GroupFilter(sort=sort, limit=1, cursor=first.next))
        assert (first.users, second.users, second.next) == ([ann], [other], None)
    for wrong in ({"sort": "name; DROP"}, {"cursor": "-1"}, {"limit": 0}):
        with pytest.raises(PlayheadError):
            list_users(database, GroupFilter(**wrong))


@pytest.mark.usefixtures("_chats")
def test_a_session_has_its_totals(database):
    assert [row.session for row in list_sessions(database, GroupFilter(user="ann")).sessions] == ["tuesday", "monday"]
    [monday] = list_sessions(database, GroupFilter(session="monday")).sessions
    assert (monday.runs, monday.users, monday.title) == (3, ["ann", ODD_USER], "About good at 0")
    assert monday.cost_usd is None
    assert monday.at_least.cost_usd > 0


@pytest.mark.usefixtures("_chats")
def test_a_judges_run_counts_only_when_its_tag_asks_for_it(database):
    assert "judge" not in listed_ids(database, real=True) + listed_ids(database, batches=False)
    assert find_finished_runs(database, RunFilter(tags=[JUDGE_TAG]), None) == []
    assert resolve_run(database, "last") == "anonymous"
    assert get_choices(database).models == ["gpt-4o-mini", "homemade"]
    assert [(row.tag, row.calls) for row in get_stats(database, StatsFilter([JUDGE_TAG], by=JUDGE_TAG)).models] == [
        ("polite", 1)
    ]


def test_metrics_alerts_and_telemetry_do_not_see_a_judge(home, database):
    write(home, call("real", 0), judge_call("judge", "real", 1))
    batches = []
    recorder = Recorder(home, database, Config(), observers=[batches.append])
    while recorder.take_batch():
        pass
    assert [run for batch in batches for run in batch.runs] == ["real"]
    assert [finished.reading.step.run for batch in batches for finished in batch.calls] == ["real"]


@pytest.mark.usefixtures("_chats")
def test_deleting_a_user_removes_their_runs_and_the_judges_that_quote_them(home, database, drain):
    write(home, call("unpriced", 6, "ann"), judge_call("other-judge", "anonymous", 7))
    drain()
    assert find_runs_to_delete(database, [], "", user="ann", until=hour(1).isoformat()) == ["good"]
    assert find_runs_to_delete(database, [], "", session="tuesday") == ["plain"]
    delete_runs(home, database, find_runs_to_delete(database, [], "", user="ann"))
    assert listed_ids(database) == ["other-judge", "anonymous"]


def test_an_evaluator_does_not_bring_back_a_deleted_run(home, database, drain):
    late = (Scored(True, source="evaluator"), Evaluated("polite", "scored", 1), ScoreRemoved("other"))
    write(home, call("stored", 0))
    drain()
    write(home, call("new", 1), events=[event for run in ("stored", "new", "gone") for event in events_of(run, *late)])
    drain()
    assert listed_ids(database) == listed_ids(database, score="passed") == ["new", "stored"]
    assert sql(database, "SELECT count() FROM scores WHERE run = 'gone'") == [(0,)]


@pytest.mark.usefixtures("_chats")
def test_every_view_has_the_user_and_the_session(database):
    counts = {}
    for view in VIEWS:
        [(counts[view],)] = sql(database, f"SELECT count() FROM {view} WHERE user = 'ann' AND session = 'monday'")
    assert counts == {"runs": 2, "steps": 3, "messages": 9, "tool_calls": 0, "scores": 2}
    assert sql(database, "SELECT user, session FROM steps WHERE run = 'anonymous'") == [(None, None)]


def test_the_scores_view_agrees_with_the_run(home, database, drain):
    only_call = call("chat", 0)
    step = only_call.id
    events = events_of(
        "chat",
        Scored(True, "polite", source="evaluator"),
        Scored(False, "polite", "rude", step=step, source="evaluator", quotes=("Done.",), unsure=True),
        Scored(True, "polite"),
        Scored(False, "true", source="evaluator"),
        Scored(True, "true", step=step),
        Scored(name="true", value=4),
        Scored(False, "removed", source="evaluator", step=step),
        ScoreRemoved("removed", source="evaluator"),
        ScoreRemoved("again"),
        Scored(True, "again", source="check"),
        Scored(True, "again"),
    )
    from_first_release = Event(new_id(), hour(1), "chat", "score", {"ok": True})
    write(home, only_call, events=[from_first_release, *events])
    drain()

    rows = sql(
        database, "SELECT name, source, step, ok, value, quotes, unsure, overruled FROM scores ORDER BY scored_at"
    )
    assert rows == [
        ("default", "person", None, True, None, [], False, False),
        ("polite", "evaluator", step, False, None, ["Done."], True, True),
        ("polite", "person", None, True, None, [], False, False),
        ("true", "evaluator", None, False, None, [], False, False),
        ("true", "person", step, True, None, [], False, False),
        ("true", "person", None, None, 4, [], False, False),
        ("again", "check", None, True, None, [], False, True),
        ("again", "person", None, True, None, [], False, False),
    ]
    scores = get_run(database, "chat").scores
    assert [(score.name, score.source, score.overruled) for score in scores] == [(*row[:2], row[-1]) for row in rows]


def test_a_score_is_scrubbed_and_can_be_removed_under_the_name_that_was_given(home, database, drain):
    key = "sk-ant-api03-" + "a1B2" * 20
    write(home, call("chat", 0))
    record_score(home, "chat", Scored(False, key, key, step=key, quotes=(key, "cut \ud83d")), RedactSettings())
    drain()
    [score] = get_run(database, "chat").scores
    assert key not in repr(score)
    assert listed_ids(database, score="failed") == ["chat"]

    remove_score(home, "chat", ScoreRemoved(key, step=key), RedactSettings())
    drain()
    assert listed_ids(database, score="unscored") == ["chat"]
