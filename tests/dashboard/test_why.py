"""Why a run failed, and the jobs that prove it and try a fix, on a real `serve`."""

import io
import json
import zipfile

import pytest

from support.http import JSON, fetch, wait_for
from support.provider import failing, says
from support.site import GIFT_FIRST, PAYMENT_SETTINGS, failed_booking, long_story, payer, payment, site_in

pytestmark = pytest.mark.slow

FIXED = GIFT_FIRST.replace("gift card first", "card that was asked for")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), PAYMENT_SETTINGS) as site:
        yield site


@pytest.fixture(scope="module")
def contrasted(site):
    site.tell(payment("good", "credit", task="Pay the bill"))
    return site.tell(payment("bad", task="Pay the bill"))


def start(site, run, kind, **request):
    response = site.ask(f"runs/{run}/why/{kind}", request)
    assert response.status == 202, response.text
    return response.json


def finish(site, job):
    return wait_for(lambda: (found := site.api(f"jobs/{job['id']}"))["state"] != "running" and found)


def quote(site, run, kind, **request):
    return fetch(site.serve.dashboard_port, "POST", f"/_pages/runs/{run}/why/{kind}", request, JSON).json


def panel(site, run):
    return site.get(f"/runs/{run}").text.partition('id="verdict"')[2].partition("</section>")[0]


def test_the_answer_is_free_and_the_page_gives_it_once(site, contrasted):
    site.answers_with(failing(500))
    answer = site.api("runs/bad/why")
    assert (answer["basis"], answer["step"]) == ("contrast", contrasted["steps"][3]["id"])
    shown = panel(site, "bad")
    assert shown.count('class="sentence"') == 1
    assert 'class="chain"' not in shown
    assert 'href="#step-4" data-deciding="4"' in shown
    assert "/diff?a=good&amp;b=bad" in shown
    assert wait_for(lambda: "grouped by call: pay" in site.get("/failures").text)
    assert site.provider.seen == []


def test_with_no_evidence_the_page_says_what_would_give_some(site):
    site.tell(payment("alone", source="person"))
    shown = panel(site, "alone")
    assert "No evidence yet" in shown
    assert "What would give evidence" in shown
    assert "data-deciding" not in shown
    assert "--check ./check.sh" in site.get("/runs/alone/why/proof").text


def test_an_error_keeps_its_path_and_a_passing_run_has_no_panel(site, contrasted):
    story = failed_booking("erred")
    story.exits(1)
    site.tell(story)
    assert "Unrecovered error" in panel(site, "erred")
    assert 'class="chain"' in panel(site, "erred")
    assert "Prove it" not in panel(site, "good")


def test_a_long_runs_page_does_not_wait_for_the_answer(site):
    story, talk = long_story("long", 51)
    talk.says()
    story.score(False)
    site.tell(story)
    assert 'data-source="/_pages/runs/long/why"' in panel(site, "long")
    assert "No evidence yet" in site.get("/_pages/runs/long/why").text


def test_an_unknown_run_or_job_is_not_found(site):
    assert [site.get(path).status for path in ("/api/runs/no/why", "/runs/no/why/fix", "/jobs/no")] == [404] * 3


def test_an_estimate_sends_nothing(site, contrasted):
    site.answers_with(failing(500))
    for kind, request in (("proof", {}), ("fix", {"system": FIXED}), ("judge", {"model": "openai/gpt-4o-mini"})):
        assert site.get(f"/runs/bad/why/{kind}").status == 200
        found = quote(site, "bad", kind, **request)
        assert (found["amount"][0], found["budget"]) == ("$", 1), found
    assert quote(site, "bad", "judge", model="openai/unpriced")["budget"] is None
    assert site.provider.seen == []


@pytest.mark.parametrize(
    ("kind", "request_body", "message"),
    [
        ("proof", {"check": ["touch", "ran"]}, "check"),
        ("proof", {"command": ["touch", "ran"]}, "command"),
        ("proof", {"evaluator": "touch ran"}, "no evaluator 'touch ran'"),
        ("proof", {"simulate": ["tools"], "simulator": "nowhere/m"}, "names no model"),
        ("proof", {"budget": 0}, "budget"),
        ("fix", {"system": GIFT_FIRST}, "no change to try"),
        ("fix", {"descriptions": {"refund": "x"}}, "refund"),
        ("fix", {"model": "openai/unpriced", "budget": 1}, "no price"),
        ("judge", {"model": "nowhere/m"}, "nowhere"),
    ],
)
def test_an_invalid_request_starts_nothing(site, contrasted, kind, request_body, message):
    site.answers_with(failing(500))
    response = site.ask(f"runs/bad/why/{kind}", request_body)
    assert response.status == 400
    assert message in response.json["error"]["message"]
    assert site.provider.seen == []


@pytest.mark.parametrize("path", ["runs/bad/why/proof", "runs/bad/why/fix", "runs/bad/why/judge", "jobs/x/cancel"])
def test_another_site_can_neither_start_nor_cancel_a_job(site, path):
    assert site.ask(path, {}, {"origin": "https://elsewhere.test"}).status == 403


def test_a_judges_answer_is_stored_and_labelled_as_an_opinion(site):
    site.tell(payment("judged"))
    site.answers_with(says(json.dumps({"suspects": [{"reason": "<b>wrong</b> card", "step": 4, "quote": "gift"}]})))
    job = finish(site, start(site, "judged", "judge", model="openai/gpt-4o-mini", budget=1))
    assert (job["state"], site.api("runs/judged/why")["basis"]) == ("done", "judge")
    for page in (panel(site, "judged"), site.get(f"/jobs/{job['id']}").text):
        assert "An opinion, not proved" in page
        assert "&lt;b&gt;wrong" in page


def test_a_judge_that_fails_shows_its_error(site):
    site.tell(payment("unjudged"))
    site.answers_with(failing(401))
    job = finish(site, start(site, "unjudged", "judge", model="openai/gpt-4o-mini"))
    assert job["state"] == "failed"
    assert "The judge gave no opinion" in site.get(f"/jobs/{job['id']}").text


def test_a_proof_starts_once_is_cancelled_and_is_resumed(site, stalling):
    run = site.tell(payment("proved"))
    site.answers_with(stalled := stalling())
    job = start(site, "proved", "proof", simulate=["tools"], budget=1)
    assert start(site, "proved", "proof", simulate=["tools"], budget=2)["id"] == job["id"]
    wait_for(lambda: site.provider.seen)
    site.ask(f"jobs/{job['id']}/cancel", {})
    assert finish(site, job)["state"] == "cancelled"
    stalled.let_go()

    site.answers_with(payer("credit", "credit", "credit", "gift"))
    job = finish(site, start(site, "proved", "proof", **job["request"] | {"max_replays": 2}))
    assert job["state"] == "unfinished"
    assert site.api("runs/proved/why")["basis"] != "replay"
    assert "Resume" in site.get(f"/jobs/{job['id']}").text
    assert "resumes after 2 replays" in quote(site, "proved", "proof", simulate=["tools"])["text"]

    assert finish(site, start(site, "proved", "proof", simulate=["tools"]))["state"] == "done"
    answer = site.api("runs/proved/why")
    assert (answer["basis"], answer["step"], answer["simulated"]) == ("replay", run["steps"][3]["id"], True)
    assert "rests on simulation" in panel(site, "proved")


def test_a_fix_is_tried_checked_on_passing_runs_and_saved(site, contrasted):
    site.answers_with(payer("gift"))
    job = finish(site, start(site, "bad", "fix", system=FIXED, simulate=["tools"], tries=6))
    report = job["result"]["report"]
    assert (report["verdict"], report["before"]["passed"], report["after"]["passed"]) == ("helps", 0, 6)
    assert [(check["run"], check["result"]) for check in report["similar"]] == [("good", "passes")]
    archive = zipfile.ZipFile(io.BytesIO(site.get(f"/api/jobs/{job['id']}/test.zip").body))
    tape = archive.read(archive.namelist()[0]).decode()
    assert FIXED in tape
    assert GIFT_FIRST not in tape
    for path in (f"/runs/{report['test']['run']}", f"/diff?b={report['test']['run']}"):
        page = site.get(path)
        assert (page.status, "Save as test" in page.text) == (200, False)


def test_a_replay_goes_on_with_simulation_and_is_labelled_everywhere(site):
    run = site.tell(payment("left"))
    site.answers_with(payer("credit"))
    stopped = site.replay(run["steps"][2]["id"])
    assert "Go on with simulation" in site.get(f"/diff?b={stopped['b_id']}").text

    diff = site.replay(stopped["open_call"], simulate=["tools"])
    [step] = [step for step in site.api(f"runs/{diff['b_id']}")["steps"] if step["simulated"]]
    assert "rests on simulation" in site.get(f"/diff?b={diff['b_id']}").text
    assert "rests on simulation" in site.get(f"/runs/{diff['b_id']}").text
    assert "simulated</span>" in site.get(f"/steps/{step['id']}").text


def test_a_comparison_labels_the_verdicts_that_rest_on_simulation(site):
    site.tell(payment("compared"))
    site.answers_with(payer("credit"))
    upstream = f"--upstream=openai={site.provider.url}/v1"
    site.workspace.cli("compare", "compared", "--model=openai/gpt-4o", "--simulate=tools", upstream, exits=1)
    page = site.get(f"/comparisons/{site.api('comparisons')['comparisons'][0]['id']}").text
    assert "rests on simulation" in page
    assert "simulated</span>" in page.partition('class="results"')[2]


def test_a_deleted_runs_job_is_no_longer_served(site):
    site.tell(payment("deleted"))
    site.answers_with(says(json.dumps({"suspects": []})))
    job = finish(site, start(site, "deleted", "judge", model="openai/gpt-4o-mini"))
    site.workspace.cli("delete", "deleted", "--yes")
    assert site.get(f"/api/jobs/{job['id']}").status == 404
    assert job["id"] not in [listed["id"] for listed in site.api("jobs")["jobs"]]


def test_a_proof_resumes_after_the_server_was_stopped_during_it(tmp_path, stalling):
    with site_in(tmp_path, PAYMENT_SETTINGS) as site:
        site.tell(payment("stopped"))
        site.answers_with(payer("gift"))
        finish(site, start(site, "stopped", "proof", max_replays=2))
        site.answers_with(stalled := stalling())
        start(site, "stopped", "proof")
        wait_for(lambda: site.provider.seen)
        assert site.serve.stop() == 0
        stalled.let_go()
        site.start()
        assert "resumes after 2 replays" in quote(site, "stopped", "proof")["text"]


def test_a_form_that_needs_an_evaluator_does_not_claim_to_be_estimating(site):
    site.tell(payment("hand-scored", source="person"))
    assert 'id="basis">Choose an evaluator.<' in site.get("/runs/hand-scored/why/proof").text
