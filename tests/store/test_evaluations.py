"""The background service of `serve`, on a real store and with a judge on loopback."""

import asyncio
import json
from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.evals.online.runner import EvaluationRunner
from playhead.evals.online.service import EvaluatorService, ServeInstance
from playhead.journal.writer import JournalWriter
from playhead.recorder.deletion import delete_runs
from playhead.schemas.evaluations import Evaluated
from playhead.schemas.events import ScoreRemoved, Started
from playhead.schemas.exchange import new_id, now
from playhead.schemas.runs import TRIAL_TAG
from playhead.store.evaluations import EvaluationQueries
from playhead.store.read import get_run
from support.builders import config_of
from support.http import JSON, PATIENCE
from support.journals import write
from support.provider import completion, failing, says
from support.store import listed_ids, tag_calls
from support.stories import Story

pytestmark = pytest.mark.slow

PASS = json.dumps({"reason": "It helped.", "quotes": ["Book a trip"], "step": 1, "verdict": "pass", "sure": True})
SETTINGS = """
[evaluators.helpful]
judge = "Was it helpful?"
model = "judge/good"
"""


class Service:
    """Records runs, and starts the service anew for each round of work, as a restart of `serve` would."""

    def __init__(self, home, database, drain, judge):
        self.home = home
        self.database = database
        self.drain = drain
        self.judge = judge

    def record(self, run, minutes_ago=10, **tags):
        story = Story(run)
        story.clock = now() - timedelta(minutes=minutes_ago)
        story.talk().says("Done")
        tag_calls(story, **tags)
        write(self.home, *story.exchanges)

    def note(self, run, content, minutes_ago=0):
        write(self.home, events=[content.as_event(run, now() - timedelta(minutes=minutes_ago), new_id())])

    def work(self, settings="", instance="a"):
        config = config_of(SETTINGS + settings, judge={"url": self.judge.url})
        self.drain()
        store = EvaluationQueries(self.database)

        async def work_until_idle(journal):
            runner = EvaluationRunner("helpful", config, {"PLAYHEAD_HOME": str(self.home.path)}, journal)
            added_at = now() - timedelta(hours=1)
            service = EvaluatorService(runner, ServeInstance(instance, store, lambda: True), added_at)
            await service.work(PATIENCE)
            await runner.evaluator.close()

        with JournalWriter(self.home) as journal:
            asyncio.run(work_until_idle(journal))
        self.drain()

    def scores(self, run):
        return [score.ok for score in get_run(self.database, run).scores]

    def attempts(self, run):
        return EvaluationQueries(self.database).get_attempts("helpful", [run])[run]


@pytest.fixture
def service(home, database, drain, upstream):
    return Service(home, database, drain, upstream(says(PASS)))


def test_only_quiet_real_runs_with_the_tags_are_scored_and_only_once(service):
    service.record("quiet", flow="chat")
    service.record("busy", minutes_ago=1, flow="chat")
    service.record("before-it-was-added", minutes_ago=90, flow="chat")
    service.record("other", flow="batch")
    service.record("trial", **{"flow": "chat", TRIAL_TAG: "1"})
    service.record("replay", flow="chat")
    service.note("replay", Started([], replay_of="quiet"), minutes_ago=10)
    for _ in range(2):
        service.work('tags = { flow = "chat" }')
    assert [run for run in listed_ids(service.database) if service.scores(run)] == ["quiet"]
    assert len(service.judge.seen) == 1


def test_a_removed_score_stays_away_until_the_run_goes_on(service):
    service.record("chat", minutes_ago=20)
    service.work()
    service.note("chat", ScoreRemoved("helpful", source="evaluator"))
    service.work()
    assert service.scores("chat") == []

    service.record("chat")
    service.work()
    assert service.scores("chat") == [True]
    assert len(service.judge.seen) == 2


def test_no_verdict_on_a_longer_run_removes_the_old_pass_and_is_not_repeated(service):
    service.record("chat", minutes_ago=20)
    service.work()
    service.record("chat")
    service.judge.answer = says("banana")
    for _ in range(2):
        service.work()
    assert service.scores("chat") == []
    assert "banana" in service.attempts("chat")[-1].reason
    assert len(service.judge.seen) == 2


def test_an_outage_is_tried_again_once_its_time_has_come(service):
    service.record("chat")
    service.judge.answer = failing(503, {"retry-after-ms": "1"})
    service.work()
    service.judge.answer = says(PASS)
    failure = service.attempts("chat")[-1]
    assert (failure.state, failure.retry_at is not None) == ("no_verdict", True)

    service.note("chat", replace(failure, retry_at=now() + timedelta(hours=1)))
    service.work()
    assert service.scores("chat") == []
    service.note("chat", replace(failure, retry_at=now()))
    service.work()
    assert service.scores("chat") == [True]


def test_the_day_budget_holds_across_restarts(service):
    a_dollar = completion(PASS, model="good") | {"usage": {"prompt_tokens": 10**6, "completion_tokens": 0}}
    service.judge.answer = lambda request: (200, JSON, a_dollar)
    for run in "abcd":
        service.record(run)
    for _ in range(2):
        service.work("day_budget_usd = 2\n[prices]\ngood = { input = 1.0, output = 1.0 }")
    assert len(service.judge.seen) == 2
    assert sum(not service.attempts(run) for run in "abcd") == 2


def test_a_judge_with_a_budget_and_no_price_is_not_called(service, caplog):
    service.record("chat")
    service.work("day_budget_usd = 2")
    assert service.judge.seen == []
    assert "good has no price" in caplog.text


def test_a_run_that_another_instance_has_started_on_is_left_to_it(service):
    service.record("chat")
    service.note("chat", Evaluated("helpful", "started", 1, instance="b", retry_at=now() + timedelta(hours=1)))
    service.work(instance="a")
    assert service.judge.seen == []
    service.work(instance="b")
    assert service.scores("chat") == [True]


def test_a_run_whose_evaluation_keeps_being_cut_off_is_given_up(service):
    service.record("chat")
    for _ in range(3):
        service.note("chat", Evaluated("helpful", "started", 1, instance="a", retry_at=now() + timedelta(hours=1)))
    service.work()
    assert service.judge.seen == []
    assert "cut off 3 times" in service.attempts("chat")[-1].reason


def test_a_run_that_is_deleted_while_it_is_judged_stays_deleted(service):
    def delete_and_answer(request):
        delete_runs(service.home, service.database, ["chat"])
        return says(PASS)(request)

    service.record("chat")
    service.judge.answer = delete_and_answer
    service.work()
    assert len(service.judge.seen) == 1
    assert "chat" not in listed_ids(service.database)
