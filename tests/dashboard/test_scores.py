"""Giving, overruling and removing scores, through the API and through the forms of a run's page."""

import pytest

from playhead.schemas.evaluations import Evaluated
from support.http import fetch
from support.site import support_chat

MARKUP = '<script>alert(1)</script>"><img src=x>'


def scores_of(site, run):
    found = site.api(f"runs/{run}/scores")["scores"]
    return {(score["source"], score["step"]): (score["ok"], score["overruled"]) for score in found}


def test_a_person_overrules_an_evaluator_until_the_score_is_removed(site):
    story = support_chat("disputed")
    step = story.exchanges[1].id
    story.score(False, name="policy", source="evaluator", step=step)
    site.tell(story)

    assert site.ask("runs/disputed/scores", {"ok": True, "name": "policy"}).json["passed"] is True
    assert scores_of(site, "disputed") == {("evaluator", step): (False, True), ("person", None): (True, False)}
    assert site.ask("runs/disputed/scores/remove", {"name": "policy"}).json["passed"] is False
    assert site.ask("runs/disputed/scores/remove", {"name": "policy"}).status == 404
    assert site.ask("runs/disputed/scores/remove", {"name": "policy", "source": "evaluator"}).json["passed"] is None


def test_each_step_has_its_own_score(site):
    first, second = (step["id"] for step in site.tell(support_chat("steps"))["steps"])
    assert site.ask("runs/steps/scores", {"value": 0, "step": first}).json["passed"] is None
    assert site.ask("runs/steps/scores", {"ok": False, "step": second}).json["cause"]["step"] == second
    assert site.ask("runs/steps/scores/remove", {}).status == 404
    assert site.ask("runs/steps/scores/remove", {"step": second}).json["cause"] is None
    assert scores_of(site, "steps") == {("person", first): (None, False)}


@pytest.fixture(scope="module")
def unscored(site):
    return site.tell(support_chat("unscored"))["id"]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"note": "hm"}, "needs a verdict or a value"),
        ({"ok": True, "step": "elsewhere"}, "has no step 'elsewhere'"),
        ({"ok": True, "source": "evaluator"}, "'source' is not a field"),
    ],
)
def test_a_bad_score_is_refused(site, unscored, body, problem):
    response = site.ask(f"runs/{unscored}/scores", body)
    assert response.status == 400
    assert problem in response.json["error"]["message"]
    assert scores_of(site, unscored) == {}


@pytest.mark.parametrize("form", [b"action=rate&value=", b"action=rate&value=nan", b"action=pass&value=high"])
def test_a_bad_form_is_refused(site, unscored, form):
    assert fetch(site.serve.dashboard_port, "POST", f"/runs/{unscored}", form).status == 400
    assert scores_of(site, unscored) == {}


def test_only_an_evaluator_that_still_has_no_verdict_is_shown(site):
    story = support_chat("undecided")
    for name, state in [("slow", "no_verdict"), ("fixed", "no_verdict"), ("fixed", "scored"), ("slow", "started")]:
        story.note(Evaluated(name, state, 2, reason=f"the {name} judge timed out"))
    site.tell(story)
    assert [missing["name"] for missing in site.api("runs/undecided/scores")["no_verdicts"]] == ["slow"]
    assert "The slow judge timed out" in site.get("/runs/undecided").text


def test_the_texts_of_a_score_stay_text(site):
    story = support_chat("marked", session="marked")
    story.score(False, name=MARKUP, note=MARKUP, quotes=(MARKUP,), source="evaluator", step=story.exchanges[0].id)
    story.note(Evaluated(MARKUP, "no_verdict", 2, reason=MARKUP))
    site.tell(story)
    for path in ("/runs/marked", "/session?id=marked"):
        page = site.get(path).text
        assert "&lt;script&gt;" in page
        assert "<img src=x" not in page


def press(site, run, form):
    assert fetch(site.serve.dashboard_port, "POST", f"/runs/{run}", form).status == 303
    return [(score["ok"], score["note"], score["value"]) for score in site.api(f"runs/{run}")["scores"]]


def test_a_button_keeps_the_saved_note_unless_it_reverses_the_verdict(site):
    site.tell(support_chat("noted"))
    assert press(site, "noted", b"action=fail&note=Rude&value=2") == [(False, "Rude", 2)]
    assert press(site, "noted", b"action=fail&note=&value=") == [(False, "Rude", 2)]
    assert press(site, "noted", b"action=fail&note=Curt") == [(False, "Curt", 2)]
    assert press(site, "noted", b"action=pass") == [(True, "", None)]


def test_pass_overrules_a_check_and_says_what_else_keeps_the_run_failed(site):
    story = support_chat("checked")
    story.score(False, name="check", source="check")
    site.tell(story)
    press(site, "checked", b"action=pass")
    assert site.api("runs/checked")["passed"] is True
    assert "stays failed" not in site.get("/runs/checked").text

    site.ask("runs/checked/scores", {"ok": False, "name": "tone", "step": story.exchanges[1].id})
    press(site, "checked", b"action=pass")
    assert "each failing score: &#39;tone&#39; of step 2." in site.get("/runs/checked").text


def test_fail_after_an_earlier_pass_of_another_name_needs_no_remark(site):
    story = support_chat("reconsidered")
    story.score(True, name="tone")
    site.tell(story)
    press(site, "reconsidered", b"action=fail")
    assert "stays failed" not in site.get("/runs/reconsidered").text
