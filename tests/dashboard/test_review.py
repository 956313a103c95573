"""The review queue, and how often evaluators agree with people."""

from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.recorder.interventions import record_score
from playhead.schemas.events import Scored
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import RedactSettings
from support.http import fetch
from support.stories import Story

pytestmark = pytest.mark.slow

FORM = {"content-type": "application/x-www-form-urlencoded"}


def record_chat(site, run, user, *scores):
    """Record a finished chat of this user, and give it the scores."""
    story = Story(run)
    story.talk(f"Where is the order of {run}?", "You help.").says("It has shipped.")
    story.exchanges = [replace(call, labels=Labels(run, user=user)) for call in story.exchanges]
    site.tell(story)
    for score in scores:
        record_score(Home(site.workspace.home), run, score, RedactSettings())


def judged(ok, unsure=False):
    return Scored(ok, "policy", source="evaluator", unsure=unsure)


def queue_of(site, query):
    total = site.api(f"review?{query}")["total"]
    return [site.api(f"review?{query}&position={n}")["current"]["run"]["id"] for n in range(total)]


def submit(site, query, **fields):
    return fetch(site.serve.dashboard_port, "POST", f"/review?{query}", urlencode(fields).encode(), FORM)


def test_the_queue_has_unsure_runs_first_and_then_unscored_ones(site):
    record_chat(site, "q-unsure", "queue", judged(True, unsure=True))
    record_chat(site, "q-unscored", "queue")
    record_chat(site, "q-sure", "queue", judged(False))
    record_chat(site, "q-reviewed", "queue", judged(True, unsure=True), Scored(True))
    assert queue_of(site, "user=queue") == ["q-unsure", "q-unscored"]
    assert queue_of(site, "user=queue&queue=judged") == ["q-unsure", "q-sure"]
    assert site.api("review?user=queue&position=2") == {"queue": "open", "position": 2, "total": 2, "current": None}


def test_a_value_alone_leaves_a_run_in_the_queue(site):
    record_chat(site, "rated", "rating", Scored(value=4))
    assert queue_of(site, "user=rating") == ["rated"]


def test_a_pass_overrules_a_failing_evaluator_and_undo_restores_it(site):
    record_chat(site, "doubted", "undo", judged(False, unsure=True))
    response = submit(site, "user=undo", run="doubted", action="pass", note="fine")
    assert response.headers["location"] == "/review?user=undo&reviewed=doubted"
    assert site.api("runs/doubted")["passed"] is True
    assert queue_of(site, "user=undo") == []

    submit(site, "user=undo&reviewed=doubted", run="doubted", action="undo")
    assert site.api("runs/doubted")["passed"] is False
    assert queue_of(site, "user=undo") == ["doubted"]


def test_agreement_counts_each_kind_of_disagreement_and_names_its_runs(site):
    record_chat(site, "a-both-pass", "agree", judged(True), Scored(True))
    record_chat(site, "a-false-pass", "agree", judged(True), Scored(False))
    record_chat(site, "a-overruled", "agree", judged(False, unsure=True), Scored(True, "policy"), Scored(False))
    record_chat(site, "a-other-name", "agree", judged(True), Scored(False, "tone"))
    [policy] = site.api("evaluators?user=agree")["evaluators"]
    assert policy == {
        "name": "policy",
        "scored": 4,
        "unsure": 1,
        "compared": 3,
        "agreed": 1,
        "false_passes": 1,
        "false_failures": 1,
        "rate": pytest.approx(1 / 3),
        "interval": pytest.approx([0.0615, 0.7923], abs=1e-3),
        "disagreements": [
            {"run": "a-overruled", "evaluator_passed": False},
            {"run": "a-false-pass", "evaluator_passed": True},
        ],
    }
    assert 'href="/runs/a-false-pass#scores"' in site.get("/evaluators?user=agree").text


def test_agreement_is_unknown_until_a_person_has_scored_a_run(site):
    record_chat(site, "alone", "nobody", judged(True))
    [policy] = site.api("evaluators?user=nobody")["evaluators"]
    assert (policy["compared"], policy["rate"], policy["interval"]) == (0, None, None)
    assert "unknown" in site.get("/evaluators?user=nobody").text
